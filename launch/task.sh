#!/usr/bin/env bash
# srun starts this for each task of a job. Its arguments are the wrapper, Python, task.py and a command of Looped's.
# A wrapper may drop the environment, so what the task must know of it follows as more arguments. Other users can
# read those, so none may be a secret.
export LOOPED_NODE=$SLURM_NODEID
if [[ -n ${LOOPED_TASKS_ARE_RANKS:-} ]]; then
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
fi
known=()
for name in LOOPED_WORKDIR SLURM_JOB_ID SLURM_GPUS_ON_NODE CUDA_VISIBLE_DEVICES MAIN_HOST MAIN_PORT \
    MASTER_ADDR MASTER_PORT RANK WORLD_SIZE LOCAL_RANK LOOPED_NODE LOOPED_STOP_FILE LOOPED_RELAY; do
    [[ -z ${!name+set} ]] || known+=("$name=${!name}")
done
exec "$@" --environment "${known[@]}"
