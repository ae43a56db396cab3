#!/bin/bash
# Checks some nodes and does nothing else. One task on each node tests all of that node's GPUs.
#   sbatch --nodes=16 check.sbatch [preflight's options]
#SBATCH --job-name=preflight
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --time=15

srun python -m preflight "$@"
