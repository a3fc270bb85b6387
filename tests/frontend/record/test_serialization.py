"""Saving and loading the FusionCache, by hand and through the default file."""

import atexit
import os
import stat
from collections.abc import Sequence

import pytest
import torch

import distfuse as df
from distfuse import DistfuseError, FusionCache, FusionDefinition
from distfuse.frontend.record import serialization
from distfuse.frontend.trace.registry import OVERLOADS, Overload, _fits
from distfuse.frontend.trace.tracer import Tracer
from distfuse.ir import compose
from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Value
from distfuse.runtime.cache import atomic_file, file_format
from tests.frontend.record.stored_definitions import record_all
from tests.processes import run_script

pytestmark = pytest.mark.usefixtures("empty_cache")


def scaled(factor):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * factor)
    return fd


def factor_of(fusion_id):
    return FusionDefinition(id=fusion_id).execute([torch.ones(1)])[0].item()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def reload(file):
    def save_reset_and_load():
        cache = FusionCache.get()
        cache.serialize(file)
        cache.reset()
        assert cache.num_fusions() == 0
        cache.deserialize(str(file))

    return save_reset_and_load


def test_every_kind_of_argument_comes_back(reload):
    texts = [repr(fd) for fd in record_all()]
    for _ in range(2):
        reload()
        reload()
        assert [repr(FusionDefinition(id=k)) for k in range(len(texts))] == texts


def test_an_empty_cache_and_an_empty_definition_come_back(reload):
    reload()
    with FusionDefinition() as fd:
        pass
    reload()
    assert repr(FusionDefinition(id=0)) == repr(fd)


def test_recording_finds_a_loaded_definition_and_ids_go_on(reload):
    scaled(2), scaled(3)
    reload()
    assert [scaled(factor).id() for factor in (3, 4, 2)] == [1, 2, 0]
    assert [factor_of(k) for k in range(3)] == [2, 3, 4]


def test_unused_definitions_are_not_decoded(reload, monkeypatch):
    scaled(2)
    reload()
    monkeypatch.delattr(serialization.schema, "RecordsT")
    reload()
    assert scaled(2).id() == 0


def test_loading_adds_to_the_cache_and_renumbers_only_where_it_must(file):
    cache = FusionCache.get()
    scaled(2), scaled(3), scaled(4)
    cache.serialize(file)
    cache.reset()
    scaled(5), scaled(3)
    for _ in range(2):
        cache.deserialize(file)
    assert cache.num_fusions() == 4
    assert [factor_of(k) for k in range(4)] == [5, 3, 4, 2]


def test_a_small_cache_loads_the_definitions_used_last(file):
    scaled(2), scaled(3), scaled(4), scaled(2)
    FusionCache.get().serialize(file)
    FusionCache.reset()
    FusionCache.get(max_fusions=2).deserialize(file)
    assert (FusionCache.get().num_fusions(), factor_of(0), factor_of(2)) == (2, 2, 4)


def damaged_copies(content):
    yield from (content[:length] for length in range(0, len(content), 31))
    for k in range(0, len(content), 3):
        yield content[:k] + bytes([content[k] ^ 1 << k % 8]) + content[k + 1 :]
    yield content + b"\0"


def test_any_damage_is_refused_and_leaves_the_cache_as_it_was(file):
    cache = FusionCache.get()
    scaled(2)
    cache.serialize(file)
    cache.reset()
    scaled(3)
    before = cache.stats()
    for content in damaged_copies(file.read_bytes()):
        file.write_bytes(content)
        with pytest.raises(DistfuseError, match=r"saved: it is (truncated or damaged|not a dist)"):
            cache.deserialize(file)
    assert (cache.stats(), factor_of(0)) == (before, 3)


def test_files_of_other_kinds_are_refused(file, monkeypatch):
    cache = FusionCache.get()
    with pytest.raises(DistfuseError, match="Cannot load .*saved: No such file"):
        cache.deserialize(file)
    torch.save(torch.ones(1), file)
    with pytest.raises(DistfuseError, match="not a distfuse cache file"):
        cache.deserialize(file)
    atomic_file.write(file, b"\xff\xff\0\0DFUS")
    with pytest.raises(DistfuseError, match="malformed"):
        cache.deserialize(file)
    with monkeypatch.context() as later:
        later.setattr(file_format, "FORMAT_VERSION", 99)
        cache.serialize(file)
    with pytest.raises(DistfuseError, match="wrote it in format 99"):
        cache.deserialize(file)


def test_a_failed_write_raises_and_spares_the_old_file(file, monkeypatch):
    def fill_the_disk(body):  # once the temporary file is open
        raise OSError(28, "No space left on device")

    file.write_text("old")
    monkeypatch.setattr("distfuse.runtime.cache.atomic_file._with_checksum", fill_the_disk)
    with pytest.raises(DistfuseError, match="Cannot write .*saved: No space left"):
        FusionCache.get().serialize(file)
    assert [path.read_text() for path in file.parent.iterdir()] == ["old"]


def test_links_and_pipes_are_written_through(file, tmp_path):
    (link := tmp_path / "link").symlink_to(file)
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for path in (link, pipe):
            FusionCache.get().serialize(path)
        assert reader.read() == file.read_bytes()
    assert link.is_symlink() and stat.S_ISFIFO(pipe.stat().st_mode)


