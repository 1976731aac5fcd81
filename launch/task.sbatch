#!/usr/bin/env bash
{{directives}}
# One process: a part of the data, the step that finishes it, a report, or the doctor.
{{environment}}

exec {{command}}
