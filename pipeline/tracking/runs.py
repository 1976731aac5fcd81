"""A run folder as an entry."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from looped_common.files import read_json
from pipeline.runs.run_folder import Attempt, RunFolder
from pipeline.tracking.entry import Dataset, Entry, Model, Point, Status, milliseconds, read_files
from pipeline.tracking.evaluations import RECORD, Evaluation, add_scores
from pipeline.tracking.params import searchable

_STATUS: dict[str, Status] = {
    "not started": "SCHEDULED",
    "running": "RUNNING",
    "finished": "FINISHED",
    "stopped": "KILLED",
    "killed": "KILLED",
    "diverged": "FAILED",
    "failed": "FAILED",
}


def describe_run(run: RunFolder) -> Entry:
    # The checkpoints are listed before the metrics are read, so every step up to the newest is there.
    info, state, attempts, saved = run.info(), run.state(), run.attempts(), max(run.checkpoint_steps(), default=0)
    rows = list(run.metrics())
    # MLflow cannot take a point back, and the steps after the last checkpoint are taken again after a crash.
    settled = math.inf if state in ("finished", "diverged") else saved
    data = _training_data(run)
    entry = Entry(
        kind="run",
        id=info["id"],
        name=run.path.name,
        folder=run.path,
        status=_STATUS[state],
        started=info["created"],
        ended=(attempts[-1].ended if attempts else None) or (rows[-1].get("time") if rows else None),
        params=searchable(info["recipe"]),
        tags={
            "looped.state": state,
            "looped.progress": _progress(rows[-1], info["steps"]) if rows else None,
            "looped.checkpoint": run.checkpoint(saved) if saved else None,
            "looped.data.fingerprint": data.fingerprint,
            "looped.data.source": data.profile["source"]["dataset"],
            "looped.data.revision": data.profile["source"]["revision"],
            "looped.tokenizer": data.profile["tokenizer"]["name"],
            "looped.tokenizer.hash": data.profile["tokenizer"]["hash"],
            **{f"looped.parent.{key}": value for key, value in (info["parent"] or {}).items()},
        },
        curves=[point for row in rows if row["step"] <= settled for point in _points(row, info["created"])],
        datasets=[data],
        artifacts=read_files(run.path, ["config.yaml", "data_manifest.json", "deepspeed.json"]),
    )
    if state == "running":
        entry.ended = None
    if state == "finished":
        entry.model = Model(str(run.model), info["steps"])
        entry.tags["looped.model"] = run.model
    for attempt in attempts:
        _add_attempt(entry, attempt)
    if (run.evaluation / RECORD).is_file() and (evaluation := Evaluation.open(run.evaluation)).belongs_to(run):
        add_scores(entry, evaluation)
    return entry


def _progress(row: dict[str, Any], steps: int) -> str:
    loss = "not finite" if row["loss"] is None else f"{row['loss']:.4f}"
    return f"step {row['step']:,} of {steps:,}, loss {loss}"


def _points(row: dict[str, Any], created: float) -> list[Point]:
    step, time = row["step"], milliseconds(row.get("time", created))
    values = {key: value for key, value in row.items() if key not in ("step", "time") and value is not None}
    return [Point(key, step, float(value), time) for key, value in values.items()]


def _training_data(run: RunFolder) -> Dataset:
    manifest, path = read_json(run.path / "data_manifest.json"), run.config()["data"]["path"]
    profile = {key: manifest[key] for key in ("fingerprint", "seq_len", "tokenizer")}
    profile["source"] = {key: manifest["source"][key] for key in ("dataset", "revision")}
    profile["sequences"] = {split: manifest[split]["sequences"] for split in ("train", "val")}
    return Dataset(Path(path).name, manifest["fingerprint"], "training", path, profile)


def _add_attempt(entry: Entry, attempt: Attempt) -> None:
    """Each attempt keeps its own files, since code and packages may change between them. The last sets the tags."""
    commit, diff = attempt.code["commit"], attempt.code["diff"]
    facts = {key: value for key, value in asdict(attempt).items() if key not in ("code", "packages")}
    files = {
        "attempt.json": json.dumps(facts | {"commit": commit}, indent=2),
        "packages.txt": "".join(f"{name}=={version}\n" for name, version in attempt.packages.items()),
        "uncommitted.diff": diff,
    }
    entry.artifacts |= {f"attempts/{attempt.number}/{name}": text.encode() for name, text in files.items() if text}
    entry.tags |= {
        "mlflow.source.git.commit": commit,
        "looped.uncommitted_changes": None if diff is None else bool(diff),
        "looped.attempts": attempt.number,
        "looped.reason": attempt.reason,
        "looped.host": attempt.host,
        "looped.slurm_job": attempt.slurm_job,
        "looped.devices": f"{attempt.ranks} x {attempt.device}",
    }
