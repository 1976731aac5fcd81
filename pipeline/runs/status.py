"""Where runs stand, from their files alone."""

import time
from collections import deque
from pathlib import Path
from statistics import median

from looped_common.errors import UserError
from looped_common.progress import format_count, format_duration
from pipeline.runs.finder import find_runs, find_studies
from pipeline.runs.run_folder import RunFolder

_RECENT_STEPS = 25


def runs_under(folder: Path) -> dict[str, RunFolder]:
    """The runs in `folder`, and those that its studies have yet to start."""
    folder = folder.expanduser().resolve()
    members = [member.run for study in find_studies(folder) for member in study.members]
    paths = dict.fromkeys(run.path for run in (*find_runs(folder), *members))
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder; name a run, a study or a folder of runs")
    return {str(path.relative_to(folder)) if folder in path.parents else path.name: RunFolder(path) for path in paths}


def summarise(name: str, run: RunFolder) -> dict[str, str]:
    row = {"run": name, "state": run.state()} | dict.fromkeys(("step", "loss", "tokens/s", "left", "checkpoint"), "")
    if recent := deque(run.metrics(), _RECENT_STEPS):
        last, steps, saved = recent[-1], run.info()["steps"], run.checkpoint_steps()
        # A run that is not running will take the steps since its checkpoint again.
        done = last["step"] if row["state"] == "running" else max(saved, default=0)
        left = median(record["seconds"] for record in recent) * (steps - done)
        row["step"] = f"{last['step']:,}/{steps:,}"
        row["loss"] = "not finite" if last["loss"] is None else f"{last['loss']:.4f}"
        row["tokens/s"] = format_count(median(record["tokens_per_second"] for record in recent))
        row["left"] = "" if row["state"] in ("finished", "diverged") else format_duration(left)
        row["checkpoint"] = f"step {saved[-1]:,}" if saved else "none"
    return row


def describe_attempts(run: RunFolder) -> list[str]:
    attempts, lines = run.attempts(), []
    for attempt in attempts:
        if attempt.outcome:
            ending = f"{attempt.outcome}: {attempt.reason}"
        elif attempt is attempts[-1] and run.state() == "running":
            ending = "running"
        else:
            ending = "killed without warning"
        where = f"job {attempt.slurm_job}" if attempt.slurm_job else attempt.host
        began = time.strftime("%Y-%m-%d %H:%M", time.localtime(attempt.started))
        start = f"after step {attempt.from_step:,}" if attempt.from_step else "from the start"
        lines.append(f"{attempt.number}. {began}, {where}, {attempt.ranks} x {attempt.device}, {start}; {ending}")
    return lines
