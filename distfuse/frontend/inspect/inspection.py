"""The methods of `FusionDefinition` that report on a definition, its plans and its last call.

They form a base class, which finds the plan and leaves the work to the other modules here. Each
method imports its own module, which keeps `import distfuse` quick.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from distfuse.frontend.call import flattened
from distfuse.frontend.devices import Device, checked_device
from distfuse.frontend.inspect import repro
from distfuse.frontend.record import script
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.record.recorder import Recorder
from distfuse.frontend.trace.records import Record, Ref
from distfuse.ir.errors import DistfuseError
from distfuse.planner.host_ir import Program

if TYPE_CHECKING:
    from distfuse.frontend.inspect.profile import FusionProfile
    from distfuse.frontend.nvfuser.segments import SegmentedFusion


@dataclass(frozen=True, slots=True)
class CapturedOutput:
    """What the last call was asked to keep, by `capture_debug_output` or `profile`."""

    debug_output: str | None
    profile: FusionProfile | None


class Inspection:
    """The reporting half of `FusionDefinition`, which sets the attributes below."""

    _entry: FusionEntry | None
    _recorder: Recorder | None
    _segmented: SegmentedFusion | None
    _captured: CapturedOutput | None
    _scheduled: FusionEntry | None  # what the last call ran, if the definition has a hook
    _saved_call: tuple[FusionEntry, str] | None

    @abstractmethod
    def _built(self) -> FusionEntry: ...

    @abstractmethod
    def _entry_for(
        self, inputs: Sequence[Any], device: torch.device | None = None, *, override: bool = True
    ) -> FusionEntry: ...

    def id(self) -> int | None:
        """The id that equal definitions share. It is None until this one is complete."""
        return self._entry.id if self._entry else None

    def inputs(self) -> list[int]:
        """The `index` of each input's handle."""
        return [r.results[0].ref.index for r in self._built().records if declares_input(r)]

    def outputs(self) -> list[int]:
        """The `index` of each tensor that `execute` returns."""
        added = (r.arguments for r in self._built().records if r.name == "add_output")
        returned = (call["output"] for call in added if call.get("alias_input") is None)
        return [ref.index for ref in returned if isinstance(ref, Ref)]

    def extents(self) -> list[int]:
        """An id for each axis of each input: -1, -2 and so on."""
        axes = sum(r.results[0].size for r in self._built().records if r.name == "define_tensor")
        return [-1 - axis for axis in range(axes)]

    def __repr__(self) -> str:
        """A Python function that records the definition again."""
        return script.function(self._records(), self.id())

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A script that records the definition, and runs it on random inputs laid out as these."""
        call = None if inputs is None else repro.describe(inputs)
        # The inputs may be the very fault that the script is wanted for.
        entry = self._entry_for(inputs if isinstance(inputs, list | tuple) else ())
        return repro.repro_script(entry.records, entry.id, call)

    def last_repro_script(self) -> str:
        if self._saved_call is None:
            raise DistfuseError("last_repro_script: first execute with save_repro_inputs=True.")
        entry, call = self._saved_call
        return repro.repro_script(entry.records, entry.id, call)

    def fusion_ir(self) -> str:
        """The graph of primitives, before any call has given it sizes."""
        return f"{self._built().fusion.definition.abstract_graph}\n"

    def explain(
        self,
        inputs: Sequence[Any],
        *,
        device: Device | None = None,
        rank: int | None = None,
        format: str = "text",
    ) -> str:
        """Shows what `execute` would run on this rank or another, as "text" or Graphviz "dot".

        It runs nothing. Given global tensors on the meta device, it needs no other ranks.
        """
        from distfuse.planner.inspect import dot, report
        from distfuse.planner.inspect.estimates import Estimates

        formats = {"text": report.explain, "dot": dot.draw}
        if format not in formats:
            raise ValueError(f"explain: the format is one of {[*formats]}, not {format!r}.")
        device, arguments = checked_device(device), flattened(inputs)
        fusion = self._entry_for(inputs, device, override=False).fusion
        if rank is None:
            planned = fusion.planned(arguments, device)
        elif rank in (fusion.definition.ranks or [0]):
            (planned,) = fusion.specialiser.for_ranks(arguments, [rank])
        else:
            raise ValueError(f"explain: rank {rank!r} is in none of the definition's meshes.")
        estimates = Estimates(planned.program, planned.evaluate, planned.rank)
        return formats[format](planned.program, estimates)

    def verify(self, inputs: Sequence[Any]) -> None:
        """Plans for every rank, and raises unless their programs match and cannot deadlock.

        It runs nothing, and needs no other ranks.
        """
        from distfuse.planner.inspect.verify import verify

        fusion = self._entry_for(inputs, None, override=False).fusion
        plans = fusion.specialiser.for_ranks(flattened(inputs), fusion.definition.ranks)
        verify({planned.rank: (planned.program, planned.evaluate) for planned in plans})

    def cuda_code_for(
        self,
        inputs: Sequence[Any],
        intrinsic_code: bool = False,
        *,
        override_user_schedule: bool = False,
    ) -> str:
        """The source of the kernels that `execute` would launch. `intrinsic_code` adds headers."""
        from distfuse.frontend.inspect import listing

        program = self._program_for(inputs, None, override=override_user_schedule)
        return listing.cuda_code([program], with_headers=intrinsic_code)

    def last_cuda_code(
        self, intrinsic_code: bool = False, *, override_user_schedule: bool = False
    ) -> str:
        from distfuse.frontend.inspect import listing

        return listing.cuda_code(self._last_programs(), with_headers=intrinsic_code)

    def scheduled_fusion_ir_for(
        self,
        inputs: Sequence[Any],
        tensor_transforms: bool = False,
        *,
        override_user_schedule: bool = False,
    ) -> str:
        """The plan's steps and each kernel's loops. `tensor_transforms` adds splits and merges."""
        from distfuse.frontend.inspect import listing

        program = self._program_for(inputs, None, override=override_user_schedule)
        return listing.schedules([program], with_transforms=tensor_transforms)

    def last_scheduled_fusion_ir(
        self, tensor_transforms: bool = False, *, override_user_schedule: bool = False
    ) -> str:
        from distfuse.frontend.inspect import listing

        return listing.schedules(self._last_programs(), with_transforms=tensor_transforms)

    def debug_output(self) -> str | None:
        """The plan and kernels of the last call, if it had `capture_debug_output=True`."""
        return self._captured.debug_output if self._captured else None

    def profile(self) -> FusionProfile:
        if not (self._captured and self._captured.profile):
            raise ValueError("There is no profile: the last execute did not have profile=True.")
        return self._captured.profile

    def getValTolerances(self, inputs: Sequence[Any]) -> list[tuple[float, float]]:
        """`(atol, rtol)` for each output, from its precision and its longest reduction."""
        from distfuse.frontend.inspect.validation import tolerances
        from distfuse.frontend.trace.concrete import concrete_inputs

        fusion = self._entry_for(inputs).fusion
        return tolerances(fusion.definition.trace(concrete_inputs(fusion, flattened(inputs))))

    def _repro_error_str(self, doing: str, inputs: Sequence[Any] | None = None) -> str:
        """nvFuser has this method, and its programs call it."""
        call = None if inputs is None else repro.describe(inputs)
        return repro.failure(doing, self._records(), self.id(), call)

    def _records(self) -> Sequence[Record]:
        source = self._entry or self._recorder
        return source.records if source else ()

    def _program_for(
        self, inputs: Sequence[Any], device: Device | None, *, override: bool
    ) -> Program:
        device = checked_device(device)
        fusion = self._entry_for(inputs, device, override=override).fusion
        return fusion.program_for(flattened(inputs), device)

    def _last_programs(self) -> list[Program]:
        whole = self._scheduled or self._built()
        entries = [p.entry for p in self._segmented.segments] if self._segmented else [whole]
        programs = [entry.fusion.last_program for entry in entries if entry.fusion.last_program]
        if len(programs) < len(entries):
            raise DistfuseError(
                "The fusion has not run yet. Execute it first, or ask cuda_code_for or "
                "scheduled_fusion_ir_for."
            )
        return programs


def declares_input(record: Record) -> bool:
    constant = any(record.arguments.get(name) is not None for name in ("value", "values"))
    return record.name.startswith("define_") and not constant
