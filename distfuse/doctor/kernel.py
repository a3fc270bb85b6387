"""The doctor's checks that a generated kernel compiles, and that it gives the right numbers."""

import functools
import os

import torch

from distfuse.codegen.source import KernelSource
from distfuse.doctor.checks import WRONG_NUMBERS, Check, Finding, Status
from distfuse.frontend.fusion_definition import FusionDefinition
from distfuse.frontend.inspect.repro import logger
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.backends.choice import backend_for

_SHAPE = (8, 1024)
_ARCH = "sm_90"  # what kernels are planned for without a GPU


def running(rank: int) -> Check:
    advice = (
        "On a GPU, see that nvidia-smi shows free memory, and update the driver if it is for an "
        "older major version of CUDA than NVRTC. On a CPU, unset DISTFUSE_BACKEND."
    )
    return Check(functools.partial(_run, rank), advice)


def _run(rank: int) -> Finding:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", rank % torch.cuda.device_count())
    x = torch.randn(_SHAPE)
    inputs = [x.to(device)]
    (result,) = _definition().execute(inputs)
    if not torch.allclose(result.cpu(), x.cos().sum(1), rtol=1e-4):
        return Finding(Status.FAILED, f"A fused reduction is wrong on {device}.", WRONG_NUMBERS)
    backend = backend_for(device).value
    return Finding(Status.OK, f"A fused reduction is right on {device}, by the {backend} backend.")


def _compile() -> Finding:
    os.environ.pop("DISTFUSE_BACKEND", None)  # a wrong one is no fault of NVRTC
    major, minor = nvrtc.version()
    text = _definition().cuda_code_for([torch.empty(_SHAPE, device="meta")])
    # Past the kernel cache, where a hit would prove nothing.
    nvrtc.compile_cubin(KernelSource("doctor", text, "", (1, 1, 1), 0), _ARCH)
    return Finding(Status.OK, f"{major}.{minor}, which compiled a kernel for {_ARCH}.")


def _definition() -> FusionDefinition:
    logger.disabled = True  # a repro script would bury the report
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.cos(fd.define_tensor(_SHAPE)), [1]))
    return fd


COMPILING = Check(
    _compile,
    "`pip check` shows packages that are missing or do not match. If a header is missing, install "
    "distfuse again.",
)
