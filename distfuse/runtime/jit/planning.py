"""`Specialiser` turns a checked call into a `Plan`. It compiles nothing and runs nothing.

It makes the call's `Signature`, traces the definition for it, and hands the graph to
`distfuse.planner`. A `Fusion` calls it when no cached plan serves a call, and inspection calls it
to plan for ranks that need not exist.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from distfuse.ir.errors import ArgumentError, DefinitionError
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.ops.leaves import OFFSET, SEED, Input
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.shapes import Layout
from distfuse.planner.fusion.matmul_policy import MatmulMode
from distfuse.planner.passes.flash_attention import AttentionMode
from distfuse.planner.planner import plan
from distfuse.runtime.backends.choice import gpu_for
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit import gc_pause
from distfuse.runtime.jit.arguments import CheckedCall, Slot, TensorArgument, check_call
from distfuse.runtime.jit.definition import Definition
from distfuse.runtime.jit.plan import BoundCall, Plan
from distfuse.runtime.jit.signature import CallMetadata, Signature, measure
from distfuse.runtime.tensor.device_mesh import coordinates_in


class Specialiser:
    """Plans one definition, with each size as a constant until it is seen to change.

    From then on the size is a symbol, as with automatic dynamic shapes in `torch.compile`.
    """

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._first: dict[Slot, int] = {}  # the integers of the first call that was compiled
        self._vary: set[Slot] = set()  # those that have differed since

    def rank(self, device: torch.device) -> int:
        """Returns the rank to plan for. For global tensors on the meta device, it is the first."""
        if not (meshes := self._definition.meshes):
            return 0
        return meshes[0].ranks[0] if device.type == "meta" else Communicator.instance().rank()

    def measure(self, call: CheckedCall, rank: int | None = None) -> CallMetadata:
        """Returns the call's metadata on this rank, or on `rank` if its tensors are on meta."""
        meshes = self._definition.meshes
        if call.device.type != "meta":
            return measure(self._definition, call, tuple(map(coordinates_in, meshes)))
        rank = self.rank(call.device) if rank is None else rank
        at = tuple(mesh.coordinates(rank) if rank in mesh.ranks else None for mesh in meshes)
        return measure(self._definition, call, at)

    def select(self, call: CheckedCall) -> CallMetadata:
        """Returns the metadata that a plan must match to serve the call."""
        return self.measure(call)

    def plan(self, call: CheckedCall, metadata: CallMetadata) -> tuple[Plan, tuple[int, ...]]:
        """Returns a new plan, and its sizes in this call."""
        return self._plan(call, metadata, self._varying(metadata)).with_sizes(metadata)

    @gc_pause.paused()
    def _plan(self, call: CheckedCall, metadata: CallMetadata, vary: Collection[Slot]) -> Plan:
        sharded = bool(self._definition.meshes)
        signature = Signature(self._definition, call, metadata, vary, sharded=sharded)
        try:
            graph = self._definition.trace(signature.trace_inputs)
        except DefinitionError as error:
            raise self._argument_error(call, metadata, error) from None
        if self._definition.convention.in_callers_graph:
            graph = _with_numbers_in_tensors(graph, signature.trace_inputs.numbers)
        gpu, overlaps = gpu_for(call.device), os.environ.get("DISTFUSE_OVERLAP") != "0"
        terms = signature.coordinates, signature.fixed, self._definition.convention
        program = plan(
            graph,
            gpu,
            *terms,
            overlap_unasked=overlaps,
            matmuls=MatmulMode.from_environment(),
            attention=AttentionMode.from_environment(),
            on_gpu=call.device.type != "cpu",
            peer_memory=call.peer_memory,
        )
        match, sizes = signature.matcher(), signature.guards.sizes
        return Plan(metadata.static_key, match, program, sizes, signature.guards_coordinates)

    def record_run(self, metadata: CallMetadata) -> None:
        """Notes a call that is about to run. Unlike an inspected one, all its ranks make it."""

    def record_compile(self, metadata: CallMetadata) -> None:
        """Notes which sizes have changed. A call that is only planned affects no later plan."""
        self._first, self._vary = self._first or metadata.integers, self._varying(metadata)

    def for_ranks(self, arguments: Sequence[Any], ranks: Iterable[int]) -> Iterator[BoundCall]:
        """Yields what each of `ranks` would run on contiguous shards, without contacting any."""
        return self.for_call(on_meta(check_call(self._definition, arguments, None)), ranks)

    def for_call(self, call: CheckedCall, ranks: Iterable[int]) -> Iterator[BoundCall]:
        """Does the same for a call on meta tensors, whose shards keep the order of their axes."""
        plans: list[Plan] = []
        meshes, metadata = self._definition.meshes, None
        for rank in ranks:
            if (
                metadata
                and len(meshes) == 1
                and all(metadata.coordinates)
                and rank in meshes[0].ranks
            ):
                metadata = metadata.moved_to(meshes[0].coordinates(rank))
            else:
                metadata = self.measure(call, rank)
            for made in reversed(plans):
                if (sizes := made.sizes_for(metadata)) is not None:
                    break
            else:
                made, sizes = self.plan(call, metadata)
                plans.append(made)
            yield BoundCall(made, sizes, rank)

    def _varying(self, metadata: CallMetadata) -> set[Slot]:
        return self._vary | {
            s for s, value in self._first.items() if metadata.integers.get(s) != value
        }

    def _argument_error(
        self, call: CheckedCall, metadata: CallMetadata, error: DefinitionError
    ) -> ArgumentError:
        """Traces again with constant sizes, so that the message has numbers and no symbols."""
        constant = Signature(self._definition, call, metadata, (), sharded=False)
        try:
            self._definition.trace(constant.trace_inputs)
        except DefinitionError as concrete:
            error = concrete
        given = (list(x.shape) if isinstance(x, TensorArgument) else x for x in call.arguments)
        listed = ", ".join(f"argument {k} is {x}" for k, x in enumerate(given))
        return ArgumentError(f"{error}. In this call {listed}.")


def _with_numbers_in_tensors(graph: Graph, constant: Collection[int]) -> Graph:
    """Gives a place in memory to the generator's state, and to each number that the graph reads."""
    read = {x for node in graph.nodes for x in node.args} - {*graph.outputs}

    def is_moved(x: Value) -> bool:
        op = x.node.op
        if not isinstance(op, Input) or op.layout is not None or op.position in constant:
            return False
        return op.position in (SEED, OFFSET) or x in read

    def rule(b: Rewriter, node: Node) -> Sequence[Value] | None:
        if isinstance(op := node.op, Input) and node in moved:
            return b.with_op(node, replace(op, layout=Layout.dense(())))
        return None

    moved = {x.node for x in graph.inputs if is_moved(x)}
    return rewrite(graph, rule) if moved else graph


def on_meta(call: CheckedCall) -> CheckedCall:
    """Returns the call with each tensor replaced by a meta tensor of its global shape."""
    arguments = [x.on_meta if type(x) is TensorArgument else x for x in call.arguments]
    return replace(call, arguments=tuple(arguments), device=torch.device("meta"))
