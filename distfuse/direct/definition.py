"""`FusionDefinition`, in whose `with` block programs record and schedule a fusion."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, Self

import torch

from distfuse import _torch
from distfuse.direct import ops, schedule, script, validation
from distfuse.direct.enums import DataType
from distfuse.direct.executors import FusionExecutorCache, KernelExecutor, Runner
from distfuse.direct.fusion import OPEN, Fusion
from distfuse.direct.pytorch_utils import torch_dtype_to_nvfuser_dtype
from distfuse.direct.values import TensorView, Val
from distfuse.frontend.descriptors import declaration, like_example
from distfuse.frontend.devices import Device, checked_device
from distfuse.frontend.inspect import repro
from distfuse.frontend.nvfuser.scheduling.parameters import HeuristicParams
from distfuse.ir.errors import DefinitionError


class FusionDefinition:
    """`execute` schedules the fusion automatically, and `manual_execute` as the program has.

    As in nvFuser, `fec` and `ke` exist only once those have run. A program may assign `fec`, from
    an `LRUCache`, and then delete `_fusion`.
    """

    fec: FusionExecutorCache
    ke: KernelExecutor
    fake_inputs: list[Any]  # those of the last call with `save_repro_inputs`, without their data
    _fusion: Fusion | None = None
    _saved_call: str | None = None

    ops, sched = ops, schedule

    @property
    def fusion(self) -> Fusion:
        if self._fusion is not None:
            return self._fusion
        if hasattr(self, "fec"):
            return self.fec.fusion()
        raise NotImplementedError(
            "There is no fusion: record one in a `with FusionDefinition() as fd:` block that ends "
            "without an error."
        )

    def __enter__(self) -> Self:
        """Starts a new fusion, in place of any earlier one."""
        if any(fusion is self._fusion for fusion in OPEN.get()):
            raise DefinitionError("This FusionDefinition's `with` block is open already.")
        for executor in ("fec", "ke"):
            vars(self).pop(executor, None)
        self._fusion = Fusion()
        OPEN.set((*OPEN.get(), self._fusion))
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        *outer, fusion = OPEN.get()
        OPEN.set(tuple(outer))
        fusion.recording.is_open = False
        if kind is not None:  # Part of a definition must not run as if it were the whole.
            self._fusion = None

    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """Declares the next input, which is a tensor. There are two forms.

        `(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`, where -1 leaves a
        size free; or `(sizes, strides, dtype=Float, static_sizes=False, is_cpu=False)`.
        """
        call = declaration(args, kwargs)
        tensor: TensorView = self.fusion.recording._record("define_tensor", *call)
        return tensor

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        """Declares the next input as a tensor like this one."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"fd.from_pytorch takes a tensor, not a {type(tensor).__name__}")
        dtype = torch_dtype_to_nvfuser_dtype(tensor.dtype)
        is_cpu = tensor.is_cpu and tensor.ndim == 0
        example = like_example(tensor.shape, tensor.stride(), dtype, static_sizes, is_cpu)
        return self.define_tensor(*example)

    def define_scalar(self, *args: Any, **kwargs: Any) -> Val:
        """`(dtype=Double)` declares a number as the next input. `(value, dtype)` is a constant."""
        scalar: Val = self.fusion.recording._record("define_scalar", args, kwargs)
        return scalar

    def define_vector(self, size: int) -> list[Val]:
        """Declares the next `size` inputs as ints."""
        if not isinstance(size, int):
            raise TypeError("fd.define_vector takes a count. A list of values needs no definition.")
        if size < 0:
            raise DefinitionError(f"fd.define_vector: the size, {size}, must not be negative.")
        return [self.define_scalar(DataType.Int) for _ in range(size)]

    def add_output(self, *args: Any, **kwargs: Any) -> None:
        """`(output)` adds an output, and `(output, alias_input)` updates an input."""
        self.fusion.add_output(*args, **kwargs)

    def validate_definition(self) -> None:
        """Raises NotImplementedError unless there is a fusion, and it has outputs."""
        Runner(self.fusion.recording.snapshot())

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device | None = None,
        save_repro_inputs: bool = False,
        _enable_options: Collection[str] = (),
        _disable_options: Collection[str] = (),
    ) -> list[Any]:
        if save_repro_inputs:
            self._saved_call = repro.describe(inputs, device)
            fake = _torch.fake_tensor.FakeTensorMode().from_tensor
            self.fake_inputs = [fake(x) if torch.is_tensor(x) else x for x in inputs]
        return self._executor().execute(inputs, device, _enable_options, _disable_options)

    def manual_execute(
        self, inputs: Sequence[Any], heuristic_params: HeuristicParams | None = None
    ) -> list[Any]:
        if hasattr(self, "fec"):
            raise AssertionError("This definition runs by execute, so not by manual_execute too.")
        if not hasattr(self, "ke"):
            executor = KernelExecutor()
            executor.compile(self.fusion, inputs, heuristic_params=heuristic_params)
            self.ke = executor
        return self.ke.run(inputs)

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[Any] | None = None,
        device: Device | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        """Executes with `kwargs`, asserts that the outputs are close, and returns them.

        Without references, they come from running the graph op by op, or on a mesh unsharded.
        """
        fec, on = self._executor(), checked_device(device)
        execute = functools.partial(self.execute, inputs, device=device, **kwargs)
        return validation.validate(fec.runner, fec.entry, inputs, reference_outputs, execute, on)

    def manual_validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[Any] | None = None,
        heuristic_params: HeuristicParams | None = None,
    ) -> list[Any]:
        """`validate`, for `manual_execute`."""
        runner = Runner(self.fusion.recording.snapshot())
        entry = runner.snapshot.entry
        execute = functools.partial(self.manual_execute, inputs, heuristic_params)
        return validation.validate(runner, entry, inputs, reference_outputs, execute)

    def __repr__(self) -> str:
        """A Python function that records the ops again."""
        if self._fusion is None and not hasattr(self, "fec"):
            return script.function((), set())
        return script.function(self.fusion.recording.records, self.fusion.recording.unsigned)

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A script that records the ops, and runs them on random inputs laid out as these."""
        return self._script(None if inputs is None else repro.describe(inputs))

    def last_repro_script(self) -> str:
        if self._saved_call is None:
            raise AssertionError("last_repro_script: first execute with save_repro_inputs=True.")
        return self._script(self._saved_call)

    def _script(self, call: str | None) -> str:
        recording = self.fusion.recording
        return script.repro_script(recording.records, recording.unsigned, call)

    def _executor(self) -> FusionExecutorCache:
        if hasattr(self, "ke"):
            raise AssertionError("This definition runs by manual_execute, so not by execute too.")
        if not hasattr(self, "fec"):
            self.fec = FusionExecutorCache(self.fusion)
        return self.fec
