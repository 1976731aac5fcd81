"""Runs `looped` for a job's task, inside any wrapper, from the submitted code instead of whatever is installed there.

python task.py CODE ARGUMENTS... --environment NAME=VALUE...
"""

import os
import runpy
import sys

if __name__ == "__main__":
    end = len(sys.argv) - 1 - sys.argv[::-1].index("--environment")
    os.environ.update(each.split("=", 1) for each in sys.argv[end + 1 :])
    if not os.access(folder := os.environ["LOOPED_WORKDIR"], os.X_OK):
        sys.exit(f"error: {folder}: the job started there, but its task cannot see it; mount it in the container")
    os.chdir(folder)  # a container starts in a folder of its own
    sys.path.insert(0, sys.argv[1])
    sys.argv[1:] = sys.argv[2:end]
    runpy.run_module("pipeline", run_name="__main__", alter_sys=True)
