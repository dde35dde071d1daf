#!/bin/bash
# sbatch examples/slurm.sh sft --model MODEL --data DATA --output-dir SHARED_FOLDER
# Submit the same line again to continue the run.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
set -eu

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
PID_FILE=$(mktemp)
export FIRST_NODE PID_FILE
trap 'rm -f "$PID_FILE"' EXIT

# Ten minutes before the limit, or on `scancel --batch --signal=USR1`, all ranks save and stop. The signal goes to
# this node's ranks and not to torchrun, which would kill them 30 s later.
trap 'pkill -TERM -P "$(cat "$PID_FILE")" || true' USR1

srun --kill-on-bad-exit=1 bash -c '
    if [ "$SLURM_NODEID" = 0 ]; then echo $$ > "$PID_FILE"; fi
    exec torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" --nproc-per-node gpu \
        --master-addr "$FIRST_NODE" --master-port $((20000 + SLURM_JOB_ID % 10000)) -m packtrain "$@" --resume
' torchrun "$@" &
job=$!

# A trapped signal ends a wait early.
while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done
wait "$job"
