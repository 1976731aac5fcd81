#!/usr/bin/env bash
{{directives}}
#SBATCH --requeue
# Shortly before the time limit, Slurm sends USR1 to this process. By then it is `looped train`, which has the ranks
# save at the end of their step, and requeues the job. It starts launch/accelerate.sh on each node through srun.
trap '' USR1
{{environment}}

exec {{command}}
