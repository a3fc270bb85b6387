"""`fd.check`: runs a definition sharded and unsharded, and finds the first op where they differ.

Every rank of the meshes calls it with its own arguments. Each gathers the whole arguments, runs a
copy of the definition without shardings, and compares its shards with that. The ranks exchange
their errors, so they all raise the same `MismatchError`, or none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from distfuse.frontend.inspect.validation import tolerances
from distfuse.frontend.record.cache import entry_of
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.record.rewriting import RecordWriter, operands
from distfuse.frontend.trace.concrete import concrete_inputs
from distfuse.frontend.trace.records import Record, Ref
from distfuse.frontend.trace.registry import resolve
from distfuse.ir.errors import DistfuseError, ShardingError
from distfuse.ir.graph import Graph, Origin, Value
from distfuse.ir.ops.attention.seeded import SeededPass
from distfuse.ir.ops.copies import Update
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit import rng
from distfuse.runtime.jit.arguments import TensorArgument, check_call
from distfuse.runtime.jit.definition import TensorParameter
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.tensor.device_mesh import coordinates_in
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, distribute, local_of

# These change no value, only where it is made.
_PLACING = ("ops.reshard", "ops.in_chunks", "direct.in_chunks")


class MismatchError(DistfuseError, AssertionError):
    """A sharded run differs from the unsharded one, or ranks disagree on a replicated input."""


@dataclass(frozen=True, slots=True)
class _Difference:
    error: float  # the largest, over elements and ranks
    rank: int  # the rank that has that error
    peak: float  # the largest magnitude in the unsharded tensor
    tolerance: float  # for magnitudes of about 1

    def exceeds(self, slack: float) -> bool:
        return self.error > self.tolerance * self.peak + slack

    def __str__(self) -> str:
        return (
            f"differs from the unsharded run by {self.error:.3g} on rank {self.rank}, where its "
            f"values reach {self.peak:.3g} and rounding explains {self.tolerance * self.peak:.3g}"
        )


def check(entry: FusionEntry, arguments: Sequence[Any]) -> None:
    if not (meshes := entry.fusion.definition.meshes):
        raise ShardingError("fd.check compares sharded with unsharded, but there is no sharding.")
    if any(coordinates_in(mesh) is not None for mesh in meshes):
        _ShardingCheck(entry, arguments).run()


class _ShardingCheck:
    """One run of `fd.check` on one rank."""

    def __init__(self, entry: FusionEntry, arguments: Sequence[Any]) -> None:
        self._records, self._arguments = entry.records, arguments
        self._definition = definition = entry.fusion.definition
        self._call = check_call(definition, arguments, None)
        self._ranks = definition.ranks
        self._wholes: list[Any] = []

    def run(self) -> None:
        """Compares the definition as it is first, because extra outputs would change its plan."""
        results = self._compare(self._records)
        if not any(difference.exceeds(0) for _, difference in results):
            return
        slack = self._blame_an_op()
        for origin, difference in results:
            if difference.exceeds(slack):
                raise MismatchError(
                    f"The result of {origin} {difference}. No op differs when all their results "
                    "are kept, so the fault is in how this plan joins them."
                )

    def _blame_an_op(self) -> float:
        """Makes every tensor an output, and raises for the first that differs.

        If none does, it returns the absolute error that cancellation explains.
        """
        made = [(r, ref) for r in self._records for ref, _ in r.results if ref.kind == "T"]
        kept = [record for record in self._records if record.name != "add_output"]
        kept += (
            Record("add_output", {"output": ref, "stride_order": ()}, (), record.origin)
            for record, ref in made
        )
        peaks: dict[Ref, float] = {}
        slack = 0.0
        for (record, ref), (_, difference) in zip(made, self._compare(kept)):
            peaks[ref] = difference.peak
            if difference.exceeds(slack):
                # Where terms cancel, their rounding errors stay.
                terms = max((peaks.get(x, 0) for x in operands(record)), default=0)
                slack = max(slack, difference.tolerance * min(terms, 1))
            if difference.exceeds(slack):
                raise MismatchError(f"{record.origin} is the first op whose result {difference}.")
        return slack

    def _compare(self, records: Sequence[Record]) -> list[tuple[Origin, _Difference]]:
        """Runs both versions, and compares each output and then each input that is written to."""
        # This run comes first, since it makes sure that the ranks agree on shapes.
        actual = self._execute(entry_of(records).fusion, self._arguments)
        self._wholes = self._wholes or self._gather_arguments()
        unsharded = entry_of(_unsharded(records)).fusion
        graph = _with_updates(unsharded.definition.trace(concrete_inputs(unsharded, self._wholes)))
        _refuse_dropout(graph)
        updated = sorted(unsharded.definition.updated)
        for k, position in enumerate(updated, len(actual) - len(updated)):
            actual[k] = self._distributed(position, actual[k])
        expected = self._execute(unsharded, self._wholes)
        measured = self._from_all([(_error(x, y), _peak(y)) for x, y in zip(actual, expected)])
        (errors, positions), peaks = measured[..., 0].max(0), measured[..., 1].amax(0)
        facts = zip(errors.tolist(), positions.tolist(), peaks.tolist(), tolerances(graph))
        return [
            (value.node.origin, _Difference(error, self._ranks[position], peak, atol))
            for value, (error, position, peak, (atol, _)) in zip(graph.outputs, facts)
        ]

    def _execute(self, fusion: Fusion, arguments: Sequence[Any]) -> list[Any]:
        """Returns the outputs, and then the updated inputs. Those are copies of the caller's."""
        device, updated = self._call.device, fusion.definition.updated
        passed = [_copy(x) if k in updated else x for k, x in enumerate(arguments)]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            rng.default(device).manual_seed(0)  # the ranks' own seeds may differ
            return [*fusion.execute(passed), *(passed[k] for k in sorted(updated))]

    def _gather_arguments(self) -> list[Any]:
        """Gathers each argument whole on every rank. Raises if the replicas of one differ."""
        wholes, verdicts = [], []
        for position, argument in enumerate(self._arguments):
            x = self._distributed(position, argument)
            whole = self._whole(x)
            own, first = _shards(x, whole)
            verdicts.append(not torch.equal(_bytes(own), _bytes(first)))
            wholes.append(whole if isinstance(x, DistributedTensor) else argument)
        for position, differs in enumerate(self._from_all(verdicts).T):
            if odd := [rank for rank, verdict in zip(self._ranks, differs) if verdict]:
                origin = self._definition.parameters[position].origin
                raise MismatchError(
                    f"Argument {position} ({origin}) is replicated, but on ranks {odd} "
                    "it differs from the first rank that has it."
                )
        return wholes

    def _distributed(self, position: int, argument: Any) -> DistributedTensor | torch.Tensor:
        """Wraps an argument with its sharding. One without a sharding becomes a plain tensor."""
        parameter, checked = self._definition.parameters[position], self._call.arguments[position]
        if not isinstance(checked, TensorArgument):
            return torch.as_tensor(checked, dtype=parameter.dtype.widest.torch).to(
                self._call.device
            )
        assert isinstance(parameter, TensorParameter)
        local: torch.Tensor = local_of(argument)
        if parameter.sharding is None:
            return local
        return DistributedTensor(local, parameter.sharding, checked.shape)

    def _whole(self, x: DistributedTensor | torch.Tensor) -> torch.Tensor:
        """Returns the whole tensor, as the first rank of its mesh sees it."""
        if isinstance(x, torch.Tensor):
            root, whole = self._ranks[0], x.detach()
        elif coordinates_in(x.mesh) is None:
            root, whole = x.mesh.ranks[0], x.local.new_empty(x.shape)
        else:
            root, whole = x.mesh.ranks[0], x.full_tensor()
        whole = whole.clone(memory_format=torch.contiguous_format)
        (group,) = Communicator.instance().groups([self._ranks], whole.device)
        group.broadcast(whole, root, "fd.check").wait()
        return whole

    def _from_all(self, numbers: Sequence[Any]) -> torch.Tensor:
        """All-gathers the numbers along a new first axis, so that all ranks reach one verdict."""
        own = torch.tensor(numbers, dtype=torch.float64, device=self._call.device)
        stack = own.new_empty((len(self._ranks), *own.shape))
        (group,) = Communicator.instance().groups([self._ranks], own.device)
        group.all_gather(stack, own, "fd.check").wait()
        return stack.cpu()


