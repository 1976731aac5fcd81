"""Where runs stand, from their files alone."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from looped_common.errors import UserError
from looped_common.progress import format_count, format_duration
from pipeline.runtime.finder import find_folders
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.study_folder import Member, StudyFolder

_RECENT_STEPS = 25
_COLUMNS = ("run", "arm", "seed", "state", "step", "loss", "tokens/s", "left", "checkpoint")


@dataclass
class RunStatus:
    row: dict[str, str]
    history: list[str] = field(default_factory=list)  # each attempt, and what else went wrong


def statuses(folder: Path) -> list[RunStatus]:
    """The status of each run in `folder`, and of each run that its studies have yet to start."""
    if not (folder := folder.expanduser().resolve()).is_dir():
        raise UserError(f"{folder}: no such folder; name a run, a study or a folder of runs")
    found = list(find_folders(folder))
    memberships: dict[RunFolder, list[Member]] = {}
    for study in (StudyFolder.open(path) for kind, path in found if kind == "study"):
        for member in study.everyone:
            memberships.setdefault(member.run, []).append(member)
    runs = dict.fromkeys([*memberships, *(RunFolder(path) for kind, path in found if kind == "run")])
    return [_status(_label(run, folder), run, memberships.get(run, [])) for run in runs]


def _label(run: RunFolder, folder: Path) -> str:
    return os.path.relpath(run.path, folder) if folder in run.path.parents else run.path.name


def _status(label: str, run: RunFolder, members: list[Member]) -> RunStatus:
    status = RunStatus(dict.fromkeys(_COLUMNS, "") | {"run": label})
    try:
        status.row |= _identity(run, members)
        status.row["state"], state = run.describe_state(), run.state()
        status.row |= _progress(run, state)
        status.history += _describe_attempts(run, state)
        if run.has_lost_weights():
            status.history.append(run.why_weights_are_gone())
    except (UserError, OSError) as error:  # one damaged run must not hide the others
        status.row["state"] = "unreadable"
        status.history.append(str(error))
    return status


def _identity(run: RunFolder, members: list[Member]) -> dict[str, str]:
    """A run that studies share may have a name in each."""
    if members:
        return {"arm": ", ".join(dict.fromkeys(member.title for member in members)), "seed": str(members[0].seed)}
    info = run.info()
    return {"arm": info["name"], "seed": str(info["recipe"].get("train.seed", ""))}


def _progress(run: RunFolder, state: str) -> dict[str, str]:
    if not (recent := run.last_metrics(_RECENT_STEPS)):
        return {}
    last, steps, saved = recent[-1], run.info()["steps"], run.checkpoint_steps()
    # A run that is not running will take the steps since its checkpoint again.
    done = last["step"] if state == "running" else max(saved, default=0)
    left = median(record["seconds"] for record in recent) * (steps - done)
    return {
        "step": f"{last['step']:,}/{steps:,}",
        "loss": "not finite" if last["loss"] is None else f"{last['loss']:.4f}",
        "tokens/s": format_count(median(record["tokens_per_second"] for record in recent)),
        "left": "" if state in ("finished", "diverged") else format_duration(left),
        "checkpoint": f"step {saved[-1]:,}" if saved else "none",
    }


def _describe_attempts(run: RunFolder, state: str) -> list[str]:
    attempts, lines = run.attempts(), []
    for attempt in attempts:
        if attempt.outcome:
            ending = f"{attempt.outcome}: {attempt.reason}"
        elif attempt is attempts[-1] and state == "running":
            ending = "running"
        else:
            ending = "killed without warning"
        where = f"job {attempt.slurm_job}" if attempt.slurm_job else attempt.host
        began = time.strftime("%Y-%m-%d %H:%M", time.localtime(attempt.started))
        start = f"after step {attempt.from_step:,}" if attempt.from_step else "from the start"
        lines.append(f"{attempt.number}. {began}, {where}, {attempt.ranks} x {attempt.device}, {start}; {ending}")
    return lines
