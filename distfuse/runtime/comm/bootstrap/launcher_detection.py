"""Reads from the environment which launcher started this process, and can make it end the job.

`detect_launch` gives an `MpiLaunch` or a `TcpLaunch`, from which `rendezvous` finds the other
ranks. `end_job` is the one way in which a rank aborts.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from distfuse.ir.errors import CommunicatorError

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

LOOPBACK = "127.0.0.1"

_HYDRA = "MPI_LOCALNRANKS"  # set by the mpirun of MPICH and its relatives
_SLURM_PORTS = range(20000, 29000)  # below the ephemeral ports, and PyTorch's usual ones
_USE_MPIRUN = (
    "Start the job with the mpirun of mpi4py's MPI library, "
    "which `python -m distfuse doctor` names."
)

# `end_job` tells each of these its message, before it prints it.
abort_listeners: list[Callable[[str], object]] = []


@dataclass(frozen=True, slots=True)
class MpiLaunch:
    """The ranks find each other through MPI."""

    variable: str  # the environment variable that revealed the launcher
    size: int | None  # how many processes it started, if it says


@dataclass(frozen=True, slots=True)
class TcpLaunch:
    """The ranks know their numbers, and find each other at an address."""

    rank: int
    size: int
    host: str
    port: int
    name: str = ""  # tells the job from others that were given the same address
    launcher_listens: bool = False  # otherwise rank 0 must


def started_by_launcher(environ: Mapping[str, str]) -> bool:
    """Whether this process is one of several, even if `environ` is too faulty to find the rest."""
    try:
        return detect_launch(environ) is not None
    except CommunicatorError:
        return True


def detect_launch(environ: Mapping[str, str]) -> MpiLaunch | TcpLaunch | None:
    """How to find the other ranks, or None if this process is the whole job.

    Launchers nest, and pass on each other's variables, so the innermost must be picked out.
    """
    world_size = _number(environ, "WORLD_SIZE") or 1
    tasks = _number(environ, "SLURM_STEP_NUM_TASKS")
    mpi = _mpi_launch(environ, tasks)
    launch: MpiLaunch | TcpLaunch | None
    if "TORCHELASTIC_RUN_ID" in environ:
        launch = _torch_launch(environ, world_size) if world_size > 1 else None
    elif mpi is not None and (mpi.size is None or mpi.size >= world_size):
        launch = mpi  # scripts under mpirun often export WORLD_SIZE themselves
    elif world_size > 1 and ("RANK" in environ or world_size != tasks):
        launch = _torch_launch(environ, world_size)
    else:
        launch = _slurm_launch(environ, tasks) if tasks is not None and tasks > 1 else None
    return None if launch is None or launch.size == 1 else launch


def _mpi_launch(environ: Mapping[str, str], slurm_tasks: int | None) -> MpiLaunch | None:
    if size := _number(environ, "OMPI_COMM_WORLD_SIZE"):
        return MpiLaunch("OMPI_COMM_WORLD_SIZE", size)
    # srun offers PMI or PMIx too, but often not the one that mpi4py's library speaks.
    size = _number(environ, "PMI_SIZE")
    if size and (_HYDRA in environ or size != slurm_tasks):
        return MpiLaunch("PMI_SIZE", size)
    ranks = [name for name in ("PMIX_RANK", "PMI_RANK") if name in environ]
    return MpiLaunch(ranks[0], None) if ranks and slurm_tasks is None else None


def _torch_launch(environ: Mapping[str, str], size: int) -> TcpLaunch:
    rank, host = _number(environ, "RANK"), environ.get("MASTER_ADDR")
    port = _number(environ, "MASTER_PORT", range(1, 65536))
    if rank is None or not host or port is None:
        missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not environ.get(name)]
        raise CommunicatorError(
            f"WORLD_SIZE={size} makes this process one of several, but without "
            f"{' and '.join(missing)} it cannot find the others. Set what is missing, or use "
            "torchrun or mpirun."
        )
    if rank >= size:
        raise CommunicatorError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {size}.")
    agent_listens = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return TcpLaunch(rank, size, host, port, launcher_listens=agent_listens)


def _slurm_launch(environ: Mapping[str, str], size: int) -> TcpLaunch:
    rank = _number(environ, "SLURM_PROCID", range(size))
    host = environ.get("MASTER_ADDR") or _first_slurm_host(environ)
    if rank is None or not host:
        raise CommunicatorError(
            f"SLURM_STEP_NUM_TASKS={size} shows that srun started this process, but SLURM_PROCID "
            "or SLURM_STEP_NODELIST is not set. Let srun's variables through to the program."
        )
    step = f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    port = _number(environ, "MASTER_PORT", range(1, 65536))
    port = port or _SLURM_PORTS[zlib.crc32(step.encode()) % len(_SLURM_PORTS)]
    return TcpLaunch(rank, size, host, port, name=step)


def _first_slurm_host(environ: Mapping[str, str]) -> str:
    if environ.get("SLURM_STEP_NUM_NODES") == "1":
        return LOOPBACK
    # As in "rack[1-2]-gpu[07,09-12],login".
    hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environ.get("SLURM_STEP_NODELIST", ""))
    return hosts.partition(",")[0]


def _number(environ: Mapping[str, str], name: str, valid: range = range(2**31)) -> int | None:
    text = environ.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) not in valid:
        raise CommunicatorError(
            f"{name} is {text!r}, but must be a whole number from {valid[0]} to {valid[-1]}."
        )
    return int(text)


def mpi_world() -> Intracomm | None:
    """All ranks of this job, or None, without loading MPI, if mpirun did not start several."""
    launch = detect_launch(os.environ)
    if not isinstance(launch, MpiLaunch):
        return None
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:  # importing it would initialise MPI too early
            mpi4py.rc(initialize=False, finalize=mpi4py.rc.finalize is not False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CommunicatorError(
            f"{launch.variable} shows that an MPI launcher started this process, but mpi4py "
            f"cannot load an MPI library ({error}). Install your system's MPI, or `mpich` by pip."
        ) from error
    world, library = MPI.COMM_WORLD, f"mpi4py, which uses {MPI.get_vendor()[0]},"
    if not MPI.Is_initialized():
        build = MPI.Get_library_version().lower()
        # Such an MPICH would abort, without naming the cause.
        if launch.variable.startswith("OMPI") and build.startswith("mpich") and "pmix" not in build:
            raise CommunicatorError(
                f"Open MPI's mpirun started this process, but {library} cannot talk to it. "
                f"{_USE_MPIRUN}"
            )
        if threading.current_thread() is not threading.main_thread():
            raise CommunicatorError(
                "distfuse was first used on another thread than the main one, but the thread that "
                "initialises MPI must also finalise it. Call Communicator.instance() on the main "
                "thread first."
            )
        MPI.Init_thread()
    if not _may_call_mpi(MPI):
        raise CommunicatorError(
            "MPI was initialised without MPI_THREAD_MULTIPLE, so this thread may not call it. Call "
            "Communicator.instance() on the thread that initialised MPI first."
        )
    if launch.size is None and (rank := _number(os.environ, launch.variable)) != world.rank:
        raise CommunicatorError(
            f"The launcher started this process as rank {rank} ({launch.variable}), but {library} "
            f"takes it for rank {world.rank} of {world.size}. {_USE_MPIRUN}"
        )
    if launch.size not in (None, world.size):
        raise CommunicatorError(
            f"The launcher started {launch.size} processes ({launch.variable}), but {library} "
            f"sees {world.size}. {_USE_MPIRUN}"
        )
    return world


def _may_call_mpi(mpi: ModuleType) -> bool:
    """Whether this thread may call MPI. The two queries are allowed at any thread level."""
    return bool(mpi.Query_thread() == mpi.THREAD_MULTIPLE or mpi.Is_thread_main())


def end_job(message: str, status: int = 1) -> NoReturn:
    """Print `message` and end this process, from any thread, so that its launcher ends the rest.

    Exit handlers are skipped: they would wait for ranks that are stuck in a collective.
    """
    try:
        for listener in abort_listeners:
            with contextlib.suppress(Exception):
                listener(message)
        os.write(2, f"{message}\n".encode(errors="replace"))  # sys.stderr may be redirected
        for stream in (sys.stderr, sys.stdout):
            with contextlib.suppress(Exception):
                stream.flush()
        _alert_mpirun(status)
    finally:
        os._exit(status)


def _alert_mpirun(status: int) -> None:
    time.sleep(0.2)  # mpirun drops whatever it has not yet forwarded
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() and _may_call_mpi(mpi):
        if mpi.COMM_WORLD.size > 1:
            mpi.COMM_WORLD.Abort(status)
    elif _HYDRA in os.environ:
        # Without MPI_Abort, Hydra heeds a fatal signal but no exit status.
        os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGKILL)
