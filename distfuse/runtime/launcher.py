"""Which launcher started this process, and the MPI world that goes with it."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from distfuse.ir.errors import CommunicatorError

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# mpirun's variables precede Slurm's: in an allocation, Slurm counts only mpirun's daemons.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK")
_USE_MPIRUN = "Start the job with the mpirun of mpi4py's MPI library, as launch/mpirun.sh does."


@dataclass(frozen=True, slots=True)
class Launcher:
    variable: str  # the environment variable that revealed it
    size: int | None  # how many processes it started, if it says


def detect_launcher(environ: Mapping[str, str]) -> Launcher | None:
    """The MPI launcher behind `environ`, or None if this process is the whole job."""
    launcher = _mpi_launcher(environ)
    # Scripts under mpirun often export WORLD_SIZE themselves; torchrun under srun multiplies ranks.
    torch_size = int(environ.get("WORLD_SIZE") or 1)
    if torch_size > 1 and (launcher is None or launcher.size not in (None, torch_size)):
        raise CommunicatorError(
            f"WORLD_SIZE={torch_size} shows that torchrun or a launcher like it started this "
            f"process, which distfuse does not support yet. {_USE_MPIRUN}"
        )
    return launcher


def _mpi_launcher(environ: Mapping[str, str]) -> Launcher | None:
    for variable in _SIZE_VARIABLES:
        if environ.get(variable):
            size = int(environ[variable])
            return Launcher(variable, size) if size > 1 else None
    return next((Launcher(name, None) for name in _RANK_VARIABLES if name in environ), None)


def mpi_world() -> Intracomm | None:
    """All ranks of this job, or None, without loading MPI, if this process is the whole job."""
    launcher = detect_launcher(os.environ)
    if launcher is None:
        return None
    try:
        from mpi4py import MPI  # importing it initialises MPI
    except (ImportError, RuntimeError) as error:
        raise CommunicatorError(
            f"{launcher.variable} shows that an MPI launcher started this process, but mpi4py "
            f"cannot load an MPI library ({error}). Install your system's MPI, or `mpich` by pip."
        ) from error
    if launcher.size not in (None, MPI.COMM_WORLD.size):
        raise CommunicatorError(
            f"The launcher started {launcher.size} processes ({launcher.variable}), but mpi4py, "
            f"which uses {MPI.get_vendor()[0]}, sees {MPI.COMM_WORLD.size}. {_USE_MPIRUN}"
        )
    return MPI.COMM_WORLD


def end_job(message: str) -> NoReturn:
    """Print `message` and end this process with status 1, from any thread.

    Exit handlers are skipped: they would wait for ranks that are stuck in a collective.
    """
    try:
        os.write(2, f"{message}\n".encode(errors="replace"))
        sys.stderr.flush()
        sys.stdout.flush()
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
            time.sleep(0.2)  # mpirun drops whatever it has not yet forwarded
            mpi.COMM_WORLD.Abort(1)
    finally:
        os._exit(1)


def abort_on_uncaught_error(world: Intracomm) -> None:
    """Make an uncaught error end the job, whose other ranks would wait for this one for ever."""
    print_error = sys.excepthook

    def print_and_abort(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            print_error(kind, error, traceback)
        finally:
            end_job(f"distfuse: rank {world.rank} of {world.size} failed.")

    sys.excepthook = print_and_abort
