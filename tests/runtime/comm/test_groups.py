"""A group means the same on Gloo, on NCCL, in a simulation, and for a rank alone."""

import functools
import inspect
import math

import pytest
import torch

import distfuse as df
from distfuse.ir.errors import CommunicatorError

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint32]
DTYPES = [*FLOATS, *INTEGERS, torch.float8_e4m3fn, torch.bool, torch.complex64]
SHAPES = [(), (1,), (3, 5), (2, 0)]
COMBINERS = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


MPI, GPU = pytest.mark.mpi, pytest.mark.gpu
CARRIERS = [
    pytest.param("gloo", marks=MPI),
    pytest.param("nccl", marks=[MPI, GPU]),
    "simulated",
    pytest.param("simulated-gpu", marks=GPU),
    "solo",
]


def on_every_rank(test):
    """Gives `test` a group, whose order sorting would change, with the rank and its device."""

    def on_this_rank(carrier, arguments):
        communicator = df.Communicator.instance()
        device = torch.device("cpu") if carrier == "gloo" else communicator.device
        size = communicator.size()
        [group] = communicator.groups([(size - 1, *range(size - 1))], device)
        test(group, communicator.rank(), device, **arguments)

    def run(carrier, **arguments):
        script = functools.partial(on_this_rank, carrier, arguments)
        if carrier in ("gloo", "nccl"):
            script()
        else:
            device = "cuda" if carrier == "simulated-gpu" else "cpu"
            df.simulate(script, ranks=1 if carrier == "solo" else 3, device=device)

    first, _, _, *own = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="carrier"), *own])
    return pytest.mark.parametrize("carrier", CARRIERS)(run)


def draw(shape, dtype):
    """The same on every rank, and small enough that no order of reduction rounds."""
    values = torch.randint(-2 if dtype.is_signed else 0, 3, shape)
    if dtype.is_complex:
        values = values + 1j * torch.randint(-2, 3, shape)
    return values.to(dtype)


def widen(x):
    return x.cpu().to(torch.complex128 if x.is_complex() else torch.float64)


def assert_same(actual, expected):
    torch.testing.assert_close(widen(actual), widen(expected), rtol=0, atol=0, equal_nan=True)


