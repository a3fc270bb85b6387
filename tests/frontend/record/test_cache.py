"""The FusionCache in memory: sharing, statistics, failures, bounds and threads."""

import gc
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

import distfuse as df
from distfuse import FusionCache, FusionDefinition
from distfuse.frontend.record.cache import entry_by_id, entry_of
from distfuse.frontend.record.replay import Replay
from distfuse.ir.errors import ArgumentError, DefinitionError, ShardingError

pytestmark = pytest.mark.usefixtures("empty_cache")


def scaled(factor, **options):
    with FusionDefinition(**options) as fd:
        fd.add_output(fd.define_tensor([-1]) * factor)
    return fd


def trie_size():
    gc.collect()
    return int(re.search(r"Trie: (\d+) records", FusionCache.get().stats())[1])


@pytest.fixture
def traced(monkeypatch):
    """The name of each call that is traced."""
    names, apply = [], Replay.apply

    def noting(self, name, *rest):
        names.append(name)
        return apply(self, name, *rest)

    monkeypatch.setattr(Replay, "apply", noting)
    return names


def test_a_cached_definition_is_not_traced_again(traced):
    first = scaled(2.0)
    assert traced == ["define_tensor", "ops.mul", "add_output"]
    assert scaled(2.0).id() == scaled(numpy.float32(2)).id() == first.id()
    assert len(traced) == 3


def test_numbers_that_print_alike_are_told_apart():
    class Rounded(float):
        def __repr__(self):
            return f"{self:.1f}"

    results = [scaled(Rounded(x)).execute([torch.ones(1)])[0].item() for x in (1.0, 1.03125)]
    assert results == [1.0, 1.03125]


def test_statistics_count_hits_by_id():
    for factor in (2, 3, 2, 2):
        scaled(factor)
    cache = FusionCache.get()
    assert cache.stats().splitlines()[:6] == [
        "Fusions: 2 of at most 16384, 0 evicted",
        "Lookups: 2 hits, 2 misses",
        "  id 0: 2 hits",
        "  id 1: 0 hits",
        "Failures: 0 remembered, 0 raised again",
        "Trie: 5 records",
    ]
    assert repr(cache) == "FusionCache(num_fusions=2, max_fusions=16384)"


def test_entries_are_found_by_id_and_by_records():
    scaled(2)
    entry = entry_by_id(scaled(3).id())
    assert entry_of(entry.records) is entry
    with pytest.raises(DefinitionError, match="no fusion with id 2"):
        entry_by_id(2)


def test_reset_empties_the_cache_and_spares_held_definitions():
    cache, held = FusionCache.get(), scaled(2)
    cache.reset()
    assert (cache.num_fusions(), trie_size(), scaled(3).id()) == (0, 0, 0)
    assert held.execute([torch.ones(1)])[0].item() == 2


def test_the_least_recently_used_fusion_is_evicted():
    cache = FusionCache.get(max_fusions=2)
    kept, evicted = scaled(2), scaled(3)
    scaled(2)
    scaled(4)
    assert FusionCache.get().num_fusions() == 2
    assert scaled(2).id() == kept.id()
    assert scaled(3).id() == 3  # ids are not reused
    assert evicted.execute([torch.ones(1)])[0].item() == 3
    FusionCache.get(max_fusions=1)
    assert cache.num_fusions() == 1


def test_eviction_frees_the_fusion_and_its_branch():
    FusionCache.get(max_fusions=2)
    fusion = weakref.ref(entry_by_id(scaled(0).id()).fusion)
    for factor in range(1, 20):
        scaled(factor)
    assert trie_size() == 5
    assert fusion() is None


def test_abandoned_definitions_leave_no_branch():
    for factor in range(20):
        FusionDefinition().__enter__().define_tensor([-1]) * factor
        with pytest.raises(ZeroDivisionError), FusionDefinition() as fd:
            fd.ops.mul(fd.define_tensor([factor]), 1 / 0)
    del fd
    assert (trie_size(), FusionCache.get().num_fusions()) == (0, 0)


def sum_over_a_missing_axis(size):
    with FusionDefinition() as fd:
        fd.ops.sum(fd.define_tensor([size]), [3])


