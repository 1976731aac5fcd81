#!/usr/bin/env bash
# sbatch, without the variables that would outrank or break the job's own settings: SBATCH_* from the user's shell, and
# what an interactive job exports, such as SLURM_MEM_PER_CPU. A site's defaults stay, as the arguments outrank those.
for name in "${!SBATCH_@}" "${!SLURM_@}" "${!SRUN_@}"; do
    case $name in
        SBATCH_ACCOUNT | SBATCH_PARTITION | SBATCH_QOS | SBATCH_TIMELIMIT | SBATCH_MEM_PER_CPU | SBATCH_MEM_PER_NODE) ;;
        SBATCH_RESERVATION | SBATCH_CONSTRAINT | SBATCH_WCKEY | SBATCH_EXPORT) ;;
        SLURM_CONF | SLURM_CONF_SERVER | SLURM_CLUSTERS | SLURM_JWT) ;; # how to reach the cluster
        *) unset "$name" ;;
    esac
done
unset LOOPED_NODE LOOPED_STOP_FILE LOOPED_RELAY LOOPED_TASKS_ARE_RANKS RANK WORLD_SIZE LOCAL_RANK
command -v sbatch >/dev/null || { echo "sbatch was not found; run this on a Slurm login node" >&2 && exit 127; }
exec sbatch --parsable "$@"
