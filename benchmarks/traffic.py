"""Counts the collectives, bytes sent, GPU launches and memory in one step of a sharded program."""

import contextlib
import inspect
import itertools
import json
import math
import tempfile
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import distfuse as df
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
COALESCED = {"all_gather_coalesced": "all_gather", "reduce_scatter_coalesced": "reduce_scatter"}
# PyTorch's operators. Those of c10d whose result comes first have their operand second.
OPERATORS = {
    "c10d::_allgather_base_": "all_gather",
    "c10d::_reduce_scatter_base_": "reduce_scatter",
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
    nccl_kernels: int


def watch(step: Callable[[], object], device: torch.device, ranks: int) -> Traffic:
    """Counts PyTorch's collectives through the profiler, and distfuse's by patching its groups."""
    # The profiler does not record the type of this one's operand.
    with (
        group_calls() as operands,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy,
    ):
        events = traced(step, device, record_shapes=True)
    operands += (("all_reduce", call.args[0].nbytes) for call in spy.call_args_list)
    operands += operator_calls(events)
    launches = [event["name"] for event in events if event.get("cat") in DEVICE_WORK]
    return Traffic(
        len(operands),
        round(sum(SENT[kind](ranks) * nbytes for kind, nbytes in operands)),
        len(launches),
        sum(name.startswith("nccl") for name in launches),
    )


def peak_growth(step: Callable[[], object], device: torch.device) -> int:
    """Returns the most bytes that PyTorch's allocator holds during the step, beyond its start."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    events = [x for x in traced(step, device, profile_memory=True) if x["name"] == "[memory]"]
    changes = (event["args"]["Bytes"] for event in sorted(events, key=lambda x: x["ts"]))
    return max(itertools.accumulate(changes, initial=0))


def traced(step: Callable[[], object], device: torch.device, **options: Any) -> list[Event]:
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with profile(activities=activities, **options) as profiler:
        step()
        if on_gpu:
            torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events: list[Event] = json.loads(path.read_text())["traceEvents"]
    return events


@contextlib.contextmanager
def group_calls() -> Iterator[list[tuple[str, int]]]:
    """Collects the kind and the operands' bytes of each call that distfuse makes of a backend."""
    calls: list[tuple[str, int]] = []

    def counting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: TorchGroup, *args: Any, **kwargs: Any) -> Any:
            sent = [x for x in args if isinstance(x, torch.Tensor)][-1:]
            if name == "exchange" or name in COALESCED:
                sent = args[1] if name in COALESCED else [x for x, _ in args[0]]
            calls.append((COALESCED.get(name, name), sum(x.nbytes for x in sent)))
            return method(group, *args, **kwargs)

        return call

    counted = {name: counting(name, getattr(TorchGroup, name)) for name in SENT | COALESCED}
    with mock.patch.multiple(TorchGroup, **counted):
        yield calls


@contextlib.contextmanager
def counting_bytes(kind: type) -> Iterator[dict[tuple[int, tuple[int, ...]], Fraction]]:
    """Adds up what host programs send through groups of this class, by rank and group.

    It leaves out the few bytes with which ranks check that their replicas agree.
    """
    totals, state = defaultdict[Any, Fraction](Fraction), threading.local()

    def counting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            files = (x.f_code.co_filename for x, _ in traceback.walk_stack(inspect.currentframe()))
            if vars(state).get("is_inside") or "<distfuse host program>" not in files:
                return method(group, *args, **kwargs)
            sent = [x for x in args if isinstance(x, torch.Tensor)][-1:]
            if name == "exchange" or name in COALESCED:
                sent = args[1] if name in COALESCED else [x for x, _ in args[0]]
            share: Any = SENT[COALESCED.get(name, name)]
            key = df.Communicator.instance().rank(), group.group_ranks
            totals[key] += share(Fraction(len(group.group_ranks))) * sum(x.nbytes for x in sent)
            with mock.patch.object(state, "is_inside", True, create=True):
                return method(group, *args, **kwargs)

        return call

    methods = {name: counting(name, getattr(kind, name)) for name in SENT | COALESCED}
    with mock.patch.multiple(kind, **methods):
        yield totals


def operator_calls(events: list[Event]) -> Iterator[tuple[str, int]]:
    """Yields the same for the collectives of DTensor and FSDP2. Nested ops count once."""
    end = -math.inf
    for event in sorted((e for e in events if e.get("cat") == "cpu_op"), key=lambda e: e["ts"]):
        if event["name"] in OPERATORS and event["ts"] >= end:
            end, k = event["ts"] + event["dur"], int(event["name"].startswith("c10d"))
            shape, dtype = event["args"]["Input Dims"][k], event["args"]["Input type"][k]
            yield OPERATORS[event["name"]], math.prod(shape) * ITEMSIZES[dtype]
