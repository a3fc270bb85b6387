"""Turns a host program into one straight-line Python function.

Only our own names and integer expressions become its text; everything else is bound in its scope.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, cast

import torch

from distfuse.codegen.source import KernelSource
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, Symbol, substitute
from distfuse.ir.graph import Node, Value
from distfuse.ir.ops.collectives import AllGather, AllReduce, Collective, Combining
from distfuse.ir.ops.copies import Update
from distfuse.ir.shapes import Layout
from distfuse.plan import host_ir as h
from distfuse.runtime.backends import cuda, emulator, reference
from distfuse.runtime.backends.choice import Backend
from distfuse.runtime.backends.launcher import Launcher
from distfuse.runtime.communicator import Communicator
from distfuse.runtime.distributed_tensor import DistributedTensor

# Takes the local tensors and numbers, then the sizes.
Executable: TypeAlias = Callable[..., list[Any]]

_MAX_COMPILERS = 8


def make_executable(
    program: h.Program, sizes: Sequence[Symbol], backend: Backend, device: torch.device
) -> Executable:
    """Compiles the kernels and connects the groups, so that a call only allocates and launches."""
    writer = _Writer(program, backend, device)
    body = [line for step in program.steps for line in writer.lines(step)]
    if updated := [
        s.base
        for s in program.steps
        if isinstance(s, h.Alias) and isinstance(s.value.node.op, Update)
    ]:
        # So that autograd notices if it has saved one of them.
        body.append(
            f"torch.autograd.graph.increment_version([{', '.join(map(writer.name, updated))}])"
        )
    body.append(f"return [{', '.join(map(writer.output, program.outputs))}]")
    if backend is Backend.TORCH or any(
        isinstance(s, h.Call | h.Communicate) for s in program.steps
    ):
        # PyTorch would record gradients, and autocast would change the types that kernels expect.
        evaluate = f"evaluate = {writer.bind('evaluator', functools.partial(_evaluator, sizes))}"
        body = [
            evaluate + _tuple(s.expr for s in sizes),
            "with no_grad(), no_autocast():",
            *(f"    {x}" for x in body),
        ]
    if backend is Backend.CUDA:
        # Inductor's allocator takes half the time, but only on the current device.
        internals: Any = torch._C._dynamo.guards
        quick, general = internals._empty_strided_cuda, writer.scope["empty"]
        choices = (writer.bind("allocator", quick), writer.bind("allocator", general))
        current = writer.bind("current_device", torch._C._cuda_getDevice)
        body.insert(0, f"empty = {choices[0]} if {current}() == {device.index} else {choices[1]}")
    parameters = [*map(writer.name, program.inputs), *map(str, sizes)]
    text = "\n".join([f"def run({', '.join(parameters)}):", *(f"    {line}" for line in body)])
    exec(compile(text, "<distfuse host program>", "exec"), writer.scope)
    return cast(Executable, writer.scope["run"])


class _Writer:
    def __init__(self, program: h.Program, backend: Backend, device: torch.device) -> None:
        self._numbers, self._inputs = program.numbering(), set(program.inputs)
        self._backend, self._device = backend, device
        self.scope: dict[str, Any] = {
            "torch": torch,
            "empty": functools.partial(_empty_on, device),
            "no_grad": torch.no_grad,
            "no_autocast": torch._C._DisableAutocast,
            "with_strides": _with_strides,
            "DistributedTensor": DistributedTensor,
        }
        self._launchers = (
            {} if backend is Backend.TORCH else _load_kernels(program, backend, device)
        )
        self._groups = self._connect(
            [s.node.op for s in program.steps if isinstance(s, h.Communicate)]
        )

    def name(self, value: Value) -> str:
        return f"t{self._numbers[value]}"

    def bind(self, stem: str, target: object) -> str:
        name = f"{stem}{len(self.scope)}"
        self.scope[name] = target
        return name

    def lines(self, step: h.Step) -> list[str]:
        name = self.name
        match step:
            case h.Allocate(value, layout):
                return [f"{name(value)} = empty({_geometry(value, layout)}, {value.dtype.torch})"]
            case h.Alias(value, base) if isinstance(value.node.op, Update):
                return [f"{name(value)} = {name(base)}"]
            case h.Alias(value, base, layout):
                source = name(base) + ".detach()" * (base in self._inputs)
                geometry = _geometry(value, layout)
                if layout.offset != 0:
                    geometry += f", {name(base)}.storage_offset() + {layout.offset}"
                return [f"{name(value)} = {source}.as_strided({geometry})"]
            case h.Free(value):
                return [f"del {name(value)}"]
            case h.Launch():
                return [self._launch(step)]
            case h.Call(node, layouts):
                function = self.bind("call", node.op.reference)
                return [
                    f"{self._names(node.results)} = {function}(evaluate, {self._names(node.args)})",
                    *(
                        f"{name(v)} = with_strides({name(v)}, {_tuple(x.strides)})"
                        for v, x in zip(node.results, layouts)
                    ),
                ]
            case h.Communicate(node):
                return [f"{name(node.results[0])}_work = {self._collective(node)}"]
            case h.Wait(node):
                return [f"{name(node.results[0])}_work.wait()", f"del {name(node.results[0])}_work"]

    def output(self, output: h.Output) -> str:
        local = self.name(output.value)
        if output.sharding is None:
            return local
        sharding = self.bind("sharding", output.sharding)
        return f"DistributedTensor({local}, {sharding}, {_tuple(output.shape)})"

    def _launch(self, step: h.Launch) -> str:
        tensors, kernel = self._names(h.touched(step)), step.kernel
        if self._backend is Backend.TORCH:
            return f"{self.bind('segment', reference.load(step.segment))}(evaluate, {tensors})"
        passed = [
            self._as_argument(v, storage is None) for v, storage in step.segment.inputs.items()
        ]
        passed += map(self.name, step.segment.outputs)
        arguments = ", ".join(map(str, (*kernel.grid, *passed, *kernel.sizes)))
        return f"{self.bind('kernel', self._launchers[kernel.source])}({arguments})"

    def _as_argument(self, value: Value, is_number: bool) -> str:
        name = self.name(value)
        return f"{name}.real, {name}.imag" if is_number and value.dtype is DType.c128 else name

    def _collective(self, node: Node) -> str:
        op, operand, result = node.op, self.name(node.args[0]), self.name(node.results[0])
        assert isinstance(op, Collective)
        group = self._groups[op.axis]
        if isinstance(op, AllGather):
            return f"{group}.all_gather({result}, {operand})"
        assert isinstance(op, Combining)
        if isinstance(op, AllReduce):
            return f"{group}.all_reduce({result}, {op.combiner.name!r})"
        return f"{group}.reduce_scatter({result}, {operand}, {op.combiner.name!r})"

    def _connect(self, ops: Sequence[Any]) -> dict[int, str]:
        """The name of this rank's group along each mesh axis that a collective uses."""
        if not ops:
            return {}
        communicator = Communicator.instance()
        teams = {op.axis: op.mesh.team(communicator.rank(), op.axis) for op in ops}
        groups = communicator.groups(list(teams.values()), self._device)
        return {axis: self.bind("group", group) for axis, group in zip(teams, groups)}

    def _names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))


