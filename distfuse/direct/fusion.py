"""`Fusion`, which is `fd.fusion`: the graph as programs see it. It also tracks the open `with`s."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, cast

import torch

from distfuse.direct.kernels import AppliedScheduler, kernel_entry
from distfuse.direct.recording import Recording
from distfuse.direct.values import HANDLES, TensorView, Val, checked, handle, scheduled_tensor
from distfuse.frontend.inspect import listing
from distfuse.frontend.inspect.inspection import declares_input
from distfuse.frontend.nvfuser.multidevice.translate import attention_stride_order
from distfuse.frontend.trace.records import Ref
from distfuse.ir.errors import DefinitionError, DistfuseError
from distfuse.planner.host_ir import Program
from distfuse.runtime.jit.definition import Parameter, TensorParameter

_EXAMPLE_SIZE = 32
OPEN: ContextVar[tuple[Fusion, ...]] = ContextVar("open_fusions", default=())


def innermost(call: str) -> Fusion:
    if not (fusions := OPEN.get()):
        raise DefinitionError(f"{call} works only inside `with FusionDefinition() as fd:`.")
    return fusions[-1]


class Fusion:
    """Two fusions are equal if they have the same graph and the same scheduling calls."""

    def __init__(self) -> None:
        self.recording = Recording(HANDLES)
        self.scheduler: AppliedScheduler | None = None  # from `schedule.schedule`
        self.last_program: Program | None = None  # of a `KernelExecutor`

    def inputs(self) -> list[Val]:
        records = filter(declares_input, self.recording.records)
        return [handle(self.recording, record.results[0].ref) for record in records]

    def outputs(self) -> list[Val]:
        """Those that are written to an input are among them, although no call returns them."""
        records = (record for record in self.recording.records if record.name == "add_output")
        return [handle(self.recording, cast(Ref, r.arguments["output"])) for r in records]

    def vals(self) -> list[Val]:
        """Its scalars, and then its tensors, with those inside ops and those from scheduling."""
        recording = self.recording
        refs = (ref for record in recording.records for ref, _ in record.results)
        scalars = [handle(recording, ref) for ref in refs if ref.kind == "S"]
        return [*scalars, *(scheduled_tensor(recording, x) for x in recording.scheduling.views)]

    def add_input(self, input: Val) -> None:
        if input not in self.inputs():
            raise DefinitionError(
                f"add_input: {input} is computed. define_tensor and define_scalar make inputs."
            )

    def add_output(
        self, output: Val, alias_input: TensorView | None = None, stride_order: Sequence[int] = ()
    ) -> None:
        """With `alias_input`, the value is written to that input instead of being returned."""
        if alias_input is not None:
            self.recording._record("add_output", [output], {"alias_input": alias_input})
        else:
            ref = checked(output, Val)._ref
            order = stride_order or attention_stride_order(self.recording.producers, ref)
            self.recording._record("add_output", [output], {"stride_order": order})

    def print_math(self, from_outputs_only: bool = True) -> str:
        """The graph of primitives, and the loops of each tensor if any has been scheduled."""
        snapshot = self.recording.snapshot()
        tensors = [x for x in self.vals() if x.is_tensor()] if snapshot.steps else []
        return "".join(
            f"{x}\n" for x in (snapshot.entry.fusion.definition.abstract_graph, *tensors)
        )

    def print_kernel(self, compile_params: object = None) -> str:
        """The kernel of the last `manual_execute`. Before one, each free size is taken as 32."""
        if self.last_program:
            return listing.cuda_code([self.last_program], with_headers=False)
        snapshot = self.recording.snapshot()
        examples = [*map(_example, snapshot.entry.fusion.definition.parameters)]
        try:
            entry = kernel_entry(snapshot, self.scheduler, examples, None)
            return listing.cuda_code([entry.fusion.program_for(examples)], with_headers=False)
        except DistfuseError as error:
            return f"// There is no kernel if each free size is {_EXAMPLE_SIZE}. {error}\n"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fusion) and self.recording.key == other.recording.key

    def __hash__(self) -> int:
        return hash(self.recording.key)


def _example(parameter: Parameter) -> Any:
    if not isinstance(parameter, TensorParameter):
        return parameter.dtype.convert(_EXAMPLE_SIZE)
    shape = [n if isinstance(n, int) else _EXAMPLE_SIZE for n in parameter.shape]
    return torch.empty(shape, dtype=parameter.dtype.torch, device="meta")
