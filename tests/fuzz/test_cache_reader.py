"""Fuzzes the reader of cache files. Some files get a valid checksum, to reach the decoder."""

import contextlib
import hashlib
import os
import random

import pytest

import distfuse as df
from distfuse.runtime.cache import file_format
from tests.frontend.record.stored_definitions import record_all

FIRST = int(os.environ.get("FIRST_SEED", 0))
FILES = int(os.environ.get("RANDOM_PROGRAMS", 150))
WORDS = [bytes(4), b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\1\0\0\0"]


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, other = (rng.randrange(len(content) or 1) for _ in range(2))
        match rng.randrange(8):
            case 0:
                del content[at : at + rng.choice([1, 4, 100, len(content)])]
            case 1:
                content[at : at + 16] = content[other : other + 16]
            case 2 | 3:
                content[at & ~3 : (at & ~3) + 4] = rng.choice(WORDS)
            case _:
                content[at : at + 1] = bytes(x ^ 1 << rng.randrange(8) for x in content[at:][:1])
    return bytes(content)


@pytest.fixture
def saved(empty_cache, tmp_path):
    record_all()
    df.FusionCache.get().serialize(path := tmp_path / "saved")
    return path, path.read_bytes()


def test_damage_is_refused(saved):
    (path, content), cache = saved, df.FusionCache.get()
    before = cache.stats()
    for seed in range(FIRST, FIRST + FILES):
        if path.write_bytes(other := damaged(content, random.Random(seed))) and other != content:
            with pytest.raises(df.DistfuseError, match="damaged|not a distfuse"):
                cache.deserialize(path)
    assert cache.stats() == before


def test_damage_behind_the_checksum_loads_or_gives_our_error(saved):
    """Nothing is executed: a checksum that fits vouches for the kernels."""
    (path, content), loaded = saved, 0
    for seed in range(FIRST, FIRST + FILES):
        body = damaged(content[:-32], random.Random(seed))
        path.write_bytes(body + hashlib.sha256(body).digest())
        df.FusionCache.reset()
        with contextlib.suppress(df.DistfuseError):
            df.FusionCache.get().deserialize(path)
            for definition in file_format.read(path).definitions:
                with contextlib.suppress(df.DistfuseError):
                    loaded += "def " in repr(df.FusionDefinition(id=definition.id))
    assert loaded
