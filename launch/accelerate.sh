#!/usr/bin/env bash
# Starts this node's ranks. `looped train` runs it, directly or under srun. On plain hosts, run it on each one:
#
#   NODES=2 NODE_RANK=0 MAIN_HOST=first-host NPROC=8 launch/accelerate.sh CONFIG [key=value ...]
set -euo pipefail
nodes=${NODES:-1}
nproc=${NPROC:-1}

# On SIGTERM the ranks finish their step and save; the launcher's default would kill them after 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800}
if [[ -n ${LOOPED_STOP_FILE:-} ]]; then
    # `looped train` tells the ranks itself. Slurm sends SIGTERM twice, and at the second the launcher would die.
    trap '' TERM
    export PET_SIGNALS_TO_HANDLE=SIGINT,SIGHUP,SIGQUIT
fi
export PYTHONSAFEPATH=1

worker=${WORKER:-pipeline.train.worker}
if [[ $worker == pipeline.train.worker && -z ${LOOPED_STOP_FILE:-} && ! -f ${1:-} ]]; then
    worker=pipeline.cli.worker # the same, but it also looks for the name among the built-in studies' arms
fi

# This is `accelerate launch`, less the seconds that it would spend collecting garbage and importing MLflow.
launch='import gc, sys
gc.set_threshold(20_000); sys.modules["mlflow"] = None
from accelerate.commands.launch import main
main(); gc.freeze()'

exec "${PYTHON:-python}" -c "$launch" \
    --config_file "$(dirname "${BASH_SOURCE[0]}")/accelerate.yaml" --mixed_precision no --quiet \
    --num_machines "$nodes" --num_processes "$((nodes * nproc))" \
    --machine_rank "${NODE_RANK:-${SLURM_NODEID:-0}}" \
    --main_process_ip "${MAIN_HOST:-127.0.0.1}" --main_process_port "${MAIN_PORT:-29500}" \
    --module "$worker" "$@"
