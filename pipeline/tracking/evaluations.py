"""An evaluation folder as an entry."""

import csv
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from looped_common.files import read_json, read_text, sha256_json
from looped_common.settings import flatten
from pipeline.runs.freshness import identify_weights
from pipeline.runs.run_folder import RunFolder
from pipeline.tracking.entry import Dataset, Entry, Model, Point, milliseconds, read_files, safe_name
from pipeline.tracking.params import searchable

RECORD, SCORES = "evaluation.json", "scores.csv"
FORMAT_VERSION = 1
SECTIONS = tuple(f"{whole}{part}/" for whole in ("eval", "eval_partial") for part in ("", "_at_K", "_detail"))
_TAGGED = ("weights_sha256", "data_fingerprint", "partial", "limit", "sequences", "precision", "headline")


@dataclass(frozen=True)
class Evaluation:
    path: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Evaluation":
        return cls(path, read_json(path / RECORD, FORMAT_VERSION))

    @property
    def lineage(self) -> dict[str, Any]:
        return self.record["lineage"]

    def run(self) -> RunFolder | None:
        """The run that trained the model, if it is still at hand."""
        places = [self.path.parent, *Path(self.record["model"]).parents[:2], Path(self.lineage.get("run_dir", "/"))]
        runs = (RunFolder(place.resolve()) for place in places)
        return next((run for run in runs if run.exists() and run.info().get("id") == self.lineage.get("run_id")), None)

    def belongs_to(self, run: RunFolder) -> bool:
        """Whether this is the evaluation of `run`'s final model that lies in its eval/."""
        if not run.exists() or self.path.resolve() != run.evaluation.resolve():
            return False
        info = run.info()
        if (self.lineage.get("run_id"), self.lineage.get("step")) != (info["id"], info["steps"]):
            return False
        weights = run.model / "model.safetensors"  # it may have been deleted to save space
        now = identify_weights(weights, self.record) if weights.is_file() else self.record
        return now["weights_sha256"] == self.record["weights_sha256"]


def describe_evaluation(evaluation: Evaluation) -> Entry:
    record, lineage = evaluation.record, evaluation.lineage
    finished = (evaluation.path / RECORD).stat().st_mtime
    config, recipe = Path(record["model"], "config.json"), lineage.get("recipe")
    if recipe is None:  # an imported model
        settings = read_json(config) if config.is_file() else {"layout": record["layout"]}
        recipe = flatten({"model": {key: settings[key] for key in settings.keys() - {"lineage", "format_version"}}})
    entry = Entry(
        kind="evaluation",
        id=sha256_json([lineage.get("run_id"), record["weights_sha256"], record["inputs_sha256"]])[:32],
        name=f"{evaluation.path.parent.name}/{evaluation.path.name}",
        folder=evaluation.path,
        status="FINISHED",
        started=finished,
        ended=finished,
        params=searchable(recipe),
        tags={
            "looped.model": record["model"],
            "looped.model.run": lineage.get("run_id"),
            "looped.model.step": lineage.get("step"),
            "looped.model.git_commit": lineage.get("git_commit"),
            "looped.model.imported_from": lineage.get("imported_from"),
            "looped.model.revision": lineage.get("revision"),
            "looped.tokenizer.hash": record["tokenizer_hash"],
        },
        model=Model(record["model"], lineage.get("step", 0)),
    )
    add_scores(entry, evaluation)
    return entry


def add_scores(entry: Entry, evaluation: Evaluation) -> None:
    record, folder = evaluation.record, evaluation.path
    # MLflow keeps one data set for each name and digest, so its source must hold for every run that is scored on it.
    validation = tasks = None
    if fingerprint := record["data_fingerprint"]:
        profile = {"fingerprint": fingerprint, "tokenizer_hash": record["tokenizer_hash"]}
        validation = Dataset("validation", fingerprint, "validation", f"sha256:{fingerprint}", profile)
    if hashes := record["task_hashes"]:
        profile = {"sha256": hashes, "limit": record["limit"]}
        tasks = Dataset("tasks", digest := sha256_json(profile), "tasks", f"sha256:{digest}", profile)
    entry.datasets += filter(None, (validation, tasks))
    entry.tags |= {f"looped.eval.{key}": record[key] for key in _TAGGED}
    entry.tags["looped.eval.missing_tasks"] = ", ".join(record["missing_tasks"])
    entry.artifacts |= read_files(folder, [RECORD, SCORES, "curves.png"], "eval/")

    time = milliseconds((folder / RECORD).stat().st_mtime)
    for row in csv.DictReader(io.StringIO(read_text(folder / SCORES), newline="")):
        value, dataset = float(row["value"]), validation if row["kind"] == "validation" else tasks
        if math.isfinite(value):
            entry.scores += (Point(key, int(row["depth"]), value, time, dataset) for key in _keys(row))


def _keys(row: dict[str, str]) -> Iterator[str]:
    # A partial score has a name of its own, so that no chart or table mixes it with whole ones.
    section = "eval_partial" if row["partial"] == "True" else "eval"
    task = "validation_loss" if row["kind"] == "validation" else safe_name(row["task"])
    if row["headline"] != "True" or row["kind"] in ("subtask", "difficulty"):
        yield f"{section}_detail/{task}.{safe_name(row['metric'])}"
        return
    yield f"{section}/{task}"
    if row["regime"] == "horizon":  # MLflow's tables show a curve's last point, which is the deepest
        yield f"{section}_at_K/{task}"
