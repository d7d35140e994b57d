#!/bin/bash
# A SLURM job that saves before its time limit, and requeues itself until the run is finished.
# Its arguments go to srun, and options before it override the lines below:
#
#   sbatch job.sh treadle run train.toml
#   sbatch --ntasks=16 job.sh --mpi=pmi2 treadle run train.toml
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 job.sh \
#       torchrun --nproc-per-node=8 -m treadle run train.toml
#
#SBATCH --time=04:00:00 --cpus-per-task=1
#SBATCH --requeue --open-mode=append --signal=B:USR1@180

# Some versions of srun do not inherit this from sbatch.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# Where torchrun's nodes meet. Other commands ignore these.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export PET_NNODES=$SLURM_JOB_NUM_NODES PET_RDZV_BACKEND=c10d PET_RDZV_ID=$SLURM_JOB_ID
export PET_RDZV_ENDPOINT=${PET_RDZV_ENDPOINT:-$first:$((20000 + SLURM_JOB_ID % 10000))}

# USR1 means that the time limit is near: ask the tasks to save and stop.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# TERM comes with scancel or preemption, and the tasks get it too: wait for them to save.
trap 'ended=1' TERM

# Tasks exit with 143 after a stop, and the first to do so must not cut short the others.
srun --kill-on-bad-exit=0 "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a trap cuts `wait` short
wait "$step"
status=$?

if [[ $out_of_time && ! $ended && $status != 0 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
