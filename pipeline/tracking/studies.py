"""A study as an entry, and the tags that tie its members to it."""

import re
from collections.abc import Mapping

from looped_common.files import sha256_json
from pipeline.runs.study_folder import RECORD, Member, StudyFolder
from pipeline.tracking.entry import Entry, Status, read_files, safe_name

PARENT = "mlflow.parentRunId"


def describe_study(study: StudyFolder) -> Entry:
    runs = [member.run for member in study.members if member.run.exists()]
    written = (study.path / RECORD).stat().st_mtime
    ended = max((attempt.ended or attempt.started for run in runs for attempt in run.attempts()), default=None)
    report = sorted(path.relative_to(study.report).as_posix() for path in study.report.rglob("[!.]*"))
    status = _status(study)
    return Entry(
        kind="study",
        id=_study_id(study),
        name=study.name,
        folder=study.path,
        status=status,
        started=min((run.info()["created"] for run in runs), default=written),
        ended=None if status == "RUNNING" else ended,
        tags={"mlflow.note.content": _table(study.members)},
        artifacts=read_files(study.report, report, "report/"),
    )


def study_tag(study: StudyFolder) -> str:
    return f"study.{safe_name(study.name)}"


def id_tag(study: StudyFolder) -> tuple[str, str]:
    """Its key and value on the members. Studies in different folders may have one name."""
    return f"study_id.{safe_name(study.name)}", _study_id(study)


def _study_id(study: StudyFolder) -> str:
    return sha256_json(str(study.path))[:32]


def membership(study: StudyFolder, study_run: str, member: Member | None, held: Mapping[str, str]) -> dict[str, str]:
    """The tags to set on a run that holds the tags `held`; an empty one is removed. `member` is None if it has left.

    MLflow gives a run one parent. Of several studies, the first by name is the parent and names the arm.
    """
    ours = study_tag(study)
    arm, baseline = (member.arm, member.baseline or "") if member else ("", "")
    id_key, study_id = id_tag(study)
    tags = {ours: arm, f"baseline.{safe_name(study.name)}": baseline, id_key: study_id if member else ""}
    if not any(key.startswith("study.") and key < ours for key in held):
        tags |= {PARENT: study_run if member else "", "arm": arm, "baseline": baseline}
    return tags


def _status(study: StudyFolder) -> Status:
    states = {"failed" if member.error else member.run.state() for member in study.members}
    if "running" in states:
        return "RUNNING"
    if states & {"failed", "diverged"}:
        return "FAILED"
    return "FINISHED" if states <= {"finished"} else "SCHEDULED"


def _table(members: list[Member]) -> str:
    """It also lists the members that have no run yet, or whose parent is another study."""
    rows = [(m.arm, m.seed, m.baseline or "", m.run.path.name, m.error or m.run.state()) for m in members]
    lines = ["| " + " | ".join(_as_text(str(cell)) for cell in row) + " |" for row in rows]
    return "\n".join(["| arm | seed | baseline | run | state |", "|---|---|---|---|---|", *lines])


def _as_text(cell: str) -> str:
    return re.sub(r"[^\w .,-]|_", lambda match: f"&#{ord(match[0])};", " ".join(cell.split())[:200])
