"""Checks the `device` that a user passes to `execute` or `explain`, and asks a GPU's bandwidth."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch

from distfuse.ir.errors import ArgumentError

Device: TypeAlias = int | str | torch.device


def checked_device(device: Device | None) -> torch.device | None:
    """Returns the CPU, or an existing GPU with its index. An int names a GPU."""
    if device is None:
        return None
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f"device: expected the CPU or one of {torch.cuda.device_count()} CUDA devices, "
            f"but got {device}."
        )
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


def peak_bandwidth_gbs(gpu: torch.device) -> float:
    """The nominal memory bandwidth: two transfers per clock cycle, each as wide as the bus."""
    properties: Any = torch.cuda.get_device_properties(gpu)
    return float(2 * properties.memory_clock_rate * 1e3 * properties.memory_bus_width / 8 / 1e9)
