"""Generates one Python function, the *host function*, from a host program.

Each step of the program becomes a line or two of straight-line code, so a call interprets nothing.
A `Fusion` keeps the function in an `Executable`. For a pointwise op on a symbolic size, it is
roughly:

    def run(t0, s0):
        t1 = empty((s0, ), (1, ), torch.float32)
        kernel12((s0 + 127) // 128, 1, 1, t0, t1, s0)
        return [t1]

Only generated names and integer expressions become source text. Everything else, a user's strings
included, is bound to a name in the function's scope.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, cast

import torch

from distfuse import _torch
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, Symbol
from distfuse.ir.graph import Node, Value
from distfuse.ir.ops.collectives import (
    Communication,
)
from distfuse.ir.ops.copies import Update, Updated
from distfuse.ir.ops.fallback import OBJECT, Fallback
from distfuse.ir.ops.library import AddMatmul, Gemm
from distfuse.ir.ops.peer import PeerExchange, Send
from distfuse.ir.ops.ragged import SetRows
from distfuse.ir.shapes import Layout
from distfuse.planner import host_ir as h
from distfuse.runtime.backends import reference
from distfuse.runtime.backends.choice import Backend
from distfuse.runtime.backends.loading import load_kernels
from distfuse.runtime.executor import intrinsics, reuse
from distfuse.runtime.executor.communication import communications_by_group, group_key, start
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor

# It takes the local tensors and numbers (in one list, if they are donated), then the values of the
# symbolic sizes, then the groups.
HostFunction: TypeAlias = Callable[..., list[Any]]


def compile_host_function(
    program: h.Program, sizes: Sequence[Symbol], backend: Backend, device: torch.device
) -> HostFunction:
    """Also compiles and loads the kernels, so that a call only allocates and launches."""
    writer = _Writer(program, sizes, backend, device)
    evaluator = writer.evaluator()
    body = writer.on_contiguous_inputs(program, writer.block(program.steps))
    if backend is Backend.CUDA and (arenas := writer.arenas(program)):
        body = [f"with {', '.join(arenas)}:", *_indented(body)]
    if updated := [
        s.base
        for s in program.steps
        if isinstance(s, h.Alias) and isinstance(s.value.node.op, Update)
    ]:
        # Autograd must notice the write, in case it has saved one of these tensors.
        body.append(f"torch.autograd.graph.increment_version([{writer.names(updated)}])")
    body.append(f"return [{', '.join(map(writer.output, program.outputs))}]")
    if backend is Backend.TORCH or any(
        isinstance(s, h.LibraryCall | h.Communicate) for s in program.written()
    ):
        # PyTorch ops must not record gradients, nor autocast to types that kernels do not expect.
        body = [evaluator, "with no_grad(), no_autocast():", *_indented(body)]
    if backend is Backend.CUDA:
        quick, general = intrinsics.quick_empty, writer.scope["empty"]
        choices = (writer.bind("allocator", quick), writer.bind("allocator", general))
        current = writer.bind("current_device", _torch.current_cuda_device)
        body.insert(0, f"empty = {choices[0]} if {current}() == {device.index} else {choices[1]}")
    inputs = [*map(writer.name, program.inputs)]
    if program.donates_inputs:
        body, inputs = [f"[{', '.join(inputs)}] = inputs", "inputs.clear()", *body], ["inputs"]
    parameters = [*inputs, *map(str, sizes), *writer.groups.values()]
    text = "\n".join([f"def run({', '.join(parameters)}):", *_indented(body)])
    exec(compile(text, "<distfuse host program>", "exec"), writer.scope)
    return cast(HostFunction, writer.scope["run"])


class _Writer:
    """Writes the lines of a host function, and collects the objects that they name in `scope`."""

    def __init__(
        self, program: h.Program, sizes: Sequence[Symbol], backend: Backend, device: torch.device
    ) -> None:
        self._numbers, self._inputs = program.numbering(), set(program.inputs)
        self._private = {x for s in program.steps if isinstance(s, h.ChunkLoop) for x in s.private}
        self._sizes, self._backend = sizes, backend
        self._data_sizes: dict[Symbol, None] = {}  # those that the lines so far have set
        self._views, self._donates_inputs = _shared_views(program), program.donates_inputs
        self._donors = reuse.donors(program)
        self._donated = {*self._donors.values()}
        self.groups = {key: f"group{k}" for k, key in enumerate(communications_by_group(program))}
        self.scope: dict[str, Any] = {
            "torch": torch,
            "empty": functools.partial(intrinsics.empty_on, device),
            "no_grad": torch.no_grad,
            "no_autocast": _torch.DisableAutocast,
            "with_strides": intrinsics.with_strides,
            "checked": intrinsics.checked,
            "contiguous": intrinsics.contiguous,
            "write_back": intrinsics.write_back,
            "view": intrinsics.quick_view,
            "get_streams": functools.partial(intrinsics.streams, device),
            "DistributedTensor": DistributedTensor,
        }
        self._launchers = {} if backend is Backend.TORCH else load_kernels(program, backend, device)

    def name(self, value: Value, stem: str = "t") -> str:
        return f"{stem}{self._numbers[value]}" + "[chunk]" * (value in self._private)

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def bind(self, stem: str, target: object) -> str:
        name = f"{stem}{len(self.scope)}"
        self.scope[name] = target
        return name

    def evaluator(self, *more: Symbol) -> str:
        known = [*self._sizes, *self._data_sizes, *more]
        function = self.bind("evaluator", functools.partial(intrinsics.evaluator, known))
        return f"evaluate = {function}{_tuple(s.expr for s in known)}"

    def on_contiguous_inputs(self, program: h.Program, body: list[str]) -> list[str]:
        """Wraps `body` in the copies of `made_contiguous` inputs, and writes updated ones back."""
        before, after = list[str](), list[str]()
        ops = (s.value.node.op for s in program.steps if isinstance(s, h.Alias))
        updated = {op.position for op in ops if isinstance(op, Update)}
        for position in program.made_contiguous:
            name = self.name(program.inputs[position])
            if position in updated:
                before.append(f"given{position} = {name}")
                after.append(f"write_back(given{position}, {name})")
            before.append(f"{name} = contiguous({name})")
        return [*before, *body, *after]

    def arenas(self, program: h.Program) -> list[str]:
        ops = (step.node.op for step in program.steps if isinstance(step, h.Communicate))
        return [*dict.fromkeys(self._arena(op) for op in ops if isinstance(op, PeerExchange))]

    def block(self, steps: Iterable[h.Step]) -> list[str]:
        return [line for step in steps for line in self._lines(step)]

    def _lines(self, step: h.Step) -> list[str]:
        name, has_streams = self.name, self._backend is Backend.CUDA
        # The `torch` backend has no peer memory, and exchanges ordinary buffers by collectives.
        has_arenas = self._backend is not Backend.TORCH
        match step:
            case h.Symmetric(value) if has_arenas:
                return [f"{name(value)} = None"]
            case h.Symmetric(value, layout):
                return self._lines(h.Allocate(value, layout))
            case h.Communicate() | h.Wait() if has_arenas and h.is_exchange(step):
                return []
            case h.Allocate(value, _, zeroed) if value in self._donors:
                donor = name(self._donors[value])
                return [f"{name(value)} = {donor}{'.zero_()' * zeroed}", f"del {donor}"]
            case h.Allocate(value, layout, zeroed):
                empty = f"empty({_geometry(value, layout)}, {value.dtype.torch})"
                return [f"{name(value)} = {empty}{'.zero_()' * zeroed}"]
            case h.Alias(value, base) if isinstance(value.node.op, Update | Updated):
                return [f"{name(value)} = {name(base)}"]
            case h.Alias(value, base, layout) if value not in self._views:
                geometry = _geometry(value, layout)
                return [f"{name(value)} = view({name(base)}, {geometry}, {layout.offset})"]
            case h.Alias(value, base, layout):
                source = name(base) + ".detach()" * (base in self._inputs)
                geometry = _geometry(value, layout)
                if layout.offset != 0:
                    geometry += f", {name(base)}.storage_offset() + {layout.offset}"
                return [f"{name(value)} = {source}.as_strided({geometry})"]
            case h.Free(value):
                return [f"del {name(value)}"] * (value not in self._donated)
            case h.Launch():
                return [self._launch(step)]
            case h.LibraryCall(Node(op=SetRows(size)) as node):
                self._data_sizes[size] = None
                rows = f"{self.names(node.args)}.rows({self.bind('size', size)}, {size.limit})"
                return [f"{size} = {rows}", f"{self.names(node.results)} = None", self.evaluator()]
            case h.LibraryCall(node, allocates=False):
                assert isinstance(node.op, Gemm | AddMatmul)
                return [
                    f"{self.bind('call', node.op.into)}({self.names(node.results + node.args)})"
                ]
            case h.LibraryCall(Node(op=Gemm() as op) as node, [layout]) if _is_plain_matmul(
                node, layout
            ):
                function = self.bind("call", op.of_matrices)
                return [f"{self.names(node.results)} = {function}({self.names(node.args)})"]
            case h.LibraryCall(node, layouts):
                function = self.bind("call", node.op.reference)
                return [
                    f"{self.names(node.results)} = {function}(evaluate, {self.names(node.args)})",
                    *(
                        self._as_planned(v, x)
                        for v, x in zip(node.results, layouts)
                        if v.type != OBJECT
                    ),
                ]
            case h.Communicate(node):
                assert isinstance(node.op, Communication)
                group, quote = self.groups[group_key(node.op)], functools.partial(self.bind, "what")
                return [f"{name(node.results[0], 'work')} = {start(node, group, name, quote)}"]
            case h.Wait(node):
                work = name(node.results[0], "work")
                return [f"{work}.wait()", f"del {work}"]
            case h.ChunkLoop():
                return self._loop(step)
            case h.GetStream():
                return ["streams = get_streams()"] * has_streams
            case h.SetStream(stream):
                return [f"torch.cuda.set_stream(streams[{stream}])"] * has_streams
            case h.Synchronise(waiter, awaited):
                return [f"streams[{waiter}].wait_stream(streams[{awaited}])"] * has_streams

    def _as_planned(self, result: Value, layout: Layout) -> str:
        """Writes the line that gives a library call's result the strides that the plan assumed."""
        tensor = self.name(result)
        if isinstance(op := result.node.op, Fallback):
            expected = f"{_tuple(result.shape)}, {result.dtype.torch}"
            tensor = f"checked({tensor}, {expected}, {self.bind('what', op.name)})"
        return f"{self.name(result)} = with_strides({tensor}, {_tuple(layout.strides)})"

    def output(self, output: h.Output) -> str:
        local = self.name(output.value)
        if self._donates_inputs and output.value in self._views:
            local += ".detach()"  # autograd forbids writing to a function's views
        if output.sharding is None:
            return local
        sharding = self.bind("sharding", output.sharding)
        return f"DistributedTensor({local}, {sharding}, {_tuple(output.shape)})"

    def _loop(self, loop: h.ChunkLoop) -> list[str]:
        """Writes a loop over chunks. Each private value or work is a dictionary, by chunk."""
        lines = [f"for tick in range({h.count_of(loop.tick)}):"]
        for branch in loop.branches:
            condition = f"if 0 <= (chunk := {branch.value}) < {h.count_of(branch.chunk)}:"
            body = [self.evaluator(branch.chunk)] if self._backend is Backend.TORCH else []
            lines += _indented([condition, *_indented(body + self.block(branch.steps) or ["pass"])])
        tables = [f"t{self._numbers[value]}" for value in loop.private]
        tables += (
            f"work{self._numbers[s.node.results[0]]}" for s in loop.steps if isinstance(s, h.Wait)
        )
        # After an error, the side stream may still write to buffers that are about to be freed.
        rejoin = [*self._lines(h.SetStream(0)), *self._lines(h.Synchronise(0, 1))]
        restore = ["except BaseException:", *_indented([*rejoin, "raise"])]
        return [
            *(f"{table} = {{}}" for table in sorted(tables)),
            "try:",
            *_indented(lines),
            *restore,
        ]

    def _launch(self, step: h.Launch) -> str:
        tensors = self.names(h.touched(step))
        kernel = step.kernel
        symmetric = step.segment.symmetric
        if self._backend is Backend.TORCH:
            return f"{self.bind('segment', reference.load(step.segment))}(evaluate, {tensors})"
        passed = [
            self._as_argument(v, storage is None)
            for v, storage in step.segment.inputs.items()
            if v not in symmetric
        ]
        passed += (self.name(v) for v in step.segment.outputs if v not in symmetric)
        passed += (
            f"empty({_tuple([array.size])}, (1,), {array.dtype.torch}){'.zero_()' * zeroed}"
            for array, zeroed in kernel.scratch
        )
        passed += [
            f"({passed[position]}, {x.offset}, {_tuple(x.extents)}, {_tuple(x.strides)})"
            for position, x in kernel.maps
        ]
        ops = [value.node.op for value in symmetric]
        sends = [op for op in ops if isinstance(op, Send)]
        passed += {self._arena(op) for op in ops if isinstance(op, PeerExchange)}
        passed += {self._arena(op.collective) for op in sends}
        arguments = ", ".join(map(str, (*kernel.grid, *passed, *kernel.sizes)))
        launcher = self.bind("kernel", self._launchers[kernel.source])
        for value in symmetric:
            if isinstance(op := value.node.op, Send) and op.signals:
                what = self.bind("what", f"{op.collective} for {value.node.origin}")
                return f"{self._arena(op.collective)}.exchange({what}, {launcher}, {arguments})"
        return f"{launcher}({arguments})"

    def _arena(self, op: Communication) -> str:
        return f"{self.groups[group_key(op)]}.arena"

    def _as_argument(self, value: Value, is_number: bool) -> str:
        name = self.name(value)
        return f"{name}.real, {name}.imag" if is_number and value.dtype is DType.c128 else name


