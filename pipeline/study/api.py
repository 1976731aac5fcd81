"""Studies from Python."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from looped_common.progress import warn
from looped_common.settings import flatten
from pipeline.runtime.study_folder import StudyFolder
from pipeline.study import running
from pipeline.study.arms import load_study, make_imports


def run_study(
    study: str | PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    jobs: int | None = None,
    nproc: int | None = None,
) -> StudyFolder:
    """Do what `looped study STUDY key=value ...` does. A run that failed has its reason in its member's `error`."""
    name, changes = str(Path(study)), flatten(dict(overrides or {}))
    make_imports(name, changes)
    folder = running.run_study(load_study(name, changes), jobs, nproc)
    if failed := [member.label for member in folder.everyone if member.error]:
        warn(f"these runs could not be done, and are missing from the scores: {'; '.join(failed)}")
    return folder
