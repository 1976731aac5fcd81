"""A run's files. They are the truth: status, MLflow and reports are all read from them.

Another node may have just written any of them, so each is looked for with `is_visible`, which NFS's cache cannot fool.
"""

import json
import math
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from looped_common.errors import UserError
from looped_common.files import is_visible, read_json, sync_to_disk, write_json, write_text
from looped_common.lock import is_held
from looped_common.yaml_files import dump_yaml, read_yaml
from pipeline.runs.provenance import code_state, only_code, package_versions

FORMAT_VERSION = 1
Outcome = Literal["finished", "stopped", "diverged", "failed"]
_WRITTEN_IN_TRAINING = {
    "run.json", "config.yaml", "data_manifest.json", "deepspeed.json", "metrics.jsonl", "writer.lock",
    "attempts", "checkpoints", "plugins", "profile",
}  # fmt: skip


@dataclass(frozen=True)
class Attempt:
    """One launch of a run. It has no outcome while it lasts, or if it was killed."""

    number: int
    started: float
    host: str
    slurm_job: str | None
    ranks: int
    device: str
    code: dict[str, Any]  # commit and diff
    packages: dict[str, str]
    from_step: int | None = None
    ended: float | None = None
    outcome: Outcome | None = None
    reason: str = ""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def evaluation(self) -> Path:
        return self.path / "eval"

    @property
    def analysis(self) -> Path:
        return self.path / "analysis"

    @property
    def latency(self) -> Path:
        return self.path / "latency"

    @property
    def lock(self) -> Path:
        return self.path / "writer.lock"

    @property
    def launch_lock(self) -> Path:
        """Held by the command that starts the ranks, while rank 0 holds `lock`."""
        return self.path / ".launching.lock"

    @property
    def _metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def exists(self) -> bool:
        return is_visible(self.path / "run.json")

    def is_finished(self) -> bool:
        return is_visible(self.model / "config.json")

    def has_progress(self) -> bool:
        return self.is_finished() or bool(self.checkpoint_steps()) or next(self.metrics(), None) is not None

    def is_in_use(self) -> bool:
        """Whether it is being trained, evaluated or analysed."""
        return any(map(is_held, (*self.path.glob("*.lock"), *self.path.glob("*/*.lock"))))

    def holds_only_its_own(self) -> bool:
        """`run.dir` may have named a folder that holds other things too."""
        return all(name in _WRITTEN_IN_TRAINING or name.startswith(".launch") for name in _names_in(self.path))

    def state(self) -> str:
        """`not started`, `running`, `killed`, or the last attempt's outcome."""
        if self.is_finished():
            return "finished"
        was_held = is_held(self.lock)  # before and after, or a run that begins or ends meanwhile would look killed
        if not (attempts := self.attempts()):
            return "not started"
        return attempts[-1].outcome or ("running" if was_held or is_held(self.lock) else "killed")

    def create(self, info: dict[str, Any], manifest: dict[str, Any]) -> None:
        write_json(self.path / "data_manifest.json", manifest)
        write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, **info})

    def info(self) -> dict[str, Any]:
        return read_json(self.path / "run.json", FORMAT_VERSION)

    def config(self) -> dict[str, Any]:
        return read_yaml(self.path / "config.yaml")

    def write_config(self, config: dict[str, Any]) -> None:
        write_text(self.path / "config.yaml", dump_yaml(config))

    def write_deepspeed_config(self, config: dict[str, Any]) -> None:
        write_json(self.path / "deepspeed.json", config)

    def trace(self, first: int, last: int) -> Path:
        return self.path / "profile" / f"steps-{first}-{last}.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:07}"

    def checkpoint_steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{7,})", name) for name in _names_in(self.checkpoints))
        return sorted(int(name[1]) for name in names if name)

    def metrics(self) -> Iterator[dict[str, Any]]:
        """One record per step. A line that a crash cut short is left out."""
        if is_visible(self._metrics):
            with self._metrics.open("rb") as file:
                yield from _records(file)

    def last_metrics(self, count: int) -> list[dict[str, Any]]:
        """The last records, without reading those before them."""
        if not is_visible(self._metrics):
            return []
        with self._metrics.open("rb") as file:
            size, tail = file.seek(0, os.SEEK_END), 512 * count
            while True:
                file.seek(start := max(size - tail, 0))
                records = list(_records(file.readlines()[1 if start else 0 :]))  # it may start within a line
                if len(records) >= count or not start:
                    return records[-count:]
                tail *= 4

    def append_metrics(self, record: dict[str, Any]) -> None:
        # JSON has no NaN.
        finite = {key: value if value is not None and math.isfinite(value) else None for key, value in record.items()}
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")

    def flush_metrics(self) -> None:
        sync_to_disk(self._metrics)

    def rewind(self, attempt: int, step: int) -> None:
        """Forget the steps after `step`, which `attempt` is about to take again."""
        write_text(self._metrics, "".join(json.dumps(row) + "\n" for row in self.metrics() if row["step"] <= step))
        self._write_attempt(replace(self.attempts()[attempt - 1], from_step=step))

    def attempts(self) -> list[Attempt]:
        names = sorted(name for name in _names_in(self.path / "attempts") if re.fullmatch(r"\d+\.json", name))
        contents = (read_json(self.path / "attempts" / name, FORMAT_VERSION) for name in names)
        attempts = (Attempt(**{key: each[key] for key in each if key != "format_version"}) for each in contents)
        # Releases before 0.3.0 recorded the changes to every file of the checkout.
        return [replace(each, code=each.code | {"diff": only_code(each.code.get("diff"))}) for each in attempts]

    def hosts(self) -> set[str]:
        """Those that led its attempts, as far as their records can be read."""
        with suppress(UserError, OSError):
            return {attempt.host for attempt in self.attempts()}
        return set()

    def begin_attempt(self, ranks: int, device: str) -> int:
        number, job = len(self.attempts()) + 1, os.environ.get("SLURM_JOB_ID")
        host = socket.gethostname()
        self._write_attempt(Attempt(number, time.time(), host, job, ranks, device, code_state(), package_versions()))
        return number

    def end_attempt(self, number: int, outcome: Outcome, reason: str) -> None:
        """The first reason given stands: when one rank fails, the others fail after it."""
        with suppress(OSError):  # a full disk may be the very reason
            attempt = self.attempts()[number - 1]
            if attempt.outcome is None:
                self._write_attempt(replace(attempt, ended=time.time(), outcome=outcome, reason=reason))

    def _write_attempt(self, attempt: Attempt) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(attempt)}
        write_json(self.path / "attempts" / f"{attempt.number:04}.json", content)


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()] if is_visible(folder) and folder.is_dir() else []


def _records(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        try:
            yield json.loads(line)
        except ValueError:
            continue
