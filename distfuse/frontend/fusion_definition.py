"""`FusionDefinition`, the class on which users record a program and then run it.

Inside its `with` block, every call goes to a `Recorder`. Leaving the block yields a `FusionEntry`
from the process's cache. `execute` runs a scheduling hook if there is one, and hands the arguments
to the entry's runtime `Fusion`. The methods that only report are in `inspect/inspection.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import torch

from distfuse import _torch
from distfuse.frontend.call import check_options, flattened
from distfuse.frontend.data_type import DataType
from distfuse.frontend.descriptors import declaration, like_example
from distfuse.frontend.devices import Device, checked_device
from distfuse.frontend.handles import Scalar, Tensor, Vector
from distfuse.frontend.inspect import ranges, repro
from distfuse.frontend.inspect.inspection import CapturedOutput, Inspection
from distfuse.frontend.nvfuser.hooks import Hooks, SchedOperators
from distfuse.frontend.record import script
from distfuse.frontend.record.cache import entry_by_id
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.record.operators import Operators
from distfuse.frontend.record.recorder import Recorder
from distfuse.ir.dtypes import DType, Number
from distfuse.ir.errors import DefinitionError, DistfuseError
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, from_dtensor, is_dtensor


class FusionDefinition(Inspection):
    """A program of tensor ops, recorded in a `with` block or by overriding `definition`.

    Equal definitions share their plans and kernels.
    """

    Operators = Operators
    SchedOperators = SchedOperators

    # Optional hooks, which a subclass or an instance may supply.
    schedule: Callable[[], None] | None = None
    multidevice_schedule: Callable[[], None] | None = None

    def __init__(self, id: int | None = None, max_length: int = script.MAX_LENGTH) -> None:
        """Starts a blank definition, or with an `id` takes that one from the `FusionCache`."""
        self.ops, self.sched = Operators(self), SchedOperators()
        self.segments: list[FusionDefinition] = []
        self._max_length, self._hooks = max_length, Hooks()
        self._entry = None if id is None else entry_by_id(id)
        self._recorder = self._segmented = self._scheduled = None
        self._captured = self._saved_call = None

    def __enter__(self) -> Self:
        if self._recorder or self._entry:
            raise DefinitionError("This FusionDefinition has been entered already. Make a new one.")
        self._recorder = Recorder(self, self._max_length)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder and error is None:
            try:
                self._entry = recorder.finish()
            except DistfuseError:
                repro.logger.error(repro.failure("building", recorder.records, None))
                raise

    def definition(self) -> None:
        """Subclasses record here. The first `execute` calls it."""
        raise NotImplementedError(
            "The definition is empty: record it in a `with FusionDefinition() as fd:` block that "
            "ends without an error, or override definition()."
        )

    def define_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        """Declares the next input, which is a tensor. There are two forms.

        `(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[], sharding=None)`,
        where the shape is global and -1 leaves a size free; or `(sizes, strides, dtype=Float,
        static_sizes=False, is_cpu=False, sharding=None)`, from an example's layout.
        """
        tensor: Tensor = self._record("define_tensor", *declaration(args, kwargs))
        return tensor

    def from_pytorch(
        self, tensor: torch.Tensor | DistributedTensor, static_sizes: bool = False
    ) -> Tensor:
        """Declares the next input as a tensor like this one. A DTensor gives it a sharding too."""
        if is_dtensor(tensor):
            tensor = from_dtensor(tensor)
        if not isinstance(tensor, torch.Tensor | DistributedTensor):
            raise TypeError(f"fd.from_pytorch takes a tensor, not a {type(tensor).__name__}")
        if not any(dtype.torch is tensor.dtype for dtype in DType):
            raise DefinitionError(f"from_pytorch: {tensor.dtype} is not supported.")
        dtype = DataType(DType(tensor.dtype))
        if isinstance(tensor, DistributedTensor):
            # Every rank must record the same definition, whatever the strides of its shard.
            strides = torch.empty(tensor.shape, device="meta").stride()
            example = like_example(
                tensor.shape, strides, dtype, static_sizes, sharding=tensor.sharding
            )
            return self.define_tensor(*example)
        is_cpu = tensor.is_cpu and tensor.ndim == 0
        example = like_example(tensor.shape, tensor.stride(), dtype, static_sizes, is_cpu)
        return self.define_tensor(*example)

    def define_scalar(self, *args: Any, **kwargs: Any) -> Scalar:
        """`(dtype=Double)` declares a number as the next input. `(value, dtype)` is a constant."""
        scalar: Scalar = self._record("define_scalar", args, kwargs)
        return scalar

    def define_constant(self, value: Number, dtype: DataType | None = None) -> Scalar:
        """An older name for `define_scalar(value, dtype)`."""
        return self.define_scalar(value, dtype)

    def define_vector(self, *args: Any, **kwargs: Any) -> Vector:
        """`(size)` declares the next `size` inputs as ints. `(values)` groups ints and scalars."""
        vector: Vector = self._record("define_vector", args, kwargs)
        return vector

    def add_output(self, *args: Any, **kwargs: Any) -> None:
        """`(output, stride_order=[])` adds an output. `(output, alias_input)` updates an input."""
        self._record("add_output", args, kwargs)

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device | None = None,
        override_user_schedule: bool = False,
        capture_debug_output: bool = False,
        print_repro: bool = False,
        profile: bool = False,
        save_repro_inputs: bool = False,
        _enable_options: Collection[str] = (),
        _disable_options: Collection[str] = (),
    ) -> list[Any]:
        """Runs the definition. The outputs are `DistributedTensor`s if it has a sharding."""
        entry = self._entry or self._built()
        self._captured = None
        try:
            arguments = flattened(inputs)
            if device is not None:
                device = checked_device(device)
            if _enable_options or _disable_options:
                check_options(_enable_options, _disable_options)
            if self.schedule or self.multidevice_schedule:
                entry = self._scheduled = self._hooks.run(
                    self, entry, arguments, device, override=override_user_schedule, rerun=profile
                )
            if print_repro:
                print(repro.repro_script(entry.records, entry.id, repro.describe(inputs, device)))
            if save_repro_inputs:
                self._saved_call = (entry, repro.describe(inputs, device))
            is_traced = _torch.is_profiling() or ranges.NVTX_TOOL_ATTACHED
            if is_traced or profile or capture_debug_output or self._segmented:
                return self._observe(entry, arguments, device, profile, capture_debug_output)
            return entry.fusion.execute(arguments, device)
        except RuntimeError:
            call = repro.describe(inputs, device)
            repro.logger.error(repro.failure("executing", entry.records, entry.id, call))
            raise

    @_torch.disable_dynamo  # Unlike torch.compiler.disable, it imports nothing until it is called.
    def __call__(self, *inputs: Any) -> list[Any]:
        """Runs the definition under autograd.

        The outputs are of the inputs' kind: DTensors, `DistributedTensor`s or plain local tensors.
        """
        from distfuse.frontend import autograd  # PyTorch's tracing takes seconds to import

        return autograd.call(self._entry_for(inputs), inputs)

    def _observe(
        self,
        entry: FusionEntry,
        arguments: Sequence[Any],
        device: torch.device | None,
        profile: bool,
        capture: bool,
    ) -> list[Any]:
        """The slow path of `execute`: profiling, captured output, and running in segments."""
        profiler = None
        if profile:
            from distfuse.frontend.inspect.profile import Profiler

            profiler = Profiler()
        run = profiler.run if profiler else Fusion.execute
        with ranges.named_range(script.function_name(entry.id)):
            if self._segmented:
                outputs = self._segmented.execute(arguments, device, run)
            else:
                outputs = run(entry.fusion, arguments, device)
        self._captured = CapturedOutput(
            f"{self.last_scheduled_fusion_ir()}\n{self.last_cuda_code()}" if capture else None,
            profiler.result(entry.id, arguments, outputs) if profiler else None,
        )
        return outputs

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Executes with `kwargs`, and asserts that each output is within `getValTolerances`."""
        from distfuse.frontend.inspect import validation

        outputs = self.execute(inputs, **(kwargs or {}))
        validation.assert_close(outputs, reference_outputs, self.getValTolerances(inputs))

    def check(self, inputs: Sequence[Any]) -> None:
        """Runs it sharded and unsharded, and raises on every rank at the first op that differs.

        Every rank of its meshes must call this. Inputs and random generators stay as they were.
        """
        from distfuse.frontend.inspect import checking

        arguments = flattened(inputs)
        checking.check(self._entry_for(arguments), arguments)

    def segment(self, inputs: Sequence[Any]) -> list[FusionDefinition]:
        """Returns a definition for each step of the plan, or none if the plan has just one step.

        From now on `execute` runs those definitions one after another.
        """
        from distfuse.frontend.nvfuser.segments import segment_fusion

        segmented = segment_fusion(self._entry_for(inputs), flattened(inputs))
        self._segmented = segmented if len(segmented.segments) > 1 else None
        segments = segmented.segments if self._segmented else ()
        self.segments = [FusionDefinition() for _ in segments]
        for fd, segment in zip(self.segments, segments):
            fd._entry = segment.entry
        return self.segments

    def _exist_schedule(self, inputs: Sequence[Any], device: Device | None = None) -> bool:
        """Whether `schedule` has run for inputs like these. nvFuser's programs call this."""
        return self._hooks.has_run(self, self._built(), flattened(inputs), checked_device(device))

    def _entry_for(
        self, inputs: Sequence[Any], device: torch.device | None = None, *, override: bool = True
    ) -> FusionEntry:
        """The entry that `execute` would run for these inputs, after any hook has had its say.

        `override` skips `schedule`. `multidevice_schedule` always runs.
        """
        return self._hooks.run(self, self._built(), flattened(inputs), device, override=override)

    def _built(self) -> FusionEntry:
        """Returns the cache entry, after recording `definition()` if that has not happened yet."""
        if self._recorder:
            raise DefinitionError(
                "The definition is not complete yet: leave its `with` block first."
            )
        if self._entry is None:
            with self:
                self.definition()
        assert self._entry
        return self._entry

    def _record(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Records the call `fd.<name>`. If it is refused, a repro script is logged."""
        if self._recorder is None:
            state = "is complete" if self._entry else "is not being recorded"
            raise DefinitionError(
                f"fd.{name}: the definition {state}. "
                "Call this inside its `with` block, or in definition()."
            )
        try:
            return self._recorder.record(name, args, kwargs)
        except DistfuseError:
            if len(records := self._recorder.records) < self._max_length:
                refused = repro.statement(name, args, kwargs)
                repro.logger.error(repro.failure("recording", records, None, refused=refused))
            raise


def clone(src: FusionDefinition, dst: FusionDefinition) -> None:
    """Makes the blank `dst` the same definition as `src`, without its hooks or segments."""
    if dst._entry or dst._recorder:
        raise DefinitionError("clone: the destination must be a new, blank FusionDefinition.")
    dst._entry = src._built()
