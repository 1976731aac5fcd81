"""Finding the runs, averaged models, evaluations and studies at or under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pipeline.runtime.provenance import FROZEN_STATE
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.study_folder import RECORD as STUDY_RECORD
from pipeline.runtime.study_folder import StudyFolder

Kind = Literal["run", "average", "evaluation", "study"]
# The file that marks each kind of folder. Each kind refers only to those before it.
MARKS: dict[Kind, str] = {
    "run": "run.json",
    "average": "average.json",
    "evaluation": "evaluation.json",
    "study": STUDY_RECORD,
}
ARTIFACTS = "mlflow-artifacts"
_MLFLOW_COPIES = (ARTIFACTS, "mlartifacts", "mlruns")


def kind_of(folder: Path) -> Kind | None:
    return next((kind for kind, name in MARKS.items() if (folder / name).is_file()), None)


def find_folders(root: Path) -> Iterator[tuple[Kind, Path]]:
    """Each marked folder once, by its resolved path, in name order. Links are followed; hidden folders are skipped."""
    seen = set()
    for place, folders, files in os.walk(root, followlinks=True):
        if (path := Path(place).resolve()) in seen or {FROZEN_STATE, "pipeline"} <= {*files, *folders}:
            folders.clear()  # a folder seen before, or the code that a submission froze
            continue
        seen.add(path)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _MLFLOW_COPIES)
        yield from ((kind, path) for kind, name in MARKS.items() if name in files)


def find_runs(root: Path) -> list[RunFolder]:
    return [RunFolder(path) for kind, path in find_folders(root) if kind == "run"]


def find_studies(root: Path) -> list[StudyFolder]:
    return [StudyFolder.open(path) for kind, path in find_folders(root) if kind == "study"]
