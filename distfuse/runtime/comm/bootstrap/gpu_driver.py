"""Asks the CUDA driver directly, to tell a host without GPUs from one whose GPUs do not work.

Joining a job uses it to refuse the latter, and `doctor` to explain why.
"""

from __future__ import annotations

import ctypes
import os

import torch

from distfuse.ir.errors import CommunicatorError, DistfuseError

LIBRARY = "libcuda.so.1"
USE_CPUS = "To run on CPUs instead, set CUDA_VISIBLE_DEVICES= (empty)."

_STUB_LIBRARY, _NO_DEVICE = 34, 100  # of CUresult. A toolkit installs the stub on any host


def usable_gpus() -> int:
    """How many GPUs PyTorch can use. If there are some that it cannot, that is an error."""
    if torch.cuda.is_available():
        return torch.cuda.device_count()
    if wants_cpus():
        return 0
    try:
        library = load()
        if library is None or library.cuInit(0) == _STUB_LIBRARY:
            count = torch.cuda.device_count()  # which NVML answers without this library
        else:
            count = count_gpus(library)
    except (OSError, DistfuseError) as error:
        problem = f"This host has a CUDA driver, but it does not start. {error}"
    else:
        if count == 0:
            return 0
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
        problem = (
            f"This host has {count} GPU{'s' * (count > 1)}, but PyTorch {torch.__version__}, which "
            f"is built for {build}, can use none."
        )
    raise CommunicatorError(f"{problem} `python -m distfuse doctor` says more. {USE_CPUS}")


def wants_cpus() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") == ""


def load() -> ctypes.CDLL | None:
    """Directly, so that a fault of PyTorch or of cuda-bindings is not taken for the driver's."""
    try:
        return ctypes.CDLL(LIBRARY)
    except OSError as error:
        if str(error).startswith(f"{LIBRARY}: cannot open shared object file"):
            return None
        raise


def count_gpus(library: ctypes.CDLL) -> int:
    count = ctypes.c_int()
    if (result := library.cuInit(0)) != _NO_DEVICE:
        require(library, result or library.cuDeviceGetCount(ctypes.byref(count)))
    return count.value


def require(library: ctypes.CDLL, result: int) -> None:
    if result:
        name = ctypes.c_char_p()
        library.cuGetErrorName(result, ctypes.byref(name))
        raise DistfuseError(f"It fails with {(name.value or b'error').decode()} ({result}).")
