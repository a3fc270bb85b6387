"""Runs one ATen operator whose operands may be sharded, for Python code outside any graph.

tensor.py passes the operator and its arguments, with an `Alias` for each stand-in. The operator and
the aliases' views are traced to a small graph, which is partitioned like any other, so the operands
stay sharded. One that cannot be traced, such as `nonzero`, runs on whole tensors.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.ir.graph import Origin
from distfuse.ir.locations import user_location
from distfuse.ir.ops.annotations import Reshard
from distfuse.lru import LruCache
from distfuse.pytorch.fx import markers, rng, strides
from distfuse.pytorch.fx.decompositions import DECOMPOSITIONS
from distfuse.pytorch.fx.fx_meta import example, is_native, order_of, outputs_of
from distfuse.pytorch.fx.symbolic import SymbolicTraces
from distfuse.pytorch.lower.program import FxProgram
from distfuse.pytorch.stand_ins.call import current
from distfuse.pytorch.stand_ins.storage import Alias, Storage, is_cut, replay
from distfuse.runtime.jit.aliasing import overlapping
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, local_of


class _Trace(NamedTuple):
    program: FxProgram
    symbols: list[int]  # the positions of the sizes that it takes before the tensors
    orders: list[Any]  # of the results, with None for a result that is None
    nesting: Any


@functools.cache
def _traces_on(ranks: frozenset[int]) -> LruCache[Hashable, SymbolicTraces[_Trace | None]]:
    """Earlier calls decide which sizes are symbols, so each set of ranks has its own traces."""
    return LruCache(1024)


@dataclass(frozen=True)
class _Size:
    position: int


@dataclass(frozen=True)
class _Operand:
    position: int
    views: tuple[Any, ...] = ()


def run(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[Alias | Tensor] = ()
) -> Any:
    """Returns the operator's results, with a `Storage` for each sharded one.

    It writes to the arguments in `written`. Where it returns those, the results mean nothing.
    """
    call = _Call(op, args, kwargs, written)
    trace = call.trace()
    return call.on_wholes() if trace is None else call.on_shards(trace)


class _Call:
    """A call, split into its tensors, its sizes, and a hashable template of everything else."""

    def __init__(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[Any]
    ) -> None:
        self._op = op
        self._operands: list[Storage | Tensor] = []
        self._sizes: list[int] = []
        self._template = self._arguments(op, args, kwargs, 0)
        self._written = {self._position(_base(x)) for x in written}
        name = op.__name__.partition(".")[0]
        self._origin = Origin("a view" if name == "alias" else name, user_location(sys._getframe()))

    def _arguments(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], first: int) -> Any:
        declared = _torch.schema_of(op).arguments
        is_size = {x.name: "SymInt" in x.real_type.str() for x in declared}
        positional = tuple(
            self._blanked(x, is_size[d.name]) for x, d in zip(args, declared[first:])
        )
        return positional, tuple((k, self._blanked(x, is_size[k])) for k, x in kwargs.items())

    def _blanked(self, x: Any, is_size: bool) -> Any:
        if isinstance(x, Alias):
            views = ((v.op, self._arguments(v.op, v.args, v.kwargs, 1), v.part) for v in x.views)
            return _Operand(self._position(x.storage), tuple(views))
        if isinstance(x, Tensor):
            return _Operand(self._position(x))
        if isinstance(x, list | tuple):
            return tuple(self._blanked(y, is_size) for y in x)
        if is_size and type(x) is int:
            self._sizes.append(x)
            return _Size(len(self._sizes) - 1)
        return x

    def _position(self, x: Storage | Tensor) -> int:
        found = next((k for k, y in enumerate(self._operands) if y is x), len(self._operands))
        self._operands[found : found + 1] = [x]
        return found

    def _apply(self, sizes: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        def filled(x: Any) -> Any:
            if isinstance(x, _Operand):
                views = [(op, *arguments(template), part) for op, template, part in x.views]
                return replay(views, tensors[x.position])  # type: ignore[arg-type]
            if isinstance(x, _Size):
                return sizes[x.position]
            return [*map(filled, x)] if type(x) is tuple else x

        def arguments(template: Any) -> tuple[list[Any], dict[str, Any]]:
            return filled(template[0]), {name: filled(x) for name, x in template[1]}

        args, kwargs = arguments(self._template)
        return self._op(*args, **kwargs)

    def _values(self) -> list[Any]:
        return [
            x.for_reading() if isinstance(x, Storage) and k not in self._written else _value(x)
            for k, x in enumerate(self._operands)
        ]

    def trace(self) -> _Trace | None:
        """Returns the trace that serves the call, or None if it must run on whole tensors."""
        values = self._values()
        locals_ = [*map(local_of, values)]
        if (
            not any(isinstance(x, DistributedTensor) for x in values)
            or any(x.layout is not torch.strided or x.is_conj() or x.is_neg() for x in locals_)
            or any(isinstance(x, torch.Generator) for _, x in self._template[1])
            or (
                self._written
                and overlapping([local_of(_value(x)) for x in self._operands], self._written)
            )
        ):
            return None
        types = tuple(
            (x.dtype, x.device, _order(y), getattr(y, "in_use", None))
            for x, y in zip(locals_, self._operands)
        )
        # The text tells apart the numbers that compare equal, such as 1, 1.0 and True.
        key = self._op, repr(self._template), types
        self._integers = [*self._sizes, *(n for x in values for n in x.shape)]
        meshes = (x.mesh for x in values if isinstance(x, DistributedTensor))
        traces = _traces_on(frozenset(rank for mesh in meshes for rank in mesh.ranks))
        return traces.get_or_make(key, SymbolicTraces).get(self._integers, self._traced)

    def _traced(self, mode: Any, integers: list[Any]) -> _Trace | None:
        symbols = [k for k, n in enumerate(integers) if not isinstance(n, int)]
        extents, nestings = iter(integers[len(self._sizes) :]), []

        def functional(*inputs: Any) -> list[Any]:
            primals = inputs[len(symbols) :]
            with _torch.without_cpp_functionalization(), _torch.FunctionalTensorMode():
                tensors = [*map(_torch.to_functional, primals)]
                used = [self._in_use(k, x) for k, x in enumerate(tensors)]
                results, nesting = pytree.tree_flatten(self._apply(integers, used))
                nestings.append(nesting)
                latest = [*map(_torch.from_functional, tensors)]
                changed = {k for k, x in enumerate(latest) if x is not primals[k]}
                assert changed <= self._written, "the schema declares every write"
                is_argument = [x.alias_info for x in _torch.schema_of(self._op).returns]
                if self._written and all(is_argument):
                    results = [None] * len(results)
                results = [*map(_torch.from_functional, results)]
            for k in sorted(changed):
                primals[k].copy_(latest[k])
            return results

        try:
            # A script's own mode, such as a FLOP counter, would hide operators from the tracer.
            with _torch.disable_current_modes(), _torch.outside_dispatch(), torch.no_grad(), mode:
                fakes = [
                    torch.empty_permuted(
                        [next(extents) for _ in _order(x)],
                        _order(x),
                        dtype=(local := local_of(_value(x))).dtype,
                        device=local.device,
                    )
                    for x in self._operands
                ]
                with _torch.enable_python_dispatcher():
                    trace = make_fx(functional, DECOMPOSITIONS)
                    module = trace(*(integers[k] for k in symbols), *fakes)
        except Exception:  # On whole tensors, PyTorch either runs the call or says what is wrong.
            return None
        return self._lowered(module, symbols, nestings[0])

    def _in_use(self, position: int, x: Tensor) -> Tensor:
        operand = self._operands[position]
        if position in self._written or not (sharding := getattr(operand, "in_use", None)):
            return x
        origin = Origin("the gather of a parameter")
        return markers.annotated(x, markers.AnnotationSpec(Reshard(sharding), origin))

    def _lowered(self, module: fx.GraphModule, symbols: list[int], nesting: Any) -> _Trace | None:
        graph = module.graph
        results = outputs_of(graph)
        device = local_of(next(_value(x) for x in self._operands if type(x) is Storage)).device
        fakes = [example(x) if isinstance(x, fx.Node) else x for x in results]
        if (
            not all(x is None or is_native(x, device) for x in fakes)
            or any(map(strides.makes_gaps, graph.nodes))
            or strides.read_from_dense_tensors(graph)
        ):
            return None
        for node in graph.nodes:
            node.meta["origin"] = replace(self._origin, location="")  # Other lines share it.
        rng.functionalise(graph)
        results = [x for x in results if x is not None]
        program = FxProgram(module, results, {}, in_traced_order=True)
        return _Trace(program, symbols, [x if x is None else order_of(x) for x in fakes], nesting)

    def on_shards(self, trace: _Trace) -> Any:
        self._before_writes()
        call, values = current(), self._values()
        if call:
            for k, x in enumerate(self._operands):
                if isinstance(x, Tensor) and k not in self._written:
                    call.check_plain({f"an operand of {self._origin}": x})
                    values[k] = call.sharded(x, trace.program.device)
            call.log.add(f"{self._origin}, outside any graph:", trace.program)
        made = iter(trace.program([*(self._integers[k] for k in trace.symbols), *values]))
        results = [order if order is None else result(next(made), order) for order in trace.orders]
        return pytree.tree_unflatten(results, trace.nesting)

    def on_wholes(self) -> Any:
        self._before_writes()
        wholes = [x.whole() if isinstance(x, Storage) else x for x in self._operands]
        values = map(_value, self._operands)
        sharded = [list(x.shape) for x in values if isinstance(x, DistributedTensor) and is_cut(x)]
        if sharded and (call := current()):
            call.log.add(f"{self._origin}, outside any graph, gathers tensors of shapes {sharded}.")
        results = self._apply(self._sizes, wholes)
        for k in self._written:
            if isinstance(storage := self._operands[k], Storage):
                storage.write(wholes[k])
        return results

    def _before_writes(self) -> None:
        for k in self._written:
            if isinstance(storage := self._operands[k], Storage):
                storage.before_write()


def result(x: Any, order: Any) -> Any:
    """Returns a program's result as a `Storage` if it is sharded, or else as a plain tensor."""
    return Storage(x, order) if isinstance(x, DistributedTensor) and is_cut(x) else local_of(x)


def _base(x: Alias | Tensor) -> Storage | Tensor:
    return x.storage if isinstance(x, Alias) else x


def _value(x: Storage | Tensor) -> Any:
    return x.value if isinstance(x, Storage) else x


def _order(x: Storage | Tensor) -> Any:
    return x.order if isinstance(x, Storage) else order_of(x)
