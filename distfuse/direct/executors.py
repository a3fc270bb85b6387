"""The two ways to run a fusion: `FusionExecutorCache` plans it, and `KernelExecutor` follows its
schedule. Both hand the arguments to the runtime's `Fusion`, which holds plans and kernels.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import Any, cast

import torch

from distfuse import _torch
from distfuse.direct import profiler, script
from distfuse.direct.fusion import Fusion
from distfuse.direct.kernels import AppliedScheduler, kernel_entry
from distfuse.direct.meshes import Sharding
from distfuse.direct.placements import placed_entry
from distfuse.direct.recording import Snapshot
from distfuse.direct.values import checked
from distfuse.frontend.call import flattened
from distfuse.frontend.devices import Device, checked_device
from distfuse.frontend.inspect import listing, ranges, repro
from distfuse.frontend.inspect.inspection import declares_input
from distfuse.frontend.nvfuser.scheduling.parameters import HeuristicParams
from distfuse.frontend.nvfuser.scheduling_enums import SchedulerType
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.ir.errors import ArgumentError, DistfuseError
from distfuse.lru import LruCache
from distfuse.planner import host_ir as h
from distfuse.runtime.jit.tensor_spec import call_key
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, local_of

_MAX_SCHEDULED_CALLS = 1024


class Runner:
    """Converts between a program's values and the runtime's, and logs a call that fails."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, records = snapshot, snapshot.entry.records
        added = [record.arguments for record in records if record.name == "add_output"]
        if not added:
            raise NotImplementedError("The fusion has no outputs: name them with fd.add_output.")
        inputs = [record.results[0].ref for record in records if declares_input(record)]
        outputs = [call["output"] for call in added if call.get("alias_input") is None]
        self._unsigned_inputs = [k for k, x in enumerate(inputs) if x in snapshot.unsigned]
        self._unsigned_outputs = [k for k, x in enumerate(outputs) if x in snapshot.unsigned]

    def arguments(self, inputs: Sequence[Any]) -> Sequence[Any]:
        arguments = flattened(inputs)
        if not self._unsigned_inputs:
            return arguments
        arguments = [*arguments]
        for k in (k for k in self._unsigned_inputs if k < len(arguments)):
            if getattr(arguments[k], "dtype", None) is not torch.uint64:
                raise ArgumentError(f"Argument {k}: expected a tensor of dtype torch.uint64.")
            arguments[k] = arguments[k].view(torch.int64)
        return arguments

    def outputs(self, results: list[Any]) -> list[Any]:
        """A sharded result becomes this rank's shard."""
        if results and type(results[0]) is DistributedTensor:
            results = [*map(local_of, results)]
        for k in self._unsigned_outputs:
            results[k] = results[k].view(torch.uint64)
        return results

    def run(
        self,
        entry: FusionEntry,
        arguments: Sequence[Any],
        device: torch.device | None,
        user: bool = False,
    ) -> list[Any]:
        try:
            if active := profiler.ACTIVE.get():
                return active.run(entry, arguments, device, user)
            if _torch.is_profiling() or ranges.NVTX_TOOL_ATTACHED:
                with ranges.named_range(f"{script.FUNCTION}_id{entry.id}"):
                    return entry.fusion.execute(arguments, device)
            return entry.fusion.execute(arguments, device)
        except RuntimeError:
            records, unsigned = self.snapshot.entry.records, self.snapshot.unsigned
            shown = [
                x.view(torch.uint64) if k in self._unsigned_inputs else x
                for k, x in enumerate(arguments)
            ]
            call = repro.describe(shown, device)
            repro.logger.error(script.failure("executing", records, unsigned, call))
            raise


