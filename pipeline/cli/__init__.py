"""The `looped` command: parse, call, print. Heavy imports happen inside the commands."""
