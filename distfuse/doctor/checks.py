"""Runs one of the doctor's checks in a forked process, and returns its `Finding`.

A library that crashes or hangs then takes only the fork with it. A fork need not import PyTorch
again, and it can use CUDA and MPI because its parent never does.
"""

from __future__ import annotations

import ctypes
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

from distfuse.ir.errors import DistfuseError

WRONG_NUMBERS = "Try another GPU or host. If that does the same, report it with this output."

_LAUNCHER_VARIABLES = (
    *("OMPI_", "PRTE_", "PMI_", "PMIX_", "HYDRA_", "MPI_LOCAL"),
    *("SLURM_", "TORCHELASTIC_"),
)


class Status(Enum):
    OK = "ok"
    NONE = "none"  # absent, and not needed
    WARNING = "warning"  # faulty, but not needed
    FAILED = "FAILED"


@dataclass(frozen=True, slots=True)
class Finding:
    status: Status
    text: str
    advice: str = ""


@dataclass(frozen=True, slots=True)
class Check:
    probe: Callable[[], Finding]
    advice: str  # for when the probe raises, crashes or hangs


def examine(check: Check, seconds: float) -> Finding:
    return examine_together([check], seconds)


def examine_together(checks: list[Check], seconds: float) -> Finding:
    """Runs checks at once. Returns the earliest failure, or else the first check's finding."""
    deadline = time.monotonic() + seconds
    running = dict(_fork(check, seconds) for check in checks)
    pipes, findings = dict(zip(running, checks)), {}
    try:
        while running:
            ready = wait(list(running), deadline - time.monotonic())
            pipe = next(pipe for pipe in running if pipe in ready or not ready)
            advice = pipes[pipe].advice
            if not ready:
                return Finding(Status.FAILED, f"No answer in {seconds:g} s (--timeout).", advice)
            findings[pipe] = _outcome(pipe, running.pop(pipe), advice)
            if findings[pipe].status is Status.FAILED:
                return findings[pipe]
        return findings[next(iter(pipes))]
    finally:
        for pid in running.values():
            os.kill(pid, signal.SIGKILL)  # not awaited: one that is stuck in a driver cannot die
        for pipe in pipes:
            pipe.close()


def leave_job() -> None:
    """Hides the launcher from a probe, which would otherwise take this rank's place in its job."""
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]


def _fork(check: Check, seconds: float) -> tuple[Connection, int]:
    reader, writer = Pipe(duplex=False)
    with writer:
        return reader, os.fork() or _answer(check, writer, seconds)


def _answer(check: Check, pipe: Connection, seconds: float) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(seconds) + 5)  # in case the parent is killed first
        try:
            finding = check.probe()
        except Exception as error:
            kind = "" if isinstance(error, DistfuseError) else f"{type(error).__name__}: "
            finding = Finding(Status.FAILED, f"{kind}{error}", check.advice)
        pipe.send(finding)
        if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_finalized():
            # MPICH signs off in a C exit handler. Without that, its mpirun kills the other ranks
            # once this one ends, and may lose their reports and their status.
            ctypes.CDLL(None).exit(1)
    finally:
        os._exit(1)


def _outcome(pipe: Connection, pid: int, advice: str) -> Finding:
    try:
        finding: Finding | None = pipe.recv()
    except EOFError:
        finding = None
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
    return finding or Finding(Status.FAILED, f"Ended with {how}; any message is above.", advice)
