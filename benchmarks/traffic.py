"""Counts the collectives, bytes sent and GPU launches in one step of a sharded program."""

import contextlib
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from distfuse.runtime.comm.torch_group import TorchGroup

# The bytes that a rank sends in a ring collective of n ranks, for each byte of its operand.
SENT = {
    "all_gather": lambda n: n - 1,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_to_all": lambda n: (n - 1) / n,
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "broadcast": lambda n: 1,
    "reduce": lambda n: 1,
    "exchange": lambda n: 1,
}
FUNCTIONAL = {
    "_c10d_functional::all_gather_into_tensor": "all_gather",
    "_c10d_functional::all_gather_into_tensor_out": "all_gather",
    "_c10d_functional::reduce_scatter_tensor": "reduce_scatter",
    "_c10d_functional::reduce_scatter_tensor_out": "reduce_scatter",
    "_c10d_functional::all_to_all_single": "all_to_all",
    "_c10d_functional::all_reduce": "all_reduce",
    "_c10d_functional::all_reduce_": "all_reduce",
}
ITEMSIZES = {"float": 4, "c10::BFloat16": 2}
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")

Event = dict[str, Any]


@dataclass(frozen=True)
class Traffic:
    collectives: int
    bytes_sent: int
    launches: int  # of kernels and copies on the GPU, NCCL's among them


def watch(step: Callable[[], object], device: torch.device, ranks: int) -> Traffic:
    """Counts DTensor's collectives through the profiler, and distfuse's by patching its groups."""
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with group_calls() as operands, profile(activities=activities, record_shapes=True) as profiler:
        step()
        if on_gpu:
            torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_text())["traceEvents"]
    operands += functional_calls(events)
    return Traffic(
        len(operands),
        round(sum(SENT[kind](ranks) * nbytes for kind, nbytes in operands)),
        sum(event.get("cat") in DEVICE_WORK for event in events),
    )


@contextlib.contextmanager
def group_calls() -> Iterator[list[tuple[str, int]]]:
    """Collects the kind and the operand's bytes of each collective that distfuse starts."""
    calls: list[tuple[str, int]] = []

    def counting(kind: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: TorchGroup, *args: Any, **kwargs: Any) -> Any:
            tensors = [x for x in args if isinstance(x, torch.Tensor)]
            sent = [x for x, _ in args[0]] if kind == "exchange" else tensors[-1:]
            calls.append((kind, sum(x.nbytes for x in sent)))
            return method(group, *args, **kwargs)

        return call

    counted = {kind: counting(kind, getattr(TorchGroup, kind)) for kind in SENT}
    with mock.patch.multiple(TorchGroup, **counted):
        yield calls


def functional_calls(events: list[Event]) -> Iterator[tuple[str, int]]:
    """Yields the same for PyTorch's functional collectives. Nested ops count once."""
    end = -math.inf
    for event in sorted((e for e in events if e.get("cat") == "cpu_op"), key=lambda e: e["ts"]):
        if event["name"] in FUNCTIONAL and event["ts"] >= end:
            end = event["ts"] + event["dur"]
            shape, dtype = event["args"]["Input Dims"][0], event["args"]["Input type"][0]
            yield FUNCTIONAL[event["name"]], math.prod(shape) * ITEMSIZES[dtype]
