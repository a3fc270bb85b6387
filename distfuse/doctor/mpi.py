"""The doctor's check of mpi4py's library, and of the mpirun that would start it."""

import functools
import os
import shutil
import subprocess
from dataclasses import replace

from distfuse.doctor.checks import Check, Finding, Status, examine, leave_job

_INSTALL = "Install your system's MPI, or run `pip install mpich`."
_MEND = (
    "Look for a wrong MPI4PY_LIBMPI or LD_LIBRARY_PATH, or wrong UCX_, FI_ or MPIR_ variables. "
    "`pip install mpi4py mpich` brings a library and an mpirun that match."
)
# One process needs no network and no daemon.
_ALONE = {"UCX_TLS": "self,sm", "OMPI_MCA_btl": "self", "OMPI_MCA_ess_singleton_isolated": "1"}


def examine_library(under_mpirun: bool, seconds: float) -> Finding:
    finding = examine(Check(functools.partial(_start_alone, under_mpirun), _MEND), seconds)
    if finding.status is Status.OK:
        return finding
    if under_mpirun:
        return replace(finding, status=Status.FAILED)
    status = Status.NONE if finding.status is Status.NONE else Status.WARNING
    return Finding(status, finding.text, f"{finding.advice} torchrun and srun need no MPI.")


def _start_alone(under_mpirun: bool) -> Finding:
    leave_job()
    os.environ.update(_ALONE | dict(os.environ))
    import mpi4py

    mpi4py.rc.initialize = False
    try:
        from mpi4py import MPI
    except RuntimeError:
        if os.environ.get("MPI4PY_LIBMPI"):  # then the reason is worth reading
            raise
        return Finding(Status.NONE, "mpi4py finds no MPI library.", _INSTALL)
    MPI.Init_thread()
    MPI.Finalize()
    vendor, version = MPI.get_vendor()
    text = f"{vendor} {'.'.join(map(str, version))}, through mpi4py {mpi4py.__version__}."
    # Under mpirun, joining the job tests the one that really started it.
    return Finding(Status.OK, text) if under_mpirun else _with_mpirun(vendor, text)


def _with_mpirun(vendor: str, text: str) -> Finding:
    advice = f"Put the mpirun of {vendor} first on PATH. pip and conda put theirs beside Python."
    mpirun = shutil.which("mpirun")
    if mpirun is None:
        return Finding(Status.WARNING, f"{text} There is no mpirun on PATH.", advice)
    banner = subprocess.run(
        [mpirun, "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=True
    ).stdout
    if (b"Open MPI" in banner or b"OpenRTE" in banner) != (vendor == "Open MPI"):
        return Finding(Status.WARNING, f"{text} But {mpirun} belongs to another MPI.", advice)
    return Finding(Status.OK, text)
