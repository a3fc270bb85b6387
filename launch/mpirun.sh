#!/usr/bin/env bash
# Start the ranks of a job with Open MPI or MPICH. On this host, or spread evenly over MPIRUN_HOSTS:
#
#     launch/mpirun.sh -np 4 python examples/transformer_block.py
#     MPIRUN_HOSTS=node1,node2 launch/mpirun.sh -np 16 python train.py
#
# MPIRUN names the launcher; by default it is the one that matches mpi4py in the job's Python. Its
# own options go in MPIRUN_OPTIONS. Variables already set are left alone.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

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

mpirun=${MPIRUN:-$(matching_mpirun "$python")}

IFS=, read -ra hosts <<<"${MPIRUN_HOSTS:-}"
per_host=$ranks
if ((${#hosts[@]})); then
    per_host=$(((ranks + ${#hosts[@]} - 1) / ${#hosts[@]}))
    slots=$(IFS=, && echo "${hosts[*]/%/:$per_host}")
else
    # MPI only introduces the ranks to each other, so shared memory is all the transport it needs.
    default UCX_TLS self,sm
fi
share_cores "$per_host"

options=()
case $("$mpirun" --version 2>&1) in
*"Open MPI"* | *OpenRTE*)
    options=(--oversubscribe --bind-to none)
    [[ $EUID -eq 0 ]] && options+=(--allow-run-as-root)
    default OMPI_MCA_btl_vader_single_copy_mechanism none # containers forbid it
    if ((${#hosts[@]})); then
        options+=(--host "$slots")
        # Open MPI passes other hosts only the variables that it is told to.
        passed='^(DISTFUSE_|NCCL_|GLOO_|TORCH_|MASTER_|OMP_|PYTHONPATH$|LD_LIBRARY_PATH$)'
        for name in $(compgen -e | grep -E "$passed"); do
            options+=(-x "$name")
        done
    else
        default OMPI_MCA_pml ob1
        default OMPI_MCA_btl self,vader
        default OMPI_MCA_oob_tcp_if_include lo
    fi
    ;;
*HYDRA*)
    if ((${#hosts[@]})); then
        options=(-hosts "$slots")
    else
        options=(-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1)
    fi
    ;;
*)
    if ((${#hosts[@]})); then
        echo "$mpirun is not Open MPI's or MPICH's: name its hosts in MPIRUN_OPTIONS instead." >&2
        exit 2
    fi
    ;;
esac
read -ra extra <<<"${MPIRUN_OPTIONS:-}"

exec "$mpirun" "${options[@]}" "${extra[@]}" -np "$ranks" "${command[@]}"
