#!/usr/bin/env bash
{{directives}}
# Evaluation or analysis, with one rank for each GPU.
{{environment}}
{{meeting}}

export LOOPED_TASKS_ARE_RANKS=1 MASTER_ADDR=$MAIN_HOST MASTER_PORT=$port
exec {{srun}} --kill-on-bad-exit {{task}}
