#!/bin/bash
#SBATCH --array=0-7
#SBATCH --gpus=1
# sbatch slurm-array.sh /shared/kernel-remote benchmarks/
set -euo pipefail
remote=$1

# On the node's own disk: the shared file system gets two files a task, not thousands.
CACHECTL_ROOT=$(mktemp -d)
export CACHECTL_ROOT
trap 'rm -rf "$CACHECTL_ROOT"' EXIT

cachectl seed "$remote" --optional
cachectl warmup "$2" --shard "$SLURM_ARRAY_TASK_ID" --total-shards "$SLURM_ARRAY_TASK_COUNT"
cachectl push "$remote"