def _shared_views(program: h.Program) -> set[Value]:
    """Returns the views that lead to a buffer which the caller ends up holding twice.

    They must be real PyTorch views, so that autograd sees a write through one as a write to the
    other.
    """
    bases = {s.value: s.base for s in program.steps if isinstance(s, h.Alias)}
    chains = [[output.value] for output in program.outputs]
    for chain in chains:
        while chain[-1] in bases:
            chain.append(bases[chain[-1]])
    holders = Counter([*program.inputs, *(chain[-1] for chain in chains)])
    writable = {*program.inputs}
    writable.update(chain[-1] for chain, x in zip(chains, program.outputs) if not x.is_residual)
    shared = {buffer for buffer in writable if holders[buffer] > 1}
    return {view for *views, buffer in chains if buffer in shared for view in views}


def _is_plain_matmul(matmul: Node, layout: Layout) -> bool:
    """Tells whether a GEMM multiplies two matrices into a dense one, with no batch axes."""
    (x, y, *_), (result,) = matmul.args, matmul.results
    return x.ndim == y.ndim == 2 and layout == Layout.dense(result.shape)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _tuple(entries: Iterable[Int]) -> str:
    return f"({''.join(f'{entry}, ' for entry in entries)})"


def _geometry(value: Value, layout: Layout) -> str:
    return f"{_tuple(value.shape)}, {_tuple(layout.strides)}"
