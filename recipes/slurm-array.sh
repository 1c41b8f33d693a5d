#!/bin/bash
#SBATCH --array=0-7
#SBATCH --gpus=1
# sbatch slurm-array.sh /shared/kernel-remote benchmarks/
set -euo pipefail

# On the node's own disk: the shared file system gets three files a task, not thousands.
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT

CACHECTL_REMOTE=$1 CACHECTL_PUSH=1 cachectl warmup "$2" --root "$root" \
    --shard "$SLURM_ARRAY_TASK_ID" --total-shards "$SLURM_ARRAY_TASK_COUNT"
