"""A file that the first version wrote, which every later version must open."""

import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import distfuse as df
from distfuse.runtime.cache import file_format
from tests.frontend.record.stored_definitions import FOUR_RANKS, ONE_RANK, record_all

FILE = Path(__file__).with_name("format1.dfus")


@pytest.fixture(autouse=True)
def loaded(empty_cache):
    df.FusionCache.get().deserialize(FILE)


def test_constants():
    x, n = torch.rand(2, 3) + 1, torch.tensor([7])
    results = df.FusionDefinition(id=0).execute([x, n])
    products = [x * number for number in (2.5, -0.0, -math.inf, math.nan)]
    assert_close(results, [*products, n - 2**62 - 1, n + 1, x * (1.5 - 2j)], equal_nan=True)
    assert results[1].signbit().all()


def test_scalars_and_vectors(device):
    x = torch.randn(4, 6, device=device).bfloat16()
    results = df.FusionDefinition(id=1).execute([x, 0.3, [3, 8]])
    y = (x.double() * 0.3).reshape(3, 8)
    assert_close(results, [*torch.var_mean(y, 1, correction=0, keepdim=True), y.reshape(6, 1, 4)])
    assert results[2].stride(0) == 1


def test_a_sharding_on_one_rank():
    x = torch.randn(5, 3)
    (y,) = df.FusionDefinition(id=2).execute([df.distribute(x, ONE_RANK.sharding("dp", "tp"))])
    assert y.sharding == ONE_RANK.sharding(None)
    assert_close(y.local, x.sum(0))


@pytest.mark.mpi(min_size=4)
def test_a_sharding_on_four_ranks(communicator):
    x = torch.randn(8, 3).to(communicator.device)
    sharded = df.distribute(x, FOUR_RANKS.sharding(("tp", "données"), None))
    (y,) = df.FusionDefinition(id=3).execute([sharded])
    assert y.sharding == FOUR_RANKS.sharding(None, "tp")
    assert_close(y.full_tensor(), -x)


def test_recording_finds_the_stored_definitions():
    assert [fd.id() for fd in reversed(record_all())] == [3, 2, 1, 0]
    assert df.FusionCache.get().num_fusions() == 4


def test_they_print_as_fresh_ones_do():
    stored = [repr(df.FusionDefinition(id=k)) for k in range(4)]
    df.FusionCache.reset()
    assert stored == [repr(fd) for fd in record_all()]


def test_its_kernel_is_for_its_own_version_alone(monkeypatch):
    monkeypatch.setattr(file_format, "VERSION", "0.1.0")
    (cubin,) = file_format.unpack(FILE.read_bytes()).kernels.values()
    assert cubin.image.startswith(b"\x7fELF") and cubin.registers > 0
    monkeypatch.setattr(file_format, "VERSION", "0.2.0")
    definitions, kernels = file_format.unpack(FILE.read_bytes())
    assert (len(definitions), kernels) == (4, {})