def test_failures_are_remembered_and_name_the_latest_line(traced):
    with pytest.raises(DefinitionError, match="no axis 3") as first:
        sum_over_a_missing_axis(2)
    with pytest.raises(DefinitionError, match="no axis 3") as second, FusionDefinition() as fd:
        fd.ops.sum(fd.define_tensor([2]), [3])
    assert f"test_cache.py:{second.tb.tb_lineno}:" in str(second.value) != str(first.value)
    assert traced == ["define_tensor", "ops.sum"]
    assert "1 remembered, 1 raised again" in FusionCache.get().stats()


def test_a_failure_at_the_end_of_the_block_is_remembered(traced):
    shardings = [df.DeviceMesh(ranks).sharding("x") for ranks in ([0, 1], [1, 0])]
    for _ in range(2):
        with pytest.raises(ShardingError, match="mesh"), FusionDefinition() as fd:
            x = fd.ops.reshard(fd.define_tensor([2], sharding=shardings[0]), shardings[1])
            fd.add_output(x, fd.define_tensor([2]))
    assert (len(traced), FusionCache.get().num_fusions()) == (4, 0)


def test_remembered_failures_are_bounded():
    for size in range(300):
        with pytest.raises(DefinitionError):
            sum_over_a_missing_axis(size)
    assert trie_size() == 256


def test_a_definition_that_shares_a_prefix_keeps_its_own_lines():
    scaled(2)
    with FusionDefinition() as fd:
        x, line = fd.define_tensor([-1]), sys._getframe().f_lineno
        fd.add_output(-x)
    with pytest.raises(ArgumentError, match=f"test_cache.py:{line}"):
        fd.execute([torch.ones(2, 2)])


def test_a_recording_outlives_a_reset():
    scaled(2)
    with FusionDefinition() as fd:
        y = fd.define_tensor([-1]) * 2
        FusionCache.reset()
        other = scaled(3)
        fd.add_output(y)
    assert scaled(2).id() == fd.id() != other.id()


@pytest.mark.parametrize("max_fusions", [3, 100])
def test_threads_record_at_once(max_fusions, hasty_threads):
    cache = FusionCache.get(max_fusions)

    def run(factor):
        fd = scaled(factor)
        assert fd.execute([torch.ones(1)])[0].item() == factor
        assert cache.stats()
        return fd.id(), factor

    with ThreadPoolExecutor(8) as pool:
        pairs = set(pool.map(run, [k // 8 % 10 for k in range(160)]))
    assert len(dict(pairs)) == len(pairs)  # no id names two definitions
    assert cache.num_fusions() == min(max_fusions, 10)
    assert max_fusions < 10 or len(pairs) == 10


def test_a_huge_vector_is_refused_before_its_entries_are_made():
    with pytest.raises(RuntimeError, match="from 0 to 100,000 entries"), FusionDefinition() as fd:
        fd.define_vector(2**31)


@pytest.mark.parametrize("cached", [False, True])
def test_the_call_that_passes_max_length_is_refused(cached):
    if cached:
        scaled(2, max_length=3)
    with FusionDefinition(max_length=2) as fd:
        y = fd.define_tensor([-1]) * 2
        with pytest.raises(DefinitionError, match=r"add_output at .* max_length of 2 records"):
            fd.add_output(y)


def test_each_int_in_a_shape_counts_towards_max_length():
    def record(max_length):
        with FusionDefinition(max_length=max_length) as fd:
            x = fd.ops.reshape(fd.define_tensor([2, 3, 4]), [6, 2, 2])
            fd.add_output(fd.ops.permute(x, [2, 1, 0]))

    record(7)
    with pytest.raises(DefinitionError, match="max_length of 6"):
        record(6)


def test_max_length_is_100_000_by_default():
    with pytest.raises(DefinitionError, match="max_length of 100000"), FusionDefinition() as fd:
        fd.define_vector([1] * 100_000)


def test_a_long_branch_is_freed_without_recursion():
    with FusionDefinition() as fd:
        for _ in range(5000):
            fd.define_vector(0)
    assert trie_size() == 5000
    FusionCache.reset()
    assert trie_size() == 0


@pytest.mark.parametrize(("limit", "kind"), [(0, ValueError), (2.5, TypeError), (True, TypeError)])
def test_a_senseless_limit_is_refused(limit, kind):
    with pytest.raises(kind, match="max_fusions"):
        FusionCache.get(limit)