def _unsharded(records: Sequence[Record]) -> Sequence[Record]:
    writer = RecordWriter()
    for record in records:
        if record.name in _PLACING:
            # It must be a copy: an input that is returned itself would show a later update.
            copy = resolve("ops.set", [next(operands(record))], {})
            writer.copy(replace(record, name="ops.set", arguments=copy))
        elif record.name == "define_tensor":
            writer.copy(replace(record, arguments={**record.arguments, "sharding": None}))
        else:
            writer.copy(record)
    return writer.records


def _with_updates(graph: Graph) -> Graph:
    written: dict[int, Value] = {
        node.op.position: node.results[0] for node in graph.nodes if isinstance(node.op, Update)
    }
    return replace(graph, outputs=(*graph.outputs, *(written[k] for k in sorted(written))))


def _refuse_dropout(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.op, SeededPass):
            raise ShardingError(
                f"fd.check cannot compare {node.origin}, whose dropout mask depends on the "
                "sharding. Check it with a dropout_p of 0."
            )


def _copy(x: Any) -> Any:
    if isinstance(x, DistributedTensor):
        return replace(x, local=_copy(x.local))
    return x.new_empty_strided(x.shape, x.stride()).copy_(x.detach())


def _shards(
    x: DistributedTensor | torch.Tensor, whole: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns this rank's shard of `x`, and the same part of `whole`."""
    if isinstance(x, torch.Tensor):
        return x, whole
    wanted = distribute(whole, x.sharding).local
    return wanted if coordinates_in(x.mesh) is None else x.local, wanted


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _error(x: DistributedTensor | torch.Tensor, whole: torch.Tensor) -> float:
    """The largest difference on this rank. Equal infinities, and two NaNs, count as the same."""
    own, wanted = _shards(x, whole)
    if own.shape != wanted.shape:
        return math.inf
    if not (own.is_floating_point() or own.is_complex()):
        return 0.0 if torch.equal(own, wanted) else max(_peak(own.double() - wanted.double()), 1)
    own, wanted = _widened(own), _widened(wanted)
    same = (own == wanted) | (own.isnan() & wanted.isnan())
    gaps = (own - wanted).abs().masked_fill(same, 0)
    return _peak(gaps) if gaps.isfinite().all() else math.inf


def _peak(x: torch.Tensor) -> float:
    """The largest finite magnitude."""
    return _widened(x).abs().nan_to_num(0, 0).max().item() if x.numel() else 0.0


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype in (torch.float64, torch.complex64, torch.complex128) else x.float()
