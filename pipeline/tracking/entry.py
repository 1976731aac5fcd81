"""What one MLflow run should hold, as plain data."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

Kind = Literal["run", "evaluation", "study"]
Status = Literal["SCHEDULED", "RUNNING", "FINISHED", "FAILED", "KILLED"]


class Point(NamedTuple):
    key: str
    step: int
    value: float
    time: int  # milliseconds
    dataset: "Dataset | None" = None


@dataclass(frozen=True)
class Dataset:
    name: str
    fingerprint: str
    context: Literal["training", "validation", "tasks"]
    path: str
    profile: dict[str, Any]

    @property
    def digest(self) -> str:
        return self.fingerprint[:32]  # MLflow takes 36 characters; the profile has them all


@dataclass(frozen=True)
class Model:
    path: str
    step: int


@dataclass
class Entry:
    kind: Kind
    id: str
    name: str
    folder: Path
    status: Status
    started: float
    ended: float | None = None
    params: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    curves: list[Point] = field(default_factory=list)  # in the order of their steps
    scores: list[Point] = field(default_factory=list)
    datasets: list[Dataset] = field(default_factory=list)
    model: Model | None = None
    artifacts: dict[str, bytes] = field(default_factory=dict)


def safe_name(text: str) -> str:
    """`text` as one part of an MLflow key."""
    return re.sub(r"[^\w\-. ]", "_", text.replace("/", ".")).strip(". ")[:200] or "_"


def milliseconds(seconds: float) -> int:
    return round(1000 * seconds)


def read_files(folder: Path, names: list[str], prefix: str = "") -> dict[str, bytes]:
    """Those of the files that exist, as artifacts."""
    return {prefix + name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
