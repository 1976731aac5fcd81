#!/usr/bin/env bash
{{directives}}
# One process: a part of the data, the step that finishes it, or a report.
{{environment}}

exec {{srun}} {{task}}
