"""Checks that the ranks of a parallelised model agree on what its programs take to be replicated.

That is every plain tensor among a call's arguments, and the model's parameters and buffers along
the mesh axes that do not shard them. Each call all-gathers sketches (sketch.py) of its arguments,
and every second call those of some pieces of the model (round_robin.py). All ranks then hold all
sketches, so they raise the same error. A GPU is not waited for: its result is read by a later call.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from distfuse import _torch
from distfuse.ir.errors import ArgumentError
from distfuse.ir.placement import Mesh
from distfuse.pytorch.parallel.replicas import sketch
from distfuse.pytorch.parallel.replicas.round_robin import Replica, RoundRobin, is_readable
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint, name_ranks

_CALLS_PER_TURN = 2
_EQUAL = WeakIdKeyDictionary()  # by tensor: the version that is checked, or equal by construction
_WHAT = "the check that the ranks' arguments and replicas are equal"
_EXCHANGE = Fingerprint.named(_WHAT)

# Where gradients are summed with atomics, each step adds its rounding to the replicas' distance.
_GPU_DRIFT = 1e-2

_WHOLE_BATCH = (
    "A plain tensor is the whole batch, so every rank must pass the same one. Wrap a rank's own "
    "rows in distfuse.from_local(batch, sharding); if the values are random, as sampled tokens "
    "are, give every rank the same seed"
)
_READ = (
    "The model reads it as a plain tensor, which must be the same on every rank. Make it a buffer "
    "before parallelize, or from one seed; wrap a rank's own rows in distfuse.from_local"
)
_DRIFTED = (
    "It is replicated, and its copies have drifted apart. Whatever changes a parameter, a gradient "
    "or a buffer, such as load_state_dict or an optimiser's step, must run alike on every rank"
)


class _Expectation(NamedTuple):
    """What one sketch in an exchange must satisfy, and what to say if it does not."""

    name: str
    axes: tuple[int, ...]  # of the mesh, along which the sketches should be equal
    tolerance: float  # as a fraction of the sketch's norm
    remedy: str
    least_norm: float = 0.0  # A smaller norm counts as this one.


class ReplicaCheck:
    """The checks of one model's calls."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._axes = mesh, tuple(range(len(mesh.shape)))
        self._round_robin = RoundRobin(mesh)
        self._calls = 0
        self._known: set[object] = set()  # the kinds of exchange that the ranks have agreed on

    @contextlib.contextmanager
    def around_call(
        self, arguments: Mapping[str, Tensor], state: Callable[[], Mapping[str, Tensor]]
    ) -> Iterator[Callable[[Mapping[str, Tensor]], None]]:
        """Checks a call of the model, which the body makes. Raises if this or an earlier one fails.

        `arguments` are its plain tensors, by the user's names. They are read first, since the call
        may overwrite them. The rest waits until the call has launched its kernels. `state` gives
        the model's parameters and buffers. The body gets a function that takes the other plain
        tensors that its programs read: attributes, globals, and what Python made between graphs.
        """
        communicator = Communicator.instance()
        device = communicator.device
        if len(self._mesh.ranks) == 1 or (device.type == "cuda" and _torch.is_stream_capturing()):
            yield lambda tensors: None
            return
        communicator.transport.deferred.run_ready()
        # A dictionary that was filled from a set has another order on each rank.
        given = {name: x for name, x in sorted(arguments.items()) if is_readable(x)}
        self._agree(_call_with(tuple((k, x.dtype, x.shape) for k, x in given.items())), (*given,))
        rows = [sketch.sketches([*given.values()], device)] if given else []
        expected = [
            _Expectation(name, self._axes, sketch.tolerance(x.dtype), _WHOLE_BATCH)
            for name, x in given.items()
        ]
        note_equal(given.values())
        others: list[str] = []

        def add(tensors: Mapping[str, Tensor]) -> None:
            if new := {k: x for k, x in tensors.items() if not _is_known(x) and is_readable(x)}:
                others.extend(new)
                rows.append(sketch.sketches([*new.values()], device))
                tolerances = ((k, sketch.tolerance(x.dtype)) for k, x in new.items())
                expected.extend(_Expectation(k, self._axes, t, _READ) for k, t in tolerances)
                note_equal(new.values())

        try:
            yield add
        except BaseException:
            _EQUAL.clear()  # The sketches are not compared.
            raise
        if others:
            self._agree(_comparison_of((*others,)), (*others,))
        if not self._calls % _CALLS_PER_TURN and (
            turn := self._round_robin.next_turn(tensors := state())
        ):
            self._agree(_comparison_of(tuple(x.name for x in turn)), len(turn))
            rows.append(sketch.sketches([x.local for x in turn], device))
            expected += (_no_drift(x, tensors[x.name]) for x in turn)
        must_wait = not self._calls  # so that a mistake in the script fails its first call
        self._calls += 1
        if rows:
            self._exchange(torch.cat(rows) if len(rows) > 1 else rows[0], expected, must_wait)

    def _agree(self, call: Fingerprint, kind: object) -> None:
        """Logs what will be exchanged, since a collective of unequal sizes would hang."""
        Communicator.instance().check_desync(self._mesh.sorted_ranks, call, kind not in self._known)
        self._known.add(kind)

    def _exchange(self, rows: Tensor, expected: Sequence[_Expectation], must_wait: bool) -> None:
        communicator, mesh = Communicator.instance(), self._mesh
        # A rank that has raised an error skips the exchange, which its log then shows.
        communicator.check_desync(mesh.sorted_ranks, _EXCHANGE, is_new=False)
        (group,) = communicator.groups([mesh.ranks], rows.device)
        gathered = rows.new_empty((len(mesh.ranks), *rows.shape))
        group.all_gather(gathered, rows, _WHAT).wait()
        communicator.transport.deferred.add(gathered, functools.partial(_compare, mesh, expected))
        if must_wait:
            communicator.transport.deferred.run_all()


