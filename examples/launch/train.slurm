#!/bin/sh
# Runs a gradwire program as three ranks, on however many nodes SLURM gives them:
#
#   sbatch examples/launch/train.slurm target/release/examples/train --checkpoint checkpoints
#
#SBATCH --job-name=train
#SBATCH --ntasks=3
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
set -eu

# srun hands its environment to every rank, so the key is never on a command line.
GRADWIRE_KEY=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export GRADWIRE_KEY
export RAYON_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"

# Cyclic, so that rank 0 is on the first host whatever the topology.
exec srun --label --kill-on-bad-exit --distribution=cyclic --cpus-per-task="$RAYON_NUM_THREADS" "$@"
