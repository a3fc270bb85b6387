"""`python -m distfuse doctor`: checks an installation, prints a report, and returns an exit status.

This module lists the checks and prints their findings. `gpu`, `kernel`, `mpi` and `collective`
define them, and `checks` runs each in a process of its own.
"""

import os
import platform
import socket
import textwrap
from collections.abc import Iterator

import torch

from distfuse.doctor import collective, gpu, kernel, mpi
from distfuse.doctor.checks import Finding, Status, examine
from distfuse.ir.errors import CommunicatorError
from distfuse.runtime.comm.bootstrap.launcher_detection import MpiLaunch, TcpLaunch, detect_launch
from distfuse.version import VERSION


def run(seconds: float) -> int:
    """Prints each finding once it is known, since a launcher may end this process at any time."""
    try:
        launch = detect_launch(os.environ)
    except CommunicatorError as error:
        _say(_shown("launcher", Finding(Status.FAILED, str(error))))
        return 1
    rank = _rank(launch)
    prefix = f"[{rank}] " if launch else ""
    if rank == 0:
        versions = f"Python {platform.python_version()}, PyTorch {torch.__version__}"
        _say(f"distfuse {VERSION}, {versions}, on {socket.gethostname()}", prefix)
    failed = []
    for name, finding in _findings(launch, rank, seconds):
        if rank == 0 or name == "collective" or finding.status in (Status.WARNING, Status.FAILED):
            _say(_shown(name, finding), prefix)
        if finding.status is Status.FAILED:
            failed.append(name)
    if failed:
        _say(f"Failed: {', '.join(failed)}.", prefix)
    elif not launch:  # a rank cannot speak for the others
        _say("Everything that distfuse needs works.")
    return 1 if failed else 0


def _findings(
    launch: MpiLaunch | TcpLaunch | None, rank: int, seconds: float
) -> Iterator[tuple[str, Finding]]:
    yield "driver", examine(gpu.DRIVER, seconds)
    yield "GPU", examine(gpu.DEVICES, seconds)
    yield "NVRTC", examine(kernel.COMPILING, seconds)
    yield "NCCL", examine(gpu.NCCL, seconds)
    under_mpirun = isinstance(launch, MpiLaunch)
    yield "MPI", (library := mpi.examine_library(under_mpirun, seconds))
    yield "kernel", examine(kernel.running(rank), seconds)
    if launch is None:
        yield "collective", collective.in_own_job(seconds)
    elif under_mpirun and library.status is Status.FAILED:  # its abort would kill every rank
        yield "collective", Finding(Status.NONE, "Not tried, since the ranks meet through MPI.")
    else:
        yield "collective", collective.in_this_job(seconds)


def _rank(launch: MpiLaunch | TcpLaunch | None) -> int:
    """This process's rank, read from the environment, since joining the job may be what fails."""
    if isinstance(launch, MpiLaunch):
        text = os.environ.get(launch.variable.replace("SIZE", "RANK"), "")
        return int(text) if text.isdecimal() else 0
    return launch.rank if launch else 0


def _shown(name: str, finding: Finding) -> str:
    head = f"{name:<11}{finding.status.value:<9}"
    lines = f"{finding.text}\n{finding.advice}".splitlines()
    wrapped = (
        part
        for line in lines
        for part in textwrap.wrap(line, 76, break_long_words=False, break_on_hyphens=False)
    )
    return head + f"\n{' ' * len(head)}".join(wrapped)


def _say(text: str, prefix: str = "") -> None:
    # In one piece, whatever other ranks write.
    print(textwrap.indent(f"{text}\n", prefix), end="", flush=True)
