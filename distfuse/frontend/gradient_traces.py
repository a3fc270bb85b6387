"""Traces a definition with its gradients for `fd(*inputs)`, and keeps the traces.

A call's specs go in, and the function that runs it comes out. As in `execute`, the first trace
takes all sizes as constants, and those that change become symbols. Such a trace serves every call
that passes both the IR's guards and PyTorch's.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from distfuse import _torch
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.trace.concrete import concrete_inputs_of
from distfuse.frontend.trace.records import canonical
from distfuse.ir.errors import DefinitionError
from distfuse.ir.expr import Int
from distfuse.ir.guards import Guards
from distfuse.ir.shapes import Layout
from distfuse.ir.tensor_type import TensorType
from distfuse.lru import LruCache
from distfuse.pytorch.autograd.definition_graph import DefinitionGraph, Run
from distfuse.pytorch.backend import compile_graph
from distfuse.pytorch.fx.primitives import Replay
from distfuse.pytorch.fx.symbolic import SymbolicTraces
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit.arguments import CheckedCall
from distfuse.runtime.jit.definition import TraceInputs
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.jit.tensor_spec import CallKey, TensorSpec

_MAX_CALLS, _MAX_KINDS, _MAX_SHARDED = 1024, 64, 1024

Place = tuple[int, int | None]  # of a size: an argument, and its axis unless it is a number
_Trace = tuple[DefinitionGraph, list[Place]]  # with the place of each size that it takes


class _Traces:
    def __init__(self) -> None:
        self.by_call = LruCache[CallKey, Run](_MAX_CALLS)
        # A kind of call has everything in common but its sizes.
        self.by_kind = LruCache[Hashable, SymbolicTraces[_Trace]](_MAX_KINDS)


_BY_FUSION = weakref.WeakKeyDictionary[Fusion, _Traces]()
# Earlier calls decide which sizes are symbols, and ranks must agree on that. So the traces of a
# sharded definition outlive the fusion cache, which one rank may empty while the others do not.
_SHARDED = weakref.WeakKeyDictionary[Communicator, LruCache[Hashable, _Traces]]()


def function_for(entry: FusionEntry, call: CheckedCall, specs: Sequence[TensorSpec]) -> Run:
    fusion, key = entry.fusion, tuple(specs)
    traces = _BY_FUSION.get(fusion) or _BY_FUSION.setdefault(fusion, _traces_of(entry))
    if run := traces.by_call.get(key):
        return run
    concrete = concrete_inputs_of(fusion, call)
    sizes: dict[Place, int] = {
        (k, d): n for k, x in enumerate(specs) for d, n in enumerate(x.shape)
    }
    sizes |= {(k, None): n for k, n in concrete.numbers.items() if type(n) is int}
    kind = tuple(
        x._replace(shape=(), value=None if (k, None) in sizes else x.value)
        for k, x in enumerate(specs)
    )
    trace = functools.partial(_trace, fusion, concrete, specs, call.device, sizes)
    graph, places = traces.by_kind.get_or_make(kind, SymbolicTraces).get([*sizes.values()], trace)
    return traces.by_call.put(key, graph.for_sizes([sizes[place] for place in places]))


def _traces_of(entry: FusionEntry) -> _Traces:
    definition = entry.fusion.definition
    if len(definition.ranks) < 2:
        return _Traces()
    records = tuple((x.name, *map(canonical, x.arguments.values())) for x in entry.records)
    key = definition.meshes, definition.digest, records
    table = _SHARDED.setdefault(Communicator.instance(), LruCache(_MAX_SHARDED))
    return table.peek(key) or table.put(key, _Traces())  # All ranks must evict the same one.


def _trace(
    fusion: Fusion,
    concrete: TraceInputs,
    specs: Sequence[TensorSpec],
    device: torch.device,
    sizes: dict[Place, int],
    mode: Any,
    given: list[Any],
) -> _Trace:
    """Traces the IR graph, then its gradients. `given` has a `SymInt` for each varying size."""
    definition, guards, fake = fusion.definition, Guards(), dict(zip(sizes, given))
    varying = [place for place, n in fake.items() if isinstance(n, torch.SymInt)]
    symbols: dict[Place, Int] = {place: guards.size(sizes[place], low=2).expr for place in varying}
    try:
        graph = definition.trace(_with_symbols(concrete, symbols))
    except DefinitionError:
        definition.trace(concrete)  # Its message has numbers in place of symbols.
        raise
    with mode:
        tensors = [
            torch.empty(
                [fake[k, d] for d in range(len(x.shape))],
                dtype=x.dtype,
                device=x.device,
                requires_grad=x.requires_grad,
            )
            for k, x in enumerate(specs)
        ]
    inputs = [*(fake[place] for place in varying), *tensors]
    replay = Replay(graph, guards, inputs, definition.random_ops, device)
    runtime = DefinitionGraph(replay)
    with _torch.DisableAutocast(), _torch.compiling_without_dynamo(mode):
        compile_graph(replay.module(), inputs, runtime, _refuse)
    return runtime, varying


def _with_symbols(concrete: TraceInputs, symbols: dict[Place, Int]) -> TraceInputs:
    inputs = []
    for k, op in enumerate(concrete.inputs):
        shape = tuple(symbols.get((k, d), n) for d, n in enumerate(op.type.shape))
        layout = op.layout and Layout.dense(shape)  # A trace serves all strides.
        inputs.append(replace(op, type=TensorType(op.type.dtype, shape), layout=layout))
    numbers = {k: symbols.get((k, None), n) for k, n in concrete.numbers.items()}
    return replace(concrete, inputs=inputs, numbers=numbers)


def _refuse(module: object) -> Any:
    raise DefinitionError("PyTorch's gradients of this definition cannot be planned.")
