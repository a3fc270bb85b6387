#!/usr/bin/env bash
# Start the ranks of a job with torchrun. On this host alone:
#
#     launch/torchrun.sh -np 4 python examples/transformer_block.py
#
# On several, run this on each of them, with -np as the ranks per host:
#
#     NNODES=2 NODE_RANK=0 MASTER_ADDR=first-host launch/torchrun.sh -np 8 python train.py
#
# MASTER_PORT (29500) must be free on the first host. torchrun's own options go in TORCHRUN_OPTIONS.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

options=(--nnodes "${NNODES:-1}" --nproc-per-node "$ranks")
if [[ ${NNODES:-1} == 1 ]]; then
    # Port 0 is any free one, so jobs on one host cannot collide.
    options+=(--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --rdzv-conf is_host=1)
    options+=(--local-addr 127.0.0.1)
else
    options+=(--node-rank "${NODE_RANK:?must number this host, from 0}")
    options+=(--master-addr "${MASTER_ADDR:?must name the host whose NODE_RANK is 0}")
    options+=(--master-port "${MASTER_PORT:-29500}")
fi
read -ra extra <<<"${TORCHRUN_OPTIONS:-}"

share_cores "$ranks"
exec "$python" -m torch.distributed.run "${options[@]}" "${extra[@]}" --no-python -- "${command[@]}"
