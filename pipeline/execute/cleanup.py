"""`looped cancel` and `looped prune`: stopping jobs, and deleting what nothing needs."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.lock import WriterLock, is_held
from looped_common.progress import note
from looped_common.yaml_files import read_yaml
from pipeline.execute import slurm
from pipeline.execute.jobs import job_names
from pipeline.runtime.checkpoint import KEEP, Checkpoint
from pipeline.runtime.finder import find_runs, find_studies, kind_of
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.study_folder import StudyFolder
from pipeline.runtime.weights import CONFIG, WEIGHTS, content_hash


def cancel(folder: Path) -> dict[str, str]:
    """Cancel the jobs that work on a study, a run or another folder, and return their names by id."""
    if kind_of(folder) != "study":
        return _cancel_named(_jobs_of_run(RunFolder(folder)))
    # Cancel the study's own jobs first: they start when the others end, however they end, and one submits more.
    cancelled = _cancel_named(job_names(folder))
    study, queued = StudyFolder.open(folder), set(slurm.queue().values())
    others = [other for other in find_studies(_root_of(folder)) if other.path != folder.resolve()]
    needed = {name: other for other in others if job_names(other.path) & queued for name in _jobs_of_members(other)}
    ours = _jobs_of_members(study).union(*map(_jobs_of_run, study.dropped)) & queued
    for name in sorted(ours & set(needed)):
        note(f"{name}: goes on, since the study '{needed[name].name}' is waiting for it too")
    return cancelled | _cancel_named(ours - set(needed))


def _cancel_named(names: set[str]) -> dict[str, str]:
    if jobs := {job: name for job, name in slurm.queue().items() if name in names}:
        slurm.cancel(jobs)
    return jobs


def _jobs_of_run(run: RunFolder) -> set[str]:
    made_by_make_eval = run.path.parent / "evals" / run.path.name
    results = [run.evaluation, run.analysis, made_by_make_eval, *run.path.glob("eval-*"), *run.path.glob("analysis-*")]
    return job_names(run.path, *results)


def _jobs_of_members(study: StudyFolder) -> set[str]:
    members = [member for member in (*study.members, *study.trials) if not member.is_other_run]
    folders = (path for each in members for path in (each.run.path, each.evaluation, each.analysis))
    return job_names(study.parent_evaluation, *folders)


def _root_of(folder: Path) -> Path:
    """The folder of runs that `folder` is, or lies in."""
    kind = kind_of(folder := folder.resolve())
    return folder.parent.parent if kind == "study" else folder.parent if kind == "run" else folder


@dataclass(frozen=True)
class Deletable:
    path: Path
    run: RunFolder
    reason: str

    def size(self) -> int:
        return sum(Path(place, name).lstat().st_size for place, _, names in os.walk(self.path) for name in names)

    def delete(self) -> None:
        # Renamed first, so that a crash leaves nothing half-deleted under a checkpoint's or a run's name.
        renamed = self.path.with_name(f".partial-{self.path.name}")
        with WriterLock(self.run.launch_lock), WriterLock(self.run.lock):
            if (trained := self.run.trained_weights()) and "weights_sha256" not in self.run.info():
                self.run.update({"weights_sha256": trained})  # the last checkpoint may be the only record of it
            shutil.rmtree(renamed, ignore_errors=True)
            self.path.rename(renamed)
        shutil.rmtree(renamed)


def find_deletable(folder: Path) -> list[Deletable]:
    """What can be deleted from a run, a study or a folder of runs. The runs beside them decide what is still needed."""
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder; name a run, a study or a folder of runs")
    root = _root_of(folder)
    neighbours, studies = find_runs(root), find_studies(root)
    job_folders = [path for place in {root, *(run.path.parent for run in neighbours)} for path in place.glob("jobs/*")]
    queued = set(slurm.queue().values()) if job_folders and shutil.which("squeue") else set()
    live_studies = [study for study in studies if is_held(study.lock) or job_names(study.path) & queued]
    awaited = {run for study in live_studies for run in study.runs}
    wanted = {member.run for study in studies for member in study.everyone}
    # The seeds of an arm that is being tuned again come back if the same settings win.
    wanted |= {run for study in studies if study.is_being_tuned for run in study.dropped}
    dropped = {run for study in studies for run in study.dropped} - wanted
    parents = {*_parents(neighbours), *(path for study in studies for path in study.parents)}
    inputs = set(_inputs_of_jobs(job_folders, queued))

    runs = find_runs(folder)
    if kind_of(folder) == "study":
        runs = [run for run in StudyFolder.open(folder).runs if run.exists()]
    deletable = []
    for run in dict.fromkeys(runs):
        if run in awaited or run.is_in_use() or (queued and _jobs_of_run(run) & queued):
            continue
        if any(path.is_relative_to(run.path) for path in inputs):
            continue
        protected = {*_milestones(run), *(path for path in parents if path.is_relative_to(run.path))}
        orphaned = _why_orphaned(run, run in dropped) if run not in wanted else None
        if orphaned and not protected and not (run.is_finished() or run.model.exists()) and run.holds_only_its_own():
            deletable.append(Deletable(run.path, run, orphaned))
        else:
            deletable += (each for each in _deletable_checkpoints(run) if each.path.resolve() not in protected)
    return deletable


def _why_orphaned(run: RunFolder, was_dropped: bool) -> str | None:
    """A run of `looped train` belongs to no study, yet its owner may mean to resume it."""
    if was_dropped:
        return "a run that its study has dropped"
    return "a run in no study, with nothing to resume from" if not any(run.checkpoints.glob("*step-*")) else None


def _deletable_checkpoints(run: RunFolder) -> Iterator[Deletable]:
    checkpoints = [run.checkpoint(step) for step in run.checkpoint_steps()]
    if checkpoints and _has_whole_model(run):
        reason = "a checkpoint of a finished run"
    elif checkpoints and _is_whole(checkpoints.pop()):
        reason = "a checkpoint before the newest"
    else:
        return
    yield from (Deletable(path, run, reason) for path in checkpoints)
    yield from (Deletable(path, run, "a damaged checkpoint") for path in sorted(run.checkpoints.glob("damaged-*")))


def _has_whole_model(run: RunFolder) -> bool:
    """Whether model/ matches the newest checkpoint. If not, `looped train` needs that checkpoint to restore it."""
    newest = run.checkpoint(run.checkpoint_steps()[-1])
    try:
        sums = Checkpoint.open(newest).sha256
        return all(content_hash(run.model / name) == sums[name] for name in (CONFIG, WEIGHTS))
    except (UserError, OSError, KeyError):
        return False


def _is_whole(checkpoint: Path) -> bool:
    try:
        Checkpoint.verified(checkpoint)
    except UserError:
        return False
    return True


def _milestones(run: RunFolder) -> Iterator[Path]:
    """A milestone gets its `keep` file just after it is saved, so a kill may have come between."""
    steps = run.config()["train"].get("milestones", []) if (run.path / "config.yaml").is_file() else []
    for step in run.checkpoint_steps():
        if step in steps or (run.checkpoint(step) / KEEP).exists():
            yield run.checkpoint(step).resolve()


def _parents(runs: Sequence[RunFolder]) -> Iterator[Path]:
    """The weights of any run's parent or teacher: by their path and, since folders move, by their run and step."""
    by_id = {run.info()["id"]: run for run in runs}
    for parent in filter(None, (run.info()[role] for run in runs for role in ("parent", "teacher"))):
        yield Path(parent["path"]).resolve()
        if (run := by_id.get(parent.get("run_id"))) and Path(parent["path"]).parent.name == run.checkpoints.name:
            yield run.checkpoint(parent["step"]).resolve()


def _inputs_of_jobs(job_folders: Iterable[Path], queued: set[str]) -> Iterator[Path]:
    """The weights that the jobs in the queue will start from, score or analyse."""
    for file in (path for folder in job_folders for path in folder.glob("*") if path.stem in queued):
        if file.suffix == ".yaml" and file.name.startswith("train-"):
            train = read_yaml(file)["train"]
            yield from (Path(path).resolve() for path in map(train.get, ("fork_from", "init_from", "teacher")) if path)
        elif file.suffix == ".json":
            yield Path(read_json(file)["model"]).resolve()
