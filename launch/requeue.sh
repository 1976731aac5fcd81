#!/usr/bin/env bash
# Puts this job back in the queue, unless its owner cancelled it or Slurm has requeued it already.
set -euo pipefail
facts=$(scontrol show job "$SLURM_JOB_ID")
is_evicted='Reason=TimeLimit|PreemptTime=[0-9]'
if [[ $facts != *" BatchFlag=0 "* && ($facts == *" JobState=RUNNING "* || $facts =~ $is_evicted) ]]; then
    echo "The job is requeued."
    scontrol requeue "$SLURM_JOB_ID"
fi
