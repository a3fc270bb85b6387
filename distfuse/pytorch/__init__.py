"""Runs PyTorch programs on distfuse: `torch.compile`, `parallelize`, and gradients of definitions.

A module or a function goes in. It is traced to FX graphs of ATen operators, which are lowered to
the IR and handed to runtime/jit, as a `FusionDefinition` is. PyTorch's autograd derives the
gradients, so the IR has no rules for them. From the entry points down:

- choosing/: `choose_shardings`, which searches for a model's fastest layout.
- planning/: `plan`, which plans a model for GPUs and ranks that need not exist.
- parallel/: `parallelize`, which shards a module over a mesh. FSDP is in parallel/fsdp.py.
- backend.py: compiles a graph with AOTAutograd, and is the `torch.compile` backend.
- optim/: fuses an optimiser's step under that backend, without tracing it.
- autograd/: runs the forward and backward programs of such a graph.
- stand_ins/: tensors of the global shapes, for Python code that meets a sharded value.
- lower/: turns an FX graph into an IR graph, and runs it.
- fx/: tracing, passes on FX graphs, and the partition into a forward and a backward graph.

PyTorch's tracing takes seconds to import, so the functions here load it when first called.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from distfuse.hardware import Hardware
from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel.meta import recording
from distfuse.runtime.tensor.device_mesh import DeviceMesh

if TYPE_CHECKING:
    from distfuse.pytorch.planning.report import PlanReport

M = TypeVar("M", bound=nn.Module)

recording.install()  # A meta model is built before `parallelize` is called.


def parallelize(
    model: M,
    shardings: Mapping[str, Sharding] | None = None,
    *,
    inputs: Mapping[str, Sharding] | None = None,
    activations: Mapping[str, Sharding] | None = None,
    fully_shard: str | None = None,
    recompute: Collection[str] = (),
    stages: Mapping[str, DeviceMesh] | None = None,
    microbatches: int = 1,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    cuda_graphs: bool = False,
) -> M:
    """Shards the model in place, and returns it. Every rank of the mesh must call this.

    The three mappings give shardings to parameters, to `forward`'s arguments and to submodules'
    outputs, by name patterns. `fully_shard` turns on FSDP: it names a mesh axis over which
    parameters are also sharded, and all-gathered shortly before each use. `recompute` lists
    patterns of submodules whose activations the backward pass computes again, to save memory.

    `stages` gives a mesh to submodules or parameters, by name patterns, for pipeline parallelism.
    `model.forward_backward(...)` cuts its batch into `microbatches`, runs their forward and
    backward passes through the stages, and returns the loss.

    With `param_dtype`, the model computes with its floating-point parameters and arguments cast to
    that type, while parameters and gradients are stored as they were. The ranks sum a gradient in
    `reduce_dtype`, or else in the type in which its parameter is stored.

    With `cuda_graphs`, calls whose shapes repeat replay CUDA graphs, collectives included.
    """
    from distfuse.pytorch.parallel.convert import convert

    given = shardings or {}, inputs or {}, activations or {}
    cuts: dict[str, Any] = {"recompute": recompute, "stages": stages, "microbatches": microbatches}
    convert(model, *given, fully_shard, param_dtype, reduce_dtype, cuda_graphs, **cuts)
    return model


def plan(
    model: nn.Module,
    example: Any,
    shardings: Mapping[str, Sharding] | None = None,
    *,
    inputs: Mapping[str, Sharding] | None = None,
    activations: Mapping[str, Sharding] | None = None,
    fully_shard: str | None = None,
    recompute: Collection[str] = (),
    stages: Mapping[str, DeviceMesh] | None = None,
    microbatches: int = 1,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    cuda_graphs: bool = False,
    autocast: torch.dtype | None = None,
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = torch.optim.AdamW,
    hardware: Hardware | str = "H100",
) -> PlanReport:
    """Estimates a training step's memory and time on any mesh, without ranks, data or a GPU.

    `example` has `forward`'s keyword arguments, or is a tuple of its positional ones. It and the
    model may be on the meta device, and stay as they are. The layout's arguments are those of
    `parallelize`. Without any sharding, the plan is `torch.compile`'s, for one GPU.

    `autocast` is the type to which the call is autocast. `optimizer` makes one from a list of
    parameters, and None leaves it out. Under `no_grad`, only the forward pass is planned.

    It raises `DistfuseError` if the ranks' programs do not match, or could deadlock.
    """
    from distfuse.pytorch.parallel.layout import check_dtypes, check_microbatches, resolve
    from distfuse.pytorch.planning.capture import capture, check_model
    from distfuse.pytorch.planning.pipelines import plan_pipeline
    from distfuse.pytorch.planning.step import plan_captured

    check_model(model)
    check_dtypes(param_dtype=param_dtype, reduce_dtype=reduce_dtype, autocast=autocast)
    hardware = hardware if isinstance(hardware, Hardware) else Hardware.preset(hardware)
    given = shardings or {}, inputs or {}, activations or {}
    check_microbatches(microbatches)
    if stages is not None or microbatches > 1:
        return plan_pipeline(
            model,
            example,
            resolve(model, *given, fully_shard, stages),
            microbatches,
            hardware,
            optimizer,
            reduce_dtype=reduce_dtype,
            cuda_graphs=cuda_graphs,
            recompute=recompute,
            param_dtype=param_dtype,
            autocast=autocast,
        )
    layout = resolve(model, *given, fully_shard) if any(given) or fully_shard else None
    captured = capture(
        model,
        example,
        hardware.gpu,
        activations=layout.activations if layout else None,
        recompute=recompute,
        param_dtype=param_dtype,
        autocast=autocast,
    )
    return plan_captured(
        captured,
        layout,
        hardware,
        reduce_dtype=reduce_dtype,
        cuda_graphs=cuda_graphs,
        optimizer=optimizer,
    )


def choose_shardings(
    model: nn.Module,
    example: Any,
    mesh: DeviceMesh,
    *,
    memory: float | None = None,
    hardware: Hardware | str = "H100",
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    autocast: torch.dtype | None = None,
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = torch.optim.AdamW,
) -> dict[str, Any]:
    """Returns `parallelize`'s keyword arguments for the fastest layout that it finds to fit.

    `memory` is in bytes for each GPU, by default all that the hardware has. The other arguments are
    those of `plan`, whose estimates decide. The names of the mesh's axes mean nothing here.

    The result prints as Python. It depends on the arguments alone, so all ranks get the same one,
    and nothing is sent. If no layout fits, a `DistfuseError` says by how much, and what would.
    """
    from distfuse.pytorch.choosing.judge import Step
    from distfuse.pytorch.choosing.search import choose

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"choose_shardings takes a distfuse.DeviceMesh, not {mesh!r}.")
    hardware = hardware if isinstance(hardware, Hardware) else Hardware.preset(hardware)
    memory = hardware.gpu.memory_bytes if memory is None else memory
    if not (isinstance(memory, int | float) and memory >= 1e6):
        raise ValueError(f"choose_shardings: memory is in bytes, such as 80e9, not {memory!r}.")
    step = Step(hardware, param_dtype, reduce_dtype, autocast, optimizer)
    return choose(model, example, [mesh], min(memory, 1e15), step, confirms=True).keywords


def full_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the model's state as whole tensors on the CPU. Every rank must call this.

    Every rank gets the result, in which tied weights are still one tensor.
    """
    from distfuse.pytorch.parallel import parameters

    return parameters.full_state_dict(model)
