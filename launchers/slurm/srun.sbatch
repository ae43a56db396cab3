#!/bin/bash
# Trains with one Slurm task for each GPU, once every task has passed.
#   sbatch srun.sbatch train.py [its arguments]
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --exclusive
set -euo pipefail

# preflight needs neither. It uses them because the training does, and so tests that very address.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 8000))

# The single quotes matter: the ranks differ from task to task, and here they are all 0.
srun --kill-on-bad-exit bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    exec python -m preflight run -- python "$@"' task "$@"