def first_version(b: Tracer, x: Value, /, dtype: DType = DType.f16) -> Value:
    return compose.cast(b, x, dtype)


def with_a_new_parameter(
    b: Tracer, renamed: Value, /, wide: bool = False, dtype: DType = DType.f16
) -> Value:
    return compose.cast(b, renamed, DType.f64 if wide else dtype)


def with_another_default(b: Tracer, x: Value, /, dtype: DType = DType.f64) -> Value:
    return compose.cast(b, x, dtype)


def on_an_axis(b: Tracer, x: Value, /, dim: int = 0) -> Value:
    return compose.cast(b, x, DType.f16)


def on_axes(b: Tracer, x: Value, /, dims: Sequence[int] = ()) -> Value:
    return compose.cast(b, x, DType.f64)


@pytest.fixture
def install(monkeypatch):
    """Makes these functions the overloads of `ops.changing`."""
    return lambda *versions: monkeypatch.setitem(
        OVERLOADS, "ops.changing", [*map(Overload, versions)]
    )


def changing(*args):
    with FusionDefinition() as fd:
        fd.add_output(fd._record("ops.changing", [fd.define_tensor([1]), *args], {}))
    return fd


def dtype_of(fd):
    return fd.execute([torch.ones(1)])[0].dtype


def test_a_parameter_added_later_gets_its_default(install, reload):
    install(first_version)
    changing()
    reload()
    install(with_a_new_parameter)
    assert dtype_of(FusionDefinition(id=0)) == torch.float16
    assert (changing().id(), changing(True).id()) == (0, 1)


def test_a_changed_default_changes_no_stored_definition(install, reload):
    install(first_version)
    changing()
    reload()
    install(with_another_default)
    assert dtype_of(FusionDefinition(id=0)) == torch.float16
    assert dtype_of(changing(df.DataType.Double)) == torch.float64


def test_an_op_that_this_version_lacks_spoils_only_its_own_definition(install, reload):
    install(first_version)
    changing(), scaled(2)
    reload()
    install()
    with pytest.raises(DistfuseError, match="Fusion 0 comes from a file.* no fd.ops.changing"):
        FusionDefinition(id=0)
    assert factor_of(1) == 2


def test_overloads_that_differ_only_in_defaults_are_told_apart(install):
    install(on_an_axis, on_axes)
    assert [dtype_of(changing(0)), dtype_of(changing([]))] == [torch.float16, torch.float64]


def test_every_default_can_be_stored_and_bound_again():
    for name, overloads in OVERLOADS.items():
        for overload in overloads:
            parameters = overload.signature.parameters.values()
            defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            stored = serialization.pack_records([serialization.StoredCall(name, defaults, "")])
            assert serialization.unpack_records(stored)[0].arguments == defaults
            assert all(
                _fits(x, overload.signature.parameters[p].annotation) for p, x in defaults.items()
            )


@pytest.fixture
def restart(monkeypatch):
    """Leaves the cache as a new process has it."""

    def forget():
        FusionCache.reset()
        monkeypatch.setattr(FusionCache, "_instance", None)
        monkeypatch.setattr(FusionCache, "_selected_device", None)

    monkeypatch.setenv("LOCAL_RANK", "0")
    return forget


def test_each_rank_starts_from_its_own_default_file(restart, monkeypatch):
    for rank in (0, 1):
        restart()
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        scaled(10 + rank)
        df.serialize()
    restart()
    assert (FusionCache.get().num_fusions(), factor_of(0)) == (1, 11)
    restart()
    assert (FusionCache.get(selected_device=0).num_fusions(), factor_of(0)) == (1, 10)


def test_only_the_first_use_loads_the_default_file(restart):
    scaled(2)
    df.serialize()
    restart()
    assert FusionCache.get(load_from_default_workspace=False).num_fusions() == 0
    assert FusionCache.get().num_fusions() == 0
    restart()
    FusionCache.reset()
    assert FusionCache.get().num_fusions() == 0


def test_a_damaged_default_file_is_passed_over(restart, empty_cache, caplog):
    scaled(2)
    df.serialize()
    (default,) = (empty_cache / "workspaces").iterdir()
    default.write_bytes(default.read_bytes()[:-1])
    restart()
    assert factor_of(scaled(3).id()) == 3
    assert FusionCache.get().num_fusions() == 1
    assert "rank0.dfus: it is truncated or damaged" in caplog.text


def test_automatic_serialization_saves_at_exit(restart):
    run_script("""
        import distfuse as df
        df.enable_automatic_serialization()
        with df.FusionDefinition() as fd:
            fd.add_output(fd.define_tensor([-1]) * 7)
    """)
    restart()
    assert factor_of(0) == 7


def test_automatic_serialization_only_warns_and_can_be_turned_off(empty_cache, monkeypatch, caplog):
    handlers = set()
    monkeypatch.setattr(atexit, "register", handlers.add)
    monkeypatch.setattr(atexit, "unregister", handlers.discard)
    empty_cache.touch()
    df.enable_automatic_serialization()
    (at_exit,) = handlers
    at_exit()
    assert "Cannot write the FusionCache file" in caplog.text
    df.disable_automatic_serialization()
    assert not handlers
