#!/usr/bin/env bash
{{directives}}
# One process that submits more jobs. Slurm's commands do not work in a container, so it prints each after a mark, and
# this script runs it and answers with the exit code and the output.
{{environment}}

mark=relay-$RANDOM$RANDOM$RANDOM
coproc task { LOOPED_RELAY=$mark {{srun}} {{task}}; }
pid=$!
exec 3<&"${task[0]}" 4>&"${task[1]}"
while IFS= read -r line <&3; do
    if [[ $line == "$mark "* ]]; then
        output=$(eval "${line#* }" </dev/null) && code=0 || code=$?
        echo "$code $(base64 --wrap=0 <<<"$output")" >&4
    else
        printf '%s\n' "$line"
    fi
done
wait "$pid"