def _load_kernels(
    program: h.Program, backend: Backend, device: torch.device
) -> dict[KernelSource, Launcher]:
    """The compilers release the GIL, so several kernels compile at once."""

    def load(source: KernelSource) -> Launcher:
        return cuda.load(source, device) if backend is Backend.CUDA else emulator.load(source)

    sources = dict.fromkeys(s.kernel.source for s in program.steps if isinstance(s, h.Launch))
    if len(sources) < 2:
        return {source: load(source) for source in sources}
    with ThreadPoolExecutor(min(_MAX_COMPILERS, os.cpu_count() or 1)) as pool:
        return dict(zip(sources, pool.map(load, sources)))


def _empty_on(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _tuple(entries: Iterable[Int]) -> str:
    return f"({''.join(f'{entry}, ' for entry in entries)})"


def _geometry(value: Value, layout: Layout) -> str:
    return f"{_tuple(value.shape)}, {_tuple(layout.strides)}"


def _evaluator(sizes: Sequence[Symbol], *values: int) -> Callable[[Int], Int]:
    return functools.partial(substitute, values=dict(zip(sizes, values)))


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Libraries promise no layout, though they nearly always give the one that we expect."""
    own = tensor.stride()
    if own == strides or all(n == 1 or a == b for n, a, b in zip(tensor.shape, own, strides)):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