def check_reductions(group, rank, device, parts, combiner):
    """`parts[i]`, whose first extent is the group's size too, is what member i contributes."""
    member = group.group_ranks.index(rank)
    expected = functools.reduce(COMBINERS[combiner], widen(parts)).to(parts.dtype)

    x = parts[member].to(device, copy=True)
    out = x.new_empty(x.shape[1:])
    group.reduce_scatter(out, x, combiner).wait()
    assert_same(out, expected[member])
    assert_same(x, parts[member])

    x = parts[member, 0].to(device, copy=True)
    group.all_reduce(x, combiner).wait()
    assert_same(x, expected[0])

    x = parts[member, 0].to(device, copy=True)
    group.reduce(x, group.group_ranks[-1], combiner).wait()
    if rank == group.group_ranks[-1]:
        assert_same(x, expected[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_every_rank
def test_all_gather_follows_the_groups_order(group, rank, device, dtype):
    for shape in SHAPES:
        parts = draw((len(group.group_ranks), *shape), dtype)
        out = torch.empty_like(parts, device=device)
        group.all_gather(out, parts[group.group_ranks.index(rank)].to(device)).wait()
        assert_same(out, parts)


@on_every_rank
def test_all_gather_takes_a_lone_element_of_any_stride(group, rank, device):
    x = torch.full((1, 5), rank, dtype=torch.int16, device=device)[:, 2]
    out = x.new_empty(len(group.group_ranks), 1)
    group.all_gather(out, x).wait()
    assert tuple(out.flatten().tolist()) == group.group_ranks


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_every_rank
def test_reductions_match_pytorch(group, rank, device, dtype):
    size = len(group.group_ranks)
    for combiner in ("sum", "prod") if dtype.is_complex else COMBINERS:
        for shape in SHAPES:
            parts = draw((size, size, *shape), dtype)
            check_reductions(group, rank, device, parts, combiner)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("combiner", COMBINERS)
@on_every_rank
def test_a_nan_from_any_rank_survives(group, rank, device, dtype, combiner):
    size = len(group.group_ranks)
    parts = torch.ones(size, size, size + 1)
    for member in range(size):
        parts[member, :, member] = math.nan
    check_reductions(group, rank, device, parts.to(dtype), combiner)


@pytest.mark.parametrize(
    ("dtype", "combiner", "message"),
    [
        (torch.complex64, "max", "max of torch.complex64"),
        (torch.uint64, "min", "min of torch.uint64"),
        (torch.float32, "mean", "Unknown combiner 'mean'"),
    ],
)
@on_every_rank
def test_impossible_reductions_are_refused(group, rank, device, dtype, combiner, message):
    x = torch.empty(len(group.group_ranks), 2, dtype=dtype, device=device)
    with pytest.raises(CommunicatorError, match=message):
        group.all_reduce(x, combiner)
    with pytest.raises(CommunicatorError, match=message):
        group.reduce_scatter(x.new_empty(2), x, combiner)


@on_every_rank
def test_collectives_in_flight_may_be_awaited_in_any_order(group, rank, device):
    total, largest = (torch.full((70_001,), rank + 1.0, device=device) for _ in "ab")
    pending = [group.all_reduce(total, "sum"), group.all_reduce(largest, "max")]
    for collective in reversed(pending):
        collective.wait()
    assert total.unique().tolist() == [sum(group.group_ranks) + len(group.group_ranks)]
    assert largest.unique().tolist() == [max(group.group_ranks) + 1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_every_rank
def test_all_to_all_and_broadcast_follow_the_groups_order(group, rank, device, dtype):
    size, member = len(group.group_ranks), group.group_ranks.index(rank)
    for shape in SHAPES:
        parts = draw((size, size, *shape), dtype)
        x = parts[member].to(device, copy=True)
        out = torch.empty_like(x)
        group.all_to_all(out, x).wait()
        assert_same(out, parts[:, member])
        group.broadcast(x, group.group_ranks[0]).wait()
        assert_same(x, parts[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on_every_rank
def test_all_pairs_swap_tensors_of_different_lengths(group, rank, device, dtype):
    ranks = range(len(group.group_ranks))
    # What rank 0 sends to rank 1 is empty.
    sent = {(a, b): draw((3 * a + abs(b - 1), 5), dtype) for a in ranks for b in ranks}
    peers = [peer for peer in ranks if peer != rank]
    sends = [(sent[rank, peer].to(device), peer) for peer in peers]
    receives = [(torch.empty_like(sent[peer, rank], device=device), peer) for peer in peers]
    group.exchange(sends, receives).wait()
    for x, peer in receives:
        assert_same(x, sent[peer, rank])


@on_every_rank
def test_transfers_in_flight_keep_their_order_and_need_only_their_ends(group, rank, device):
    last = len(group.group_ranks) - 1
    xs = [torch.full((70_001,), float(rank + k), device=device) for k in range(3)]
    pending = []
    if last and rank in (0, last):
        for x in xs:
            transfers = ([(x, 0)], []) if rank else ([], [(x, last)])
            pending.append(group.exchange(*transfers))
    total = torch.ones(1, device=device)
    pending.append(group.all_reduce(total, "sum"))
    for communication in reversed(pending):
        communication.wait()
    assert [x.unique().item() for x in xs] == [(rank or last) + k for k in range(3)]
    assert total.item() == len(group.group_ranks)


def start_everything(group, rank, x):
    """What `together` takes, and the results, each with its value if rank r's `x` is all r + c."""
    size, group_ranks = len(group.group_ranks), group.group_ranks
    total, largest, root, first = (x.clone() for _ in range(4))
    gathered, swapped, received, piece = x.new_empty(size, size), *map(torch.clone, (x, x, x[0]))
    ring = ([(x, (rank + 1) % size)], [(received, (rank - 1) % size)]) if size > 1 else ([], [])
    starts = [
        lambda: group.all_reduce(total, "sum"),
        lambda: group.all_reduce(largest, "max"),  # combines on arrival
        lambda: group.all_gather(gathered, x),
        lambda: group.reduce_scatter(piece, x, "min"),
        lambda: group.all_to_all(swapped, x),
        lambda: group.broadcast(first, group_ranks[0]),
        lambda: group.reduce(root, 0, "sum"),
        lambda: group.exchange(*ring),
        lambda: group.all_reduce(x[:0], "sum"),
    ]

    def check(c):
        assert total.tolist() == [sum(group_ranks) + size * c] * size
        assert largest.tolist() == [size - 1 + c] * size
        assert gathered.tolist() == [[member + c] * size for member in group_ranks]
        assert piece.item() == c
        assert swapped.tolist() == [member + c for member in group_ranks]
        assert first.tolist() == [group_ranks[0] + c] * size
        assert rank != 0 or root.tolist() == total.tolist()
        assert received.tolist() == [(rank - 1) % size + c] * size

    return starts, check


@on_every_rank
def test_communications_run_together(group, rank, device):
    x = torch.full((len(group.group_ranks),), rank + 5.0, device=device)
    starts, check = start_everything(group, rank, x)
    group.together(starts).wait()
    check(5)
    group.together([]).wait()
    group.together(starts[-1:]).wait()


@MPI
@GPU
@pytest.mark.parametrize("coalesced", [False, True])
def test_communications_are_captured_across_side_streams(communicator, coalesced):
    rank, size = communicator.rank(), communicator.size()
    [group] = communicator.groups([tuple(range(size))], communicator.device)
    x, side = torch.full((size,), float(rank), device=communicator.device), torch.cuda.Stream()

    def step():
        starts, check = start_everything(group, rank, x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            pending = [group.together(starts)] if coalesced else [start() for start in starts]
        for communication in pending:
            communication.wait()
        torch.cuda.current_stream().wait_stream(side)
        return check

    step()(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        check = step()
    for c in (1, 2):
        x += 1
        graph.replay()
        check(c)


@on_every_rank
def test_bad_roots_and_peers_are_refused(group, rank, device):
    x = torch.zeros(1, device=device)
    with pytest.raises(CommunicatorError, match="Rank 99 is not in the group"):
        group.broadcast(x, 99)
    with pytest.raises(CommunicatorError, match="Rank 99 is not in the group"):
        group.reduce(x, 99, "max")
    with pytest.raises(CommunicatorError, match="Rank 99 is not in the group"):
        group.exchange([(x, 99)], [])
    for peers in ([rank], [(rank + 1) % len(group.group_ranks)] * 2):
        with pytest.raises(CommunicatorError, match="one tensor each way with each other rank"):
            group.exchange([], [(x, peer) for peer in peers])
