#!/usr/bin/env bash
# Start the ranks of a job on this host, with Open MPI or MPICH:
#
#     launch/mpirun.sh -np 4 python examples/transformer_block.py
#
# MPIRUN names the launcher; by default it is the one that matches mpi4py in the job's Python (the
# program if that is a Python, else PYTHON, else python3). Variables already set are left alone.
set -euo pipefail

if [[ $# -lt 3 || ! $1 =~ ^-np?$ || ! $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 -np RANKS PROGRAM [ARGUMENT...]" >&2
    exit 2
fi
ranks=$2
shift 2

matching_mpirun() {
    "$1" - <<'PYTHON'
import os, shutil, sys, sysconfig

import mpi4py

mpi4py.rc.initialize = False
try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    sys.exit(f"{error}\nmpi4py found no MPI library. Install your system's, or `mpich` by pip.")

# A wheel or conda puts its launcher beside Python; Debian names each vendor's by a suffix.
beside_python = os.path.join(sysconfig.get_path("scripts"), "mpirun")
by_vendor = "mpirun." + MPI.get_vendor()[0].lower().replace(" ", "")
found = shutil.which(beside_python) or shutil.which(by_vendor) or shutil.which("mpirun")
print(found or sys.exit("Found no mpirun. Put it on PATH, or name it in MPIRUN."))
PYTHON
}

default() {
    [[ -n ${!1:-} ]] || export "$1=$2"
}

python=${PYTHON:-python3}
[[ ${1##*/} == python* ]] && python=$1
mpirun=${MPIRUN:-$(matching_mpirun "$python")}

cores=$(nproc)
default OMP_NUM_THREADS $((cores > ranks ? cores / ranks : 1))

# MPI only introduces the ranks to each other, so shared memory is all the transport it needs.
default UCX_TLS self,sm
options=()
case $("$mpirun" --version 2>&1) in
*"Open MPI"* | *OpenRTE*)
    default OMPI_MCA_pml ob1
    default OMPI_MCA_btl self,vader
    default OMPI_MCA_btl_vader_single_copy_mechanism none # containers forbid it
    default OMPI_MCA_oob_tcp_if_include lo
    options=(--oversubscribe --bind-to none)
    [[ $EUID -eq 0 ]] && options+=(--allow-run-as-root)
    ;;
*HYDRA*)
    options=(-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1)
    ;;
esac

# Open MPI puts its own folder first on PATH, where it would find the system's Python, not ours.
program=$(command -v "$1" || echo "$1")
exec "$mpirun" "${options[@]}" -np "$ranks" "$program" "${@:2}"