class FusionExecutorCache:
    """Runs a fusion as it is now, by the automatic schedulers. Equal fusions share their plans."""

    def __init__(self, fusion: Fusion, fusion_id: int = 0) -> None:
        self._fusion = checked(fusion, Fusion)
        self.runner = Runner(fusion.recording.snapshot())
        self.entry = placed_entry(self.runner.snapshot)
        self._has_run = False
        self._shardings: list[Sharding] = []

    def fusion(self) -> Fusion:
        return cast(Fusion, self._fusion)

    def execute(
        self,
        inputs: Sequence[Any],
        device: Device | None = None,
        _enable_options: Collection[str] = (),
        _disable_options: Collection[str] = (),
    ) -> list[Any]:
        """The options switch parts of nvFuser's compiler, and change nothing here."""
        return self.runner.outputs(self.run(inputs, device))

    def run(self, inputs: Sequence[Any], device: Device | None = None) -> list[Any]:
        """Returns the runtime's own results, which on a mesh are `DistributedTensor`s."""
        results = self.runner.run(self.entry, self.runner.arguments(inputs), checked_device(device))
        if not self._has_run and self.entry.fusion.definition.meshes:
            self._shardings = [Sharding(result.sharding) for result in results]
        self._has_run = True
        return results

    def is_compiled(self, inputs: Sequence[Any], device: Device | None = None) -> bool:
        arguments = self.runner.arguments(inputs)
        return self._has_run and self.entry.fusion.has_compiled(arguments, checked_device(device))

    def get_cuda_kernel(self, inputs: Sequence[Any], device: Device | None = None) -> str:
        return listing.cuda_code([self._program_for(inputs, device)], with_headers=False)

    def get_scheduled_ir(
        self, inputs: Sequence[Any], tensor_transforms: bool = False, device: Device | None = None
    ) -> str:
        program = self._program_for(inputs, device)
        return listing.schedules([program], with_transforms=tensor_transforms)

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        if not (self._has_run and (program := self.entry.fusion.last_program)):
            raise DistfuseError("The fusion has not run yet. Execute it, or ask get_scheduled_ir.")
        return listing.schedules([program], with_transforms=tensor_transforms)

    def get_output_shardings(self) -> list[Sharding]:
        """The sharding of each output. The list is empty before a call, and without a mesh."""
        return [*self._shardings]

    def _program_for(self, inputs: Sequence[Any], device: Device | None) -> h.Program:
        return self.entry.fusion.program_for(self.runner.arguments(inputs), checked_device(device))


class KernelExecutor:
    """Runs a fusion as it has been scheduled. Each new layout of the inputs gets a kernel."""

    def __init__(self, fusion_id: int = 0, *ids: int) -> None:
        self._runner: Runner | None = None
        self._program: h.Program | None = None  # the latest that was compiled
        self._entries: LruCache[Hashable, FusionEntry] = LruCache(_MAX_SCHEDULED_CALLS)

    def compile(
        self,
        fusion: Fusion,
        args: Sequence[Any] | None = None,
        launch_constraints: object = None,
        compile_params: object = None,
        scheduler_type: SchedulerType = SchedulerType.none,
        heuristic_params: HeuristicParams | None = None,
    ) -> None:
        """The schedule alone decides the launch, and the sizes decide the type of indices."""
        runner = Runner(checked(fusion, Fusion).recording.snapshot())
        self._fusion, self._scheduler = fusion, fusion.scheduler
        if self._scheduler and heuristic_params:
            self._scheduler = AppliedScheduler(self._scheduler.kind, heuristic_params)
        self._entries.clear()
        self._runner, self._program = None, None
        if args:
            arguments = runner.arguments(args)
            self._entry_for(runner, arguments).fusion.prepare(arguments, None)
        self._runner = runner

    def is_compiled(self) -> bool:
        return self._runner is not None

    def run(
        self,
        args: Sequence[Any],
        launch_constraints: object = None,
        compile_params: object = None,
    ) -> list[Any]:
        if (runner := self._runner) is None:
            raise DistfuseError("KernelExecutor.run: compile a fusion first.")
        arguments = runner.arguments(args)
        entry = self._entry_for(runner, arguments)
        return runner.outputs(runner.run(entry, arguments, None, user=True))

    def is_programmatic_dependent_launch_enabled(self) -> bool:
        steps = self._program.written() if self._runner and self._program else ()
        return any(isinstance(step, h.Launch) and step.kernel.source.uses_pdl for step in steps)

    def _entry_for(self, runner: Runner, arguments: Sequence[Any]) -> FusionEntry:
        definition = runner.snapshot.entry.fusion.definition
        key = call_key(arguments, definition.by_value, definition.updated)
        if entry := self._entries.get(key):
            return entry
        entry = kernel_entry(runner.snapshot, self._scheduler, arguments, None)
        self._program = self._fusion.last_program = entry.fusion.program_for(arguments)
        return self._entries.put(key, entry)
