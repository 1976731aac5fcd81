"""`looped sync`."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from looped_common.errors import UserError
from looped_common.progress import warn
from pipeline.runs.run_folder import RunFolder
from pipeline.runs.study_folder import StudyFolder
from pipeline.tracking.connection import connect
from pipeline.tracking.entry import Entry
from pipeline.tracking.evaluations import Evaluation, describe_evaluation
from pipeline.tracking.runs import describe_run
from pipeline.tracking.sources import DAMAGE, Source, find_sources
from pipeline.tracking.store import Store, find_store
from pipeline.tracking.studies import PARENT, describe_study, id_tag, membership, study_tag

if TYPE_CHECKING:
    from pipeline.tracking.mirror import Mirror


@dataclass
class Outcome:
    experiment: str
    mirrored: dict[str, Source] = field(default_factory=dict)  # by id
    changed: int = 0
    skipped: dict[Source, str] = field(default_factory=dict)  # with the reason


def sync(folder: Path) -> str:
    """Mirror every run, evaluation and study at or under `folder`, and say in one line what was done."""
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder; name one that holds runs, evaluations or studies")
    if not (sources := find_sources(folder)):
        return f"{folder} holds no runs, evaluations or studies"
    store = find_store(folder)
    return report(mirror_sources(sources, store), store)


def report(outcome: Outcome, store: Store) -> str:
    """Warn of each source that was skipped, and sum up the rest."""
    for reason in outcome.skipped.values():
        warn(reason)
    counts = Counter(source.kind for source in outcome.mirrored.values())
    plurals = {"run": "runs", "evaluation": "evaluations", "study": "studies"}
    held = ", ".join(f"{count} {kind if count == 1 else plurals[kind]}" for kind, count in counts.items())
    changes = f"{outcome.changed} updated" if outcome.changed else "nothing had changed"
    skipped = f", {len(outcome.skipped)} skipped" if outcome.skipped else ""
    return f"Mirrored {held or 'nothing'} to {store} ({changes}{skipped})"


def mirror_sources(sources: list[Source], store: Store) -> Outcome:
    """One damaged folder does not hold up the others."""
    # Files are read under the lock, so an older reading never overwrites a newer one.
    with connect(store) as mirror:
        outcome = Outcome(mirror.experiment)
        studies: list[tuple[StudyFolder, str]] = []
        for source in sources:
            try:
                entry = _describe(source)
            except DAMAGE as error:
                problem = error if isinstance(error, UserError) else f"{source.path}: cannot be read ({error!r})"
                outcome.skipped[source] = f"{problem}; this {source.kind} is not mirrored"
                continue
            if (first := outcome.mirrored.setdefault(entry.id, source)) != source:
                outcome.skipped[source] = f"{source.path}: is a copy of {first.path}, so it is not mirrored"
                continue
            run = mirror.write(entry)
            if trainer := entry.tags.get("looped.model.run"):
                parent = mirror.find(trainer)
                mirror.set_tags(run, {PARENT: parent.info.run_id if parent else ""})
            if source.kind == "study":
                studies.append((StudyFolder.open(source.path), run.info.run_id))
        # By name, so that a run which leaves its first study passes to the next in this same sync.
        for study, study_run in sorted(studies, key=lambda each: study_tag(each[0])):
            _tie_members(mirror, study, study_run)
        outcome.changed = len(mirror.changed & outcome.mirrored.keys())
    return outcome


def _describe(source: Source) -> Entry:
    if source.kind == "study":
        return describe_study(StudyFolder.open(source.path))
    is_run = source.kind == "run"
    entry = describe_run(RunFolder(source.path)) if is_run else describe_evaluation(Evaluation.open(source.path))
    for each in (entry.id, entry.tags.get("looped.model.run") or entry.id):
        if not each.isalnum():  # ids go into MLflow's search strings
            raise UserError(f"{source.path}: {each!r} is not an id that Looped gave")
    return entry


def _tie_members(mirror: "Mirror", study: StudyFolder, study_run: str) -> None:
    members = {str(member.run.path): member for member in reversed(study.members) if not member.is_other_run}
    key, study_id = id_tag(study)
    tied = {run.data.tags.get("looped.folder"): run for run in mirror.search(f"tags.`{key}` = '{study_id}'")}
    for folder in tied.keys() | members.keys():
        for run in [tied[folder]] if folder in tied else mirror.at("run", Path(folder)):
            mirror.set_tags(run, membership(study, study_run, members.get(folder), run.data.tags))
