"""`FusionDefinition`: records a program, then runs it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import torch

from distfuse.frontend import repro, script
from distfuse.frontend.cache import entry_by_id
from distfuse.frontend.call import check_options, flattened
from distfuse.frontend.data_type import DataType
from distfuse.frontend.descriptors import compute_tensor_descriptor
from distfuse.frontend.devices import Device, checked_device
from distfuse.frontend.handles import Scalar, Tensor, Vector
from distfuse.frontend.hooks import Hooks, SchedOperators
from distfuse.frontend.operators import Operators
from distfuse.frontend.recorder import Recorder
from distfuse.frontend.segments import Segmented, cut
from distfuse.ir.dtypes import DType, Number
from distfuse.ir.errors import DefinitionError
from distfuse.ir.placement import Sharding
from distfuse.plan import report
from distfuse.runtime.distributed_tensor import DistributedTensor
from distfuse.runtime.fusion_cache import Entry


class FusionDefinition:
    """Record in a `with` block, or override `definition`. Equal definitions share their kernels."""

    Operators = Operators
    SchedOperators = SchedOperators

    def __init__(self, id: int | None = None, max_length: int = script.MAX_LENGTH) -> None:
        """With an `id`, it is the definition that the `FusionCache` holds under it."""
        self.ops, self.sched = Operators(self), SchedOperators()
        self.segments: list[FusionDefinition] = []
        self._segmented: Segmented | None = None
        self._hooks = Hooks()
        self._max_length = max_length
        self._recorder: Recorder | None = None
        self._entry: Entry | None = None if id is None else entry_by_id(id)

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
            self._entry = recorder.finish()

    def definition(self) -> None:
        """Subclasses record here. The first `execute` calls it."""
        raise DefinitionError(
            "The definition is empty: record it in a `with FusionDefinition() as fd:` block that "
            "ends without an error, or override definition()."
        )

    def define_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        """The next input, a tensor.

        `(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[], sharding=None)`,
        where the shape is global and -1 leaves a size free; or `(sizes, strides, dtype=Float,
        static_sizes=False, is_cpu=False, sharding=None)`, after an example.
        """
        second = args[1] if len(args) > 1 and isinstance(args[1], list | tuple) else ()
        if "strides" in kwargs or any(type(entry) is int for entry in second):
            return self._define_like(*args, **kwargs)
        tensor: Tensor = self._record("define_tensor", args, kwargs)
        return tensor

    def _define_like(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
        sharding: Sharding | None = None,
    ) -> Tensor:
        contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
        shape = [size if static_sizes or size == 1 else -1 for size in sizes]
        return self.define_tensor(shape, contiguity, dtype, is_cpu, stride_order, sharding)

    def from_pytorch(
        self, tensor: torch.Tensor | DistributedTensor, static_sizes: bool = False
    ) -> Tensor:
        """The next input, a tensor like this one."""
        if not isinstance(tensor, torch.Tensor | DistributedTensor):
            raise TypeError(f"fd.from_pytorch takes a tensor, not a {type(tensor).__name__}")
        if not any(dtype.torch is tensor.dtype for dtype in DType):
            raise DefinitionError(f"from_pytorch: {tensor.dtype} is not supported.")
        dtype = DataType(DType(tensor.dtype))
        if isinstance(tensor, DistributedTensor):
            # Every rank must record the same, whatever the strides of its shard.
            strides = torch.empty(tensor.shape, device="meta").stride()
            return self._define_like(
                tensor.shape, strides, dtype, static_sizes, sharding=tensor.sharding
            )
        is_cpu = tensor.is_cpu and tensor.ndim == 0
        return self._define_like(tensor.shape, tensor.stride(), dtype, static_sizes, is_cpu)

    def define_scalar(self, *args: Any, **kwargs: Any) -> Scalar:
        """`(dtype=Double)` is the next input, a number; `(value, dtype=None)` is a constant."""
        scalar: Scalar = self._record("define_scalar", args, kwargs)
        return scalar

    def define_constant(self, value: Number, dtype: DataType | None = None) -> Scalar:
        """An older name for `define_scalar(value, dtype)`."""
        return self.define_scalar(value, dtype)

    def define_vector(self, *args: Any, **kwargs: Any) -> Vector:
        """`(size)` is the next `size` inputs, all ints; `(values)` collects ints and scalars."""
        vector: Vector = self._record("define_vector", args, kwargs)
        return vector

    def add_output(self, *args: Any, **kwargs: Any) -> None:
        """`(output, stride_order=[])`. Outputs are returned in the order of these calls."""
        self._record("add_output", args, kwargs)

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device | None = None,
        override_user_schedule: bool = False,
        _enable_options: Collection[str] = (),
        _disable_options: Collection[str] = (),
    ) -> list[Any]:
        """The outputs: tensors, or `DistributedTensor`s if the definition has a sharding."""
        runner = self._segmented or (self._entry or self._built()).fusion
        arguments, device = flattened(inputs), checked_device(device)
        check_options(_enable_options, _disable_options)
        self._hooks.run(self, arguments, device, override=override_user_schedule)
        return runner.execute(arguments, device)

    def segment(self, inputs: Sequence[Any]) -> list[FusionDefinition]:
        """A definition for each step of the plan, or none if it has just one.

        From now on `execute` runs them in turn.
        """
        segmented = cut(self._built(), flattened(inputs))
        self._segmented = segmented if len(segmented.pieces) > 1 else None
        pieces = segmented.pieces if self._segmented else ()
        self.segments = [FusionDefinition() for _ in pieces]
        for fd, piece in zip(self.segments, pieces):
            fd._entry = piece.entry
        return self.segments

    def _repro_error_str(self, doing: str, inputs: Sequence[Any] | None = None) -> str:
        source = self._entry or self._recorder
        described = None if inputs is None else repro.describe(inputs)
        return repro.failure(doing, source.records if source else (), self.id(), described)

    def explain(self, inputs: Sequence[Any], *, device: Device | None = None) -> str:
        """The kernels, library calls and collectives that `execute` would run on this rank.

        It runs none of them. Given global tensors on the meta device, it needs no other ranks.
        """
        fusion = self._built().fusion
        return report.explain(fusion.program_for(flattened(inputs), checked_device(device)))

    def id(self) -> int | None:
        """The same for equal definitions. None until this one is complete."""
        return self._entry.id if self._entry else None

    def __repr__(self) -> str:
        source = self._entry or self._recorder
        return script.function(source.records if source else (), self.id())

    def _built(self) -> Entry:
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
        if self._recorder is None:
            state = "is complete" if self._entry else "is not being recorded"
            raise DefinitionError(
                f"fd.{name}: the definition {state}. "
                "Call this inside its `with` block, or in definition()."
            )
        return self._recorder.record(name, args, kwargs)


def clone(src: FusionDefinition, dst: FusionDefinition) -> None:
    """Makes the blank `dst` the same definition as `src`, without its hooks or segments."""
    if dst._entry or dst._recorder:
        raise DefinitionError("clone: the destination must be a new, blank FusionDefinition.")
    dst._entry = src._built()
