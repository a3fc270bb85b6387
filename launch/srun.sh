#!/usr/bin/env bash
# Start the ranks of a job with Slurm, in an allocation or from a batch script:
#
#     launch/srun.sh -np 16 python train.py
#     sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 \
#         --wrap 'launch/srun.sh -np 16 python train.py'
#
# srun's own options go in SRUN_OPTIONS.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Some versions of srun do not inherit this from the allocation.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
    default SRUN_CPUS_PER_TASK "$SLURM_CPUS_PER_TASK"
fi
default OMP_NUM_THREADS "${SLURM_CPUS_PER_TASK:-1}"
read -ra extra <<<"${SRUN_OPTIONS:-}"

exec srun --ntasks "$ranks" --kill-on-bad-exit=1 "${extra[@]}" "${command[@]}"
