#!/bin/sh
# Runs a program whose group is elastic as three ranks, and restarts each by itself up to three times:
#
#   sbatch examples/launch/data-parallel.slurm target/release/examples/data_parallel
#
#SBATCH --job-name=data-parallel
#SBATCH --ntasks=3
#SBATCH --cpus-per-task=1
#SBATCH --time=00:30:00
# The job outlives a node that fails.
#SBATCH --no-kill
set -eu

GRADWIRE_KEY=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export GRADWIRE_KEY GRADWIRE_GROUP="slurm-$SLURM_JOB_ID"
export RAYON_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"

# The first eight ranks listen at known addresses, so that any of them can let a rank back in.
port=$((20000 + SLURM_JOB_ID % 1000 * 8))
GRADWIRE_ADDRESS=$(
    srun --cpus-per-task="$RAYON_NUM_THREADS" sh -c 'echo "$SLURM_PROCID $SLURMD_NODENAME"' |
        sort -n | awk -v port="$port" '$1 < 8 { print $2 ":" port + $1 }' | paste -sd,
)
export GRADWIRE_ADDRESS

exec srun --label --no-kill --kill-on-bad-exit=0 --cpus-per-task="$RAYON_NUM_THREADS" \
    sh -c 'for life in 0 1 2 3; do "$@" && exit 0; done; exit 1' sh "$@"
