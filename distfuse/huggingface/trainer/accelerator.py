"""Tells accelerate about the job, and keeps it from parallelising anything itself."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments

from distfuse.pytorch.parallel.runner import annotations_of
from distfuse.pytorch.stand_ins.tensor import StandIn, whole
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.default_group import ensure_default_group


def adopt_job(args: TrainingArguments) -> None:
    """Gives `args` this rank's number and device, by which the Trainer decides who logs and saves.

    `TrainingArguments` has already looked for them, but knows only torchrun's variables. Under
    mpirun each rank has taken itself for the only one, and has made the first GPU current.
    """
    communicator = Communicator.instance()
    device = torch.device("cpu") if args.use_cpu else communicator.device
    is_gpu = device.type == "cuda"
    if is_gpu:
        torch.cuda.set_device(device)
    state = args.distributed_state = PartialState(cpu=args.use_cpu)
    state.device = device
    vars(args).update(_setup_devices=device, _n_gpu=int(is_gpu))
    if communicator.size() > 1:
        ensure_default_group(communicator.transport.job)
        state.distributed_type = DistributedType.MULTI_GPU if is_gpu else DistributedType.MULTI_CPU
        state.backend = state.backend or ("nccl" if is_gpu else "gloo")
        state.num_processes, state.process_index = dist.get_world_size(), dist.get_rank()
        state.local_process_index = communicator.local_rank()


class MeshAccelerator(Accelerator):  # type: ignore[misc]
    """An accelerator for which the whole mesh is one process, since its tensors are global."""

    @property
    def num_processes(self) -> int:
        return 1

    def prepare_model(self, model: nn.Module, *options: Any, **named: Any) -> nn.Module:
        return model

    def no_sync(self, model: Any) -> Any:
        # Under FSDP a gradient that waits for its sum would be whole on every rank.
        annotations = annotations_of(model)
        if annotations is None or annotations.fully_shard or not hasattr(model, "no_sync"):
            return contextlib.nullcontext()
        return model.no_sync()

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        self.unscale_gradients()
        # A parameter that was added after `parallelize` is plain, and no kernel takes both kinds.
        kinds = defaultdict[bool, list[Any]](list)
        for x in parameters:
            if x.grad is not None:
                kinds[isinstance(x, DTensor)].append(x)
        norms = [nn.utils.get_total_norm([x.grad for x in xs], norm_type) for xs in kinds.values()]
        plain = [x.full_tensor() if isinstance(x, DTensor) else x for x in norms]
        total = nn.utils.get_total_norm(plain, norm_type)
        for xs in kinds.values() if max_norm < math.inf else ():
            nn.utils.clip_grads_with_norm_(xs, max_norm, total)
        return total

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(whole, tensor, test_type=lambda x: isinstance(x, StandIn))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        data, rows = self.gather(input_data), self.gradient_state.remainder
        if not self.gradient_state.end_of_dataloader or rows <= 0:
            return data
        # The Trainer repeats a batch's loss for a full batch's samples, even in a short last one.
        return recursively_apply(lambda x: x[:rows] if x.ndim else x, data)

    def pad_across_processes(self, tensor: Any, *options: Any, **named: Any) -> Any:
        return tensor

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return tensor
