#!/usr/bin/env bash
# Train on several hosts. Run the same line on each:
#
#     distributed/torchrun.sh FIRST_HOST HOSTS --scene data/rubble --out runs/rubble --batch 4
#
# RANKS_PER_HOST (default: one for each GPU), PORT and RESTARTS may be set. After a failure the
# ranks start again from the last checkpoint, and so does a second run of the line.
set -euo pipefail
if [ $# -lt 3 ]; then
  echo "usage: $0 FIRST_HOST HOSTS TRAINING_FLAGS..." >&2
  exit 2
fi
first_host=$1 hosts=$2
shift 2

exec torchrun --nnodes "$hosts" --nproc-per-node "${RANKS_PER_HOST:-gpu}" \
  --rdzv-backend c10d --rdzv-endpoint "$first_host:${PORT:-29400}" \
  --rdzv-id "${SLURM_JOB_ID:-splatkit}" --max-restarts "${RESTARTS:-3}" \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2 \
  -m splatkit train --resume "$@"
