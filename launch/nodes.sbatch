#!/usr/bin/env bash
{{directives}}
# Training or the doctor. One task on each node starts that node's ranks through launch/accelerate.sh.
# Shortly before the time limit, Slurm sends USR1 to this script. That and SIGTERM become a file, for which the ranks
# look after each step. They then save, and the job is requeued.
export LOOPED_STOP_FILE={{folder}}/$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}.stop
trap 'touch "$LOOPED_STOP_FILE"' USR1 TERM
{{environment}}
{{meeting}}
((SLURM_JOB_NUM_NODES == 1)) || export MAIN_PORT=$port # one node takes any free port

# In a session of its own, srun gets none of those signals. Once one task has ended, the others get a minute to say why.
setsid {{srun}} --kill-on-bad-exit=0 --wait=60 {{task}} &
while kill -0 $! 2>/dev/null; do wait $! || true; done # a signal ends `wait` early
wait $! && code=0 || code=$?
if ((code == 75)); then # stopped, with nothing wrong
    bash {{launch}}/requeue.sh
fi
exit "$code"
