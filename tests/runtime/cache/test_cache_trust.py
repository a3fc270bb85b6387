"""Machine code is not loaded from a place that other users could change."""

import os
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest

import distfuse as df
from distfuse.runtime.backends.host_compiler import load_library
from distfuse.runtime.backends.kernel_cache import KERNELS, KernelCache
from distfuse.runtime.cache import atomic_file, directory, permissions
from tests.runtime.backends.test_kernel_cache import files, kernel

pytestmark = pytest.mark.usefixtures("empty_cache")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
STRANGER = 54321


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """A stored file, `above/cache/folder/entry`, under a umask that lets groups write."""
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path / "above/cache"))
    monkeypatch.setattr(permissions, "_is_private_group", lambda gid: False)
    path = tmp_path / "above/cache/folder/entry"
    umask = os.umask(0o002)
    directory.store(path, b"code", 1000)
    yield path
    os.umask(umask)


def is_served(path):
    try:
        return directory.fetch(path).startswith(b"code")
    except PermissionError:
        return False


@pytest.mark.parametrize(
    ("modes", "is_safe"),
    [
        ({}, True),
        ({"above": 0o755, "cache": 0o755, "folder": 0o755}, True),
        ({"above": 0o1777}, True),
        ({"above": 0o775}, True),  # behind pytest's closed folder
        ({"entry": 0o664}, True),
        ({"above": 0o777}, False),
        ({"cache": 0o777}, False),
        ({"cache": 0o1777}, False),
        ({"cache": 0o770}, False),
        ({"folder": 0o1777}, False),
        ({"cache": 0o755, "folder": 0o775}, False),
        ({"cache": 0o755, "folder": 0o755, "entry": 0o664}, False),
        ({"entry": 0o666}, False),
    ],
    ids=str,
)
def test_modes(modes, is_safe, entry, caplog):
    for path in (entry, *entry.parents[:3]):
        if path.name in modes:
            path.chmod(modes[path.name])
    assert is_served(entry) == is_served(entry) == is_safe
    assert caplog.text.count("DISTFUSE_TRUSTED_CACHE_DIR") == (not is_safe)


@as_root
@pytest.mark.parametrize("level", range(4))
def test_another_owner(level, entry, caplog):
    os.chown(path := [entry, *entry.parents][level], STRANGER, -1)
    assert not is_served(entry)
    assert f"{path} belongs to another user" in caplog.text


@pytest.mark.parametrize("level", range(4))
def test_a_link_is_as_safe_as_the_way_to_its_target(level, entry, tmp_path):
    link, elsewhere = [entry, *entry.parents][level], tmp_path / "elsewhere"
    elsewhere.mkdir(0o755)
    link.symlink_to(os.path.relpath(link.rename(elsewhere / "moved"), link.parent))
    assert is_served(entry)
    elsewhere.chmod(0o777)
    assert not is_served(entry)


@as_root
def test_a_strangers_link_in_a_sticky_folder(entry, tmp_path):
    link = entry.parents[1]
    link.symlink_to(link.rename(tmp_path / "moved"))
    link.parent.chmod(0o1777)
    assert is_served(entry)
    os.lchown(link, STRANGER, -1)
    assert not is_served(entry)


@pytest.mark.parametrize(
    ("gid", "name", "members", "is_private"),
    [
        (500, "ada", [], True),
        (500, "ada", ["ada"], True),
        (500, "ada", ["bob"], False),
        (500, "users", [], False),
        (501, "ada", [], False),
    ],
)
def test_which_groups_are_private(gid, name, members, is_private, monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", lambda _: SimpleNamespace(pw_name="ada", pw_gid=500))
    monkeypatch.setattr("grp.getgrgid", lambda _: SimpleNamespace(gr_name=name, gr_mem=members))
    assert permissions._is_private_group.__wrapped__(gid) == is_private


def test_a_private_group_may_write_unless_an_acl_adds_a_user(entry, monkeypatch):
    monkeypatch.setattr(permissions, "_is_private_group", lambda gid: True)
    entry.parents[1].chmod(0o775)
    assert is_served(entry)
    # The owner, the stranger, the group, the mask and the others, in the kernel's format.
    rules = [(1, 7, -1), (2, 7, STRANGER), (4, 5, -1), (16, 7, -1), (32, 5, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    try:
        os.setxattr(entry.parents[1], "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("the file system has no access control lists")
    assert not is_served(entry)


def test_trust_covers_only_the_directory_that_it_names(entry, tmp_path, monkeypatch):
    entry.parents[1].chmod(0o777)
    for named in ("", "1", tmp_path):
        monkeypatch.setenv("DISTFUSE_TRUSTED_CACHE_DIR", str(named))
        assert not is_served(entry)
    monkeypatch.setenv("DISTFUSE_TRUSTED_CACHE_DIR", f"{entry.parents[1]}/")
    assert is_served(entry)
    directory.store(shared := entry.parents[1] / "new/entry", b"code", 1000)
    assert shared.parent.stat().st_mode & 0o777 == 0o775


def test_a_swapped_library_is_not_run(empty_cache):
    def answer(value):
        return load_library("answer", f'extern "C" int answer() {{ return {value}; }}', ()).answer()

    answer(1)
    (first,) = files(empty_cache)
    answer(2)
    (second,) = set(files(empty_cache)) - {first}
    second.replace(first)
    moved = empty_cache.rename(empty_cache.with_name("open"))  # the loader remembers old paths
    moved.chmod(0o777)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTFUSE_CACHE_DIR", str(moved))
        assert answer(1) == 1
        patch.setenv("DISTFUSE_TRUSTED_CACHE_DIR", str(moved))
        assert answer(1) == 2


def test_cubins_are_neither_read_nor_kept(empty_cache):
    KERNELS.get(kernel(1), "sm_80")
    empty_cache.chmod(0o777)
    cache = KernelCache(1 << 20)
    for value in (1, 2):
        cache.get(kernel(value), "sm_80")
    assert "0 read from disk, 2 compiled" in cache.statistics()
    assert len(files(empty_cache)) == 1


@pytest.mark.parametrize(("mode", "kernels"), [(0o700, 1), (0o777, 0)])
def test_the_default_file_gives_only_its_definitions(mode, kernels, empty_cache, monkeypatch):
    with df.FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * 2)
    KERNELS.get(kernel(1), "sm_80")
    df.serialize()
    empty_cache.chmod(mode)
    df.FusionCache.reset()
    monkeypatch.setattr(df.FusionCache, "_instance", None)
    assert (df.FusionCache.get().num_fusions(), len(KERNELS.snapshot())) == (1, kernels)


def test_saving_the_default_file_follows_no_link(empty_cache, tmp_path):
    df.serialize()
    (default,) = files(empty_cache)
    (notes := Path(tmp_path, "notes")).write_text("mine")
    default.unlink()
    default.symlink_to(notes)
    df.serialize()
    assert notes.read_text() == "mine" and atomic_file.is_intact(default.read_bytes())
