#!/usr/bin/env bash
{{directives}}
# Evaluation or analysis, with one rank for each GPU.
{{environment}}

address=${MAIN_HOST:-$(sinfo --all --noheader --nodes="$SLURMD_NODENAME" --format=%o)}
export MASTER_ADDR=${address:-$SLURMD_NODENAME} MASTER_PORT=$((10000 + SLURM_JOB_ID % 20000))
# In single quotes, so that each rank expands its own numbers.
as_rank='RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec "$@"'
exec srun --export=ALL --kill-on-bad-exit bash -c "$as_rank" rank {{command}}