def note_equal(tensors: Iterable[Tensor]) -> None:
    """Exempts tensors from the check until they are written to, such as a program's results."""
    for x in tensors:
        _EQUAL[x] = _torch.version_of(x)


def _is_known(x: Tensor) -> bool:
    return bool(_EQUAL.get(x) == _torch.version_of(x))


def _no_drift(replica: Replica, whole: Tensor) -> _Expectation:
    name, x, axes = replica
    tolerance, least_norm = sketch.tolerance(x.dtype), 0.0
    if isinstance(whole, nn.Parameter) and x.dtype.to_real().is_floating_point:
        tolerance = max(tolerance, _GPU_DRIFT * x.is_cuda)
        # A bias that has no effect, like that of attention's keys, holds nothing but rounding.
        least_norm = math.sqrt(whole.numel()) * (whole.ndim <= 1)
    return _Expectation(name, axes, tolerance, _DRIFTED, least_norm)


def _compare(mesh: Mesh, expected: Sequence[_Expectation], sketches: Tensor) -> None:
    """Takes the sketches by rank and by tensor, and raises about the first tensor that differs."""
    firsts = _first_replicas(mesh, tuple(x.axes for x in expected))
    references = sketches.gather(0, firsts)
    if torch.equal(sketches, references):
        return
    scales = references.abs().amax(2, keepdim=True).clamp_min(1e-300)  # or squares may overflow
    gaps, norms = (
        (x / scales).norm(dim=2) * scales[..., 0] for x in (sketches - references, references)
    )
    for k, (name, _, tolerance, remedy, least_norm) in enumerate(expected):
        differs = gaps[:, k] > tolerance * norms[:, k].clamp_min(least_norm)
        if differs.any():
            _EQUAL.clear()  # A script that catches the error must meet it again.
            first = int(firsts[differs, k, 0][0])
            others = (differs & (firsts[:, k, 0] == first)).nonzero()[:, 0].tolist()
            raise ArgumentError(
                f"The ranks have different values for {name}: rank {mesh.ranks[first]} against "
                f"{name_ranks(mesh.ranks[position] for position in others)}. {remedy}."
            )


@functools.lru_cache(maxsize=64)
def _first_replicas(mesh: Mesh, axes_by_tensor: tuple[tuple[int, ...], ...]) -> Tensor:
    """Returns, for each number in the gathered sketches, the first rank that should share it."""
    positions = torch.arange(len(mesh.ranks), device="cpu").view(mesh.shape)
    firsts = [positions.amin(axes, True).expand(mesh.shape).flatten() for axes in axes_by_tensor]
    return torch.stack(firsts, 1)[..., None].expand(-1, -1, sketch.WIDTH)


@functools.lru_cache(maxsize=1024)
def _call_with(arguments: tuple[tuple[str, torch.dtype, torch.Size], ...]) -> Fingerprint:
    names = ", ".join(name for name, _, _ in arguments) or "none"
    types = (
        (f"the type or shape of {name}. {_WHOLE_BATCH}", f"{dtype}{list(shape)}")
        for name, dtype, shape in arguments
    )
    call = "the call", "a call of a parallelised model"
    return Fingerprint.of([call, ("which arguments are plain tensors", names), *types])


@functools.lru_cache(maxsize=1024)
def _comparison_of(names: tuple[str, ...]) -> Fingerprint:
    return Fingerprint.of(
        [("the call", _WHAT), *(("the model's parameters and buffers", name) for name in names)]
    )
