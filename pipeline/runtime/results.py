"""Whether a stored result is still valid, for evaluation, analysis, studies, the report, MLflow and model cards."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from looped_common.errors import UserError
from looped_common.files import read_json, read_text, write_json, write_text
from looped_common.lock import WriterLock
from pipeline.runtime.migrations import upgrade_result
from pipeline.runtime.run_folder import RunFolder, run_of
from pipeline.runtime.weights import WEIGHTS, content_hash, identify_weights

FORMAT_VERSION = 1
LOCK = ".lock"  # in a result's folder: two writers would leave one's record with the other's files
_LAUNCH_LOCK = ".launch.lock"
_DIFFERENCES = {
    "changed_code": "was made under other code than the model was saved with",
    "code": "was made before Looped's head or loss was edited",
}


class Status(NamedTuple):
    state: Literal["current", "weights gone", "out of date", "missing"]
    reason: str = ""  # worded to follow "the evaluation"

    @property
    def holds(self) -> bool:
        """Whether the result's numbers may be used."""
        return self.state in ("current", "weights gone")


@dataclass(frozen=True)
class Result:
    """A folder of numbers, and the record of what they were made from. The record is written last."""

    folder: Path
    kind: Literal["evaluation", "analysis", "latency"]

    @property
    def path(self) -> Path:
        return self.folder / f"{self.kind}.json"

    @property
    def _mark(self) -> Path:
        return self.folder / f"{self.kind}.out-of-date"

    def exists(self) -> bool:
        return self.path.is_file()

    @cached_property
    def record(self) -> dict[str, Any]:
        return upgrade_result(read_json(self.path, FORMAT_VERSION), self.kind, self.folder)

    def write(self, record: Mapping[str, Any], inputs: Mapping[str, str] | None = None) -> None:
        """`inputs` is from `hash_files`, for the files whose later editing makes this result out of date."""
        self._mark.unlink(missing_ok=True)
        write_json(self.path, {"format_version": FORMAT_VERSION, "code": None, **record, "inputs": inputs or {}})

    def status(self, of: RunFolder | Path | None = None, **expected: Any) -> Status:
        """Whether the result is still valid for `of`: a run as trained, a model folder, or the model that it names.

        `expected` has any fields that the record must have too.
        """
        status = self._compare(of, expected)
        return Status("out of date", read_text(self._mark)) if status.holds and self._mark.is_file() else status

    def answers(self, model: Path, **expected: Any) -> Status:
        """`status`, for a caller that could make the result again, and so knows all of its inputs."""
        if not self.exists() or not all((self.folder / name).is_file() for name in self.record["files"]):
            return Status("missing")
        return self._compare(model, expected)

    def mark(self, status: Status) -> None:
        """Store what `answers` found, for readers that know neither the current request nor the current code."""
        if status.holds:
            self._mark.unlink(missing_ok=True)
        elif status.state == "out of date" and self.exists():
            write_text(self._mark, status.reason)

    def _compare(self, of: RunFolder | Path | None, expected: Mapping[str, Any]) -> Status:
        if not self.exists():
            return Status("missing")
        weights = self._compare_weights(of)
        reason = next(self._faults({"changed_code": None, **expected}), None)
        return Status("out of date", reason) if reason and weights.holds else weights

    def _faults(self, expected: Mapping[str, Any]) -> Iterator[str]:
        if fault := self.record.get("fault"):
            yield fault
        for name, digest in self.record["inputs"].items():
            if Path(name).is_file() and content_hash(Path(name)) != digest:  # a file that has moved proves nothing
                yield f"was made from an earlier version of {Path(name).name}"
        for key, value in expected.items():
            if self.record[key] != value:
                yield _DIFFERENCES.get(key, "was made with other settings, tasks or data than are now asked for")

    def _compare_weights(self, of: RunFolder | Path | None) -> Status:
        measured, gone = self.record["weights_sha256"], Status("weights gone", "is of weights that are gone")
        model = of.model if isinstance(of, RunFolder) else of or Path(self.record["model"])
        found = (
            identify_weights(model / WEIGHTS, self.record)["weights_sha256"] if (model / WEIGHTS).is_file() else None
        )
        if of is None or (found == measured and isinstance(of, Path)):
            return Status("current") if found == measured else gone
        run = run_of(model)
        was_deleted = found is None and run and run.is_finished() and self.is_of_final_step(run)
        if found != measured and not was_deleted:
            return Status("out of date", "is of other weights than the model's")
        if run and run.trained_weights() not in (None, measured):
            return Status("out of date", "is of other weights than training ended with")
        return gone if was_deleted else Status("current")

    def is_of_final_step(self, run: RunFolder) -> bool:
        lineage, info = self.record["lineage"], run.info()
        return (lineage.get("run_id"), lineage.get("step")) == (info["id"], info["steps"])


def hash_files(paths: Iterable[Path]) -> dict[str, str]:
    return {str(path.resolve()): content_hash(path) for path in paths}


def make_output_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UserError(f"{path}: cannot be written to ({error.strerror}); choose another --out") from error


def claim(path: Path, held: ExitStack, subfolder: str = "") -> None:
    """Make a result's folder, and be its only writer until `held` closes."""
    make_output_folder(path)
    held.enter_context(WriterLock(path / LOCK))
    (path / subfolder).mkdir(exist_ok=True)


@contextmanager
def launching(path: Path) -> Iterator[None]:
    """Hold a lock while the ranks that write to `path` run. They take seconds to reach the result's own lock."""
    make_output_folder(path)
    with WriterLock(path / _LAUNCH_LOCK):
        with WriterLock(path / LOCK):
            pass
        yield
