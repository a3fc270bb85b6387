"""The doctor's checks of the driver, of the GPUs that PyTorch sees, and of its NCCL."""

import ctypes
import os
import re
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

from distfuse.doctor.checks import Check, Finding, Status
from distfuse.ir.errors import DistfuseError
from distfuse.runtime.comm.bootstrap.gpu_driver import (
    LIBRARY,
    USE_CPUS,
    count_gpus,
    load,
    require,
    wants_cpus,
)

_MEND_DRIVER = (
    "See that nvidia-smi works, and that LD_LIBRARY_PATH holds no stub or other version of "
    "libcuda. Restart the machine if its driver was updated. GPUs on an NVSwitch need "
    f"nvidia-fabricmanager. {USE_CPUS}"
)
_MEND_TORCH = "Install a CUDA build of PyTorch: https://pytorch.org/get-started/locally/."


def _driver() -> Finding:
    if wants_cpus():
        return Finding(Status.NONE, "Not needed, since CUDA_VISIBLE_DEVICES is empty.")
    library = load()
    if library is None:
        advice = "To use an NVIDIA GPU, install its driver, or give the container --gpus all."
        return Finding(Status.NONE, f"{LIBRARY} is not installed.", advice)
    count_gpus(library)
    version = ctypes.c_int()
    require(library, library.cuDriverGetVersion(ctypes.byref(version)))
    cuda = f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    module = Path("/proc/driver/nvidia/version")
    release = re.search(r"\d+(\.\d+)+", module.read_text()) if module.exists() else None
    return Finding(Status.OK, f"{release[0]}, {cuda}" if release else cuda)


def _devices() -> Finding:
    if not torch.cuda.is_available():
        return _without_devices()
    gpus = [torch.cuda.get_device_properties(k) for k in range(torch.cuda.device_count())]
    kinds = Counter(f"{x.name} (sm_{x.major}{x.minor}, {x.total_memory >> 30} GiB)" for x in gpus)
    text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if any(gpu.major < 8 for gpu in gpus):
        advice = f"GPUs must be sm_80 or newer: name only those in CUDA_VISIBLE_DEVICES. {USE_CPUS}"
        return Finding(Status.FAILED, text, advice)
    return Finding(Status.OK, text)


def _without_devices() -> Finding:
    try:
        library = None if wants_cpus() else load()
        count = count_gpus(library) if library else 0
    except (OSError, DistfuseError):
        return Finding(Status.NONE, "The driver does not start.")
    if count == 0:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        mask = "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}"
        return Finding(Status.NONE, f"No GPU is visible{mask}, so fusions run on the CPU.")
    text = f"The driver sees {count}, but PyTorch {torch.__version__} sees none."
    advice = (
        f"It is built for CUDA {torch.version.cuda}. If the driver is for an older major version, "
        "update the driver, or install a PyTorch build for that version."
        if torch.version.cuda
        else _MEND_TORCH
    )
    return Finding(Status.FAILED, text, f"{advice} {USE_CPUS}")


def _nccl() -> Finding:
    if dist.is_nccl_available():
        return Finding(Status.OK, ".".join(map(str, torch.cuda.nccl.version())))
    if torch.cuda.is_available():
        return Finding(Status.FAILED, "This PyTorch build lacks it.", _MEND_TORCH)
    return Finding(Status.NONE, "This PyTorch build lacks it. CPUs use Gloo.")


DRIVER = Check(_driver, _MEND_DRIVER)
DEVICES = Check(_devices, _MEND_DRIVER)
NCCL = Check(_nccl, f"See that LD_LIBRARY_PATH holds no other libnccl. {_MEND_TORCH}")
