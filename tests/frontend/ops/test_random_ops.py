"""Random numbers, against Philox in Python's integers and its authors' known answers."""

import pytest
import torch

import distfuse as df
from distfuse.ir.ops.random import philox
from tests.philox import fraction, gaussian, table, words
from tests.support import assert_matches, define, work

# From Random123's kat_vectors: the counter, the key and the result, each from its lowest word up.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def signed(low, high):
    return ((high << 32 | low) + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_known_answers(counter, key, answer):
    state = [signed(*key), signed(*counter[:2]), signed(*counter[2:])]
    assert words(*state) == answer
    assert philox(*map(torch.tensor, state)).tolist() == answer


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_element_follows_from_its_position(dtype, device):
    x, seed, offset = torch.empty(7, 5, dtype=dtype, device=device).T, -(2**62) - 3, 2**40 + 1
    kind = df.DataType.Float if dtype == torch.float32 else df.DataType.Double

    def draws(ops, x, seed, offset):
        state = {"rng_seed": seed, "rng_offset": offset}
        return [
            ops.rand_like(x, **state),
            ops.randn_like(x, **state),
            ops.permute(ops.uniform(-1.0, 3.0, x.shape(), dtype=kind, **state), [1, 0]) + 0,
            ops.sum(ops.normal(2.0, 0.5, [5, 7], dtype=kind, **state), [0]),
        ]

    before = torch.get_rng_state()
    results = define(draws, [x, seed, offset]).execute([x, seed, offset])
    u, z = (table(f, 35, seed, offset, dtype).view(5, 7) for f in (fraction, gaussian))
    assert_matches(results, [u, z, (u * 4 - 1).T, (z / 2 + 2).sum(0)])
    assert {result.dtype for result in results} == {dtype}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(  # the torch backend would draw the whole tensor
    "backend", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_positions_past_32_bits(device):
    first = 2**35 + 1

    def window(ops, x):
        drawn = ops.uniform(0.0, 1.0, [2**36], rng_seed=1, rng_offset=2)
        return ops.slice(drawn, [first], [first + 6]) + x

    x = torch.zeros(6, device=device)
    expected = table(lambda i: fraction(first + i, 1, 2, torch.float32), 6)
    assert_matches(define(window, [x]).execute([x]), expected)


def test_the_default_generator_gives_each_op_and_each_call_its_own_offset(device):
    x = torch.empty(9, device=device)
    fd = define(lambda ops, x: [ops.rand_like(x), ops.rand_like(x)], [x])
    for seed in (5, 6, 5):
        torch.manual_seed(seed)
        results = fd.execute([x]) + fd.execute([x])
        assert_matches(results, [table(fraction, 9, seed, k, torch.float32) for k in range(4)])


def test_a_dropout_of_any_size_is_one_kernel(device):
    def dropout(ops, x):
        return ops.where(ops.rand_like(x, rng_seed=7, rng_offset=0) < 0.5, x, 0.0)

    fd = define(dropout, [torch.empty(2, 2)])
    for shape in [(2, 8), (3, 12), (5, 7), (3, 1), (1, 1), (0, 5), (9, 11)]:
        x = torch.randn(shape, device=device)
        kept = table(fraction, x.numel(), 7, 0, torch.float32).view(shape) < 0.5
        assert_matches(fd.execute([x]), x.cpu() * kept)
    assert work(fd, [x]) == ["Launch"]


def test_narrow_types_reach_the_closed_end_and_not_the_open_one(device):
    dtypes = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    kinds = [getattr(df.DataType, n) for n in ("Half", "BFloat16", "Float8_e4m3fn", "Float8_e5m2")]
    inputs = [torch.empty(30_000, dtype=dtype, device=device) for dtype in dtypes]

    def draws(ops, *xs):
        ranged = [ops.uniform(1.0, 2.0, xs[0].shape(), dtype=kind) for kind in kinds]
        return [*ranged, *map(ops.rand_like, xs), *map(ops.randn_like, xs)]

    results = define(draws, inputs).execute(inputs)
    assert [result.dtype for result in results] == dtypes * 3
    for k, dtype in enumerate(dtypes):
        ranged, unit, normal = (result.float() for result in results[k::4])
        assert (ranged.min(), ranged.max()) == (1, 2 - torch.finfo(dtype).eps)
        assert (unit.min(), unit.max()) == (0, 1 - torch.finfo(dtype).eps / 2)
        assert abs(normal.mean()) < 0.03
        assert abs(normal.std() - 1) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": df.DataType.Int}, "float types"),
        ({"rng_seed": 1}, "both"),
        ({"rng_seed": 1.5, "rng_offset": 0}, "integers"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(df.DistfuseError, match=message):
        define(lambda ops: ops.normal(0.0, 1.0, [3], **options), [])


@pytest.mark.mpi
def test_a_sharded_draw_equals_the_whole_one(device, communicator):
    mesh = df.DeviceMesh(range(communicator.size()))
    for entries in [("x", None), (None, "x")]:
        x = df.distribute(torch.zeros(8, 9, device=device), mesh.sharding(*entries))
        fd = define(lambda ops, x: x + ops.rand_like(x, rng_seed=3, rng_offset=4), [x])
        assert_matches(fd.execute([x]), table(fraction, 72, 3, 4, torch.float32).view(8, 9))
