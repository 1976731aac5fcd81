"""Finding the folders to mirror."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipeline.runs.run_folder import RunFolder
from pipeline.runs.study_folder import RECORD as STUDY
from pipeline.runs.study_folder import StudyFolder
from pipeline.tracking.entry import Kind
from pipeline.tracking.evaluations import RECORD as EVALUATION
from pipeline.tracking.evaluations import Evaluation

ARTIFACTS = "mlflow-artifacts"
# What reading a damaged or foreign file can raise. UserError is a ValueError.
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OSError)
# In the order of mirroring: evaluations and studies refer to runs.
_MARKS: dict[Kind, str] = {"run": "run.json", "evaluation": EVALUATION, "study": STUDY}
_COPIES = (ARTIFACTS, "mlartifacts", "mlruns")


class Source(NamedTuple):
    kind: Kind
    path: Path

    def stamp(self) -> object:
        """Cheap to take, and different whenever the entry would be."""
        files, states = [self.path / _MARKS[self.kind]], []
        with suppress(*DAMAGE):
            if self.kind == "run":
                files += [*self.path.iterdir(), self.path / "eval" / EVALUATION]
                states = [RunFolder(self.path).state()]
            elif self.kind == "study":
                study = StudyFolder.open(self.path)
                files += study.report.rglob("*")
                states = [member.run.state() for member in study.members]
        return states, {path: _modified(path) for path in files}


def kind_of(folder: Path) -> Kind | None:
    return next((kind for kind, name in _MARKS.items() if (folder / name).is_file()), None)


def find_sources(folder: Path) -> list[Source]:
    """Everything at or under `folder`, and the runs that it refers to."""
    found = set(_walk(folder))
    for source in list(found):
        runs: list[RunFolder | None] = []
        with suppress(*DAMAGE):  # it is reported when the source is read
            if source.kind == "study":
                runs += (member.run for member in StudyFolder.open(source.path).members)
            elif source.kind == "evaluation":
                runs.append(holder := RunFolder(source.path.parent))
                runs.append(trainer := (evaluation := Evaluation.open(source.path)).run())
                if evaluation.belongs_to(trainer or holder):
                    found.remove(source)
        found |= {Source("run", run.path) for run in runs if run and run.exists()}
    return sorted(found, key=lambda source: (list(_MARKS).index(source.kind), source.path))


def _walk(folder: Path) -> Iterator[Source]:
    seen = set()
    for place, folders, files in os.walk(folder, followlinks=True):
        if (path := Path(place).resolve()) in seen:
            folders.clear()
            continue
        seen.add(path)
        folders[:] = (name for name in folders if not name.startswith(".") and name not in _COPIES)
        yield from (Source(kind, path) for kind, name in _MARKS.items() if name in files)


def _modified(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
