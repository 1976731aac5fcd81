"""A run's files. They are the source of truth: status, MLflow and reports are all read from them.

Another node may have just written any of them, so each is looked for with `is_visible`, which NFS's cache cannot fool.
"""

import itertools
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
from looped_common.lock import WriterLock, is_held
from looped_common.progress import note, warn
from looped_common.yaml_files import dump_yaml, read_yaml
from pipeline.runtime import migrations
from pipeline.runtime.checkpoint import Checkpoint
from pipeline.runtime.experiment import TEACHER, Experiment
from pipeline.runtime.provenance import code_state, package_versions
from pipeline.runtime.weights import CHECKS, CONFIG, WEIGHTS, content_hash, identify_weights, stamp_of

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
        """A run stays finished if its weights are deleted."""
        return self.has_weights() or [attempt.outcome for attempt in self.attempts()[-1:]] == ["finished"]

    def has_weights(self) -> bool:
        return is_visible(self.model / CONFIG) and is_visible(self.model / WEIGHTS)

    def has_lost_weights(self) -> bool:
        return self.is_finished() and not self.has_weights()

    def has_progress(self) -> bool:
        return self.is_finished() or bool(self.checkpoint_steps()) or next(self.metrics(), None) is not None

    def has_begun(self) -> bool:
        """Whether the folder holds a run that has taken a step. Until then, another experiment may take the folder."""
        return self.exists() and self.has_progress()

    def is_in_use(self) -> bool:
        """Whether the run is being trained, evaluated or analysed."""
        return any(map(is_held, (*self.path.glob("*.lock"), *self.path.glob("*/*.lock"))))

    def holds_only_its_own(self) -> bool:
        """Whether the folder holds only training's files. `run.dir` may have named a folder with other things in it."""
        return all(name in _WRITTEN_IN_TRAINING or name.startswith(".launch") for name in _names_in(self.path))

    def state(self) -> str:
        """`not started`, `running`, `killed`, or the last attempt's outcome."""
        if self.is_finished():
            return "finished"
        was_held = is_held(self.lock)  # check before and after, as a run may begin or end meanwhile
        if not (attempts := self.attempts()):
            return "not started"
        return attempts[-1].outcome or ("running" if was_held or is_held(self.lock) else "killed")

    def create(self, info: dict[str, Any], manifest: dict[str, Any]) -> None:
        write_json(self.path / "data_manifest.json", manifest)
        write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, **info})

    def why_weights_are_gone(self) -> str:
        if self.checkpoint_steps():
            return f"its weights are gone; `looped train {self.path / 'config.yaml'}` gets them back from a checkpoint"
        return "its weights are gone, and it has no checkpoint; to train it again, move its folder away"

    def info(self) -> dict[str, Any]:
        return migrations.upgrade_run(read_json(self.path / "run.json", FORMAT_VERSION))

    def update(self, changes: dict[str, Any]) -> None:
        write_json(self.path / "run.json", read_json(self.path / "run.json", FORMAT_VERSION) | changes)

    def sources(self) -> list[dict[str, Any]]:
        """The run's data folders, in the order in which they are blended."""
        return migrations.sources_of(self.info(), self.path)

    def experiment(self) -> Experiment:
        info = self.info()
        sources, parent = migrations.sources_of(info, self.path), info["parent"]
        settings = migrations.length_of(info, self.path) | (
            {f"train.{parent['kind']}": parent["path"]} if parent else {}
        )
        settings["data.path"] = "" if info["recipe"]["data.mix"] else sources[0]["name"]
        data = {source["fingerprint"]: source["weight"] for source in sources}
        models = {"parent": parent and parent["weights_sha256"], "teacher": None}
        if teacher := info["teacher"]:
            settings[TEACHER], models["teacher"] = teacher["path"], teacher["content_sha256"]
        return Experiment.from_stored(info["recipe"], settings=settings, data=data, code=info["code"], **models)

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

    @property
    def final_checkpoint(self) -> Path:
        return self.checkpoint(self.info()["steps"])

    def trained_weights(self) -> str | None:
        """The hash of the weights that training ended with, if any file still records it."""
        with suppress(UserError):
            return Checkpoint.open(self.final_checkpoint).sha256[WEIGHTS]
        with suppress(UserError):
            return self.info().get("weights_sha256") or read_json(self.model / CHECKS).get("weights_sha256")
        return migrations.weights_first_scored(self.info(), self.path)

    def has_changed_weights(self) -> bool:
        """Whether model/ holds other weights than training ended with, through damage or on purpose."""
        trained = self.has_weights() and self.trained_weights()
        return bool(trained) and trained != identify_weights(self.model / WEIGHTS, self.info())["weights_sha256"]

    def describe_state(self) -> str:
        """`state`, and what has become of a finished run's weights. It hashes them only if they were touched."""
        if self.has_lost_weights():
            return "finished, weights gone"
        stamp = self.has_weights() and self.info().get("weights_stamp")
        return "finished, weights changed" if stamp and self.has_changed_weights() else self.state()

    def install_model(self, checkpoint: Checkpoint) -> None:
        """Make `checkpoint` the final model. Other weights that stand there are set aside, never overwritten."""
        weights, trained = self.model / WEIGHTS, checkpoint.sha256[WEIGHTS]
        if weights.is_file() and content_hash(weights) != trained:
            places = (self.path / f"model-set-aside-{number}" for number in itertools.count(1))
            aside = self.model.rename(next(place for place in places if not place.exists()))
            warn(f"{self.model}: held other weights than training ended with; they are kept in {aside}")
        self.update({"weights_sha256": trained, "weights_stamp": None})
        checkpoint.copy_model(self.model)
        self.update({"weights_stamp": stamp_of(weights)})

    def restore_changed_model(self) -> None:
        if self.has_changed_weights() and not self._restore():
            raise UserError(
                f"{self.model}: holds other weights than training ended with, and no checkpoint has those; put them "
                f"back, or move {self.model} away and run this again. `looped eval` scores them as they are"
            )

    def restore_deleted_model(self) -> None:
        """Restore deleted weights from the last checkpoint, if it has them."""
        if self.has_lost_weights():
            self._restore()

    def _restore(self) -> bool:
        # Every rank of an evaluation may find the weights gone.
        with suppress(UserError), WriterLock(self.path / ".restoring.lock", wait=True):
            if not self.has_weights() or self.has_changed_weights():
                self.install_model(checkpoint := Checkpoint.verified(self.final_checkpoint))
                note(f"{self.model}: is restored from {checkpoint.path.name}")
            return True
        return False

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
                records = list(_records(file.readlines()[1 if start else 0 :]))  # the tail may start within a line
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
        upgraded = map(migrations.upgrade_attempt, contents)
        return [Attempt(**{key: each[key] for key in each if key != "format_version"}) for each in upgraded]

    def hosts(self) -> set[str]:
        """The hosts that led the run's attempts, as far as their records can be read."""
        with suppress(UserError, OSError):
            return {attempt.host for attempt in self.attempts()}
        return set()

    def begin_attempt(self, ranks: int, device: str) -> int:
        number, job = len(self.attempts()) + 1, os.environ.get("SLURM_JOB_ID")
        host = socket.gethostname()
        self._write_attempt(Attempt(number, time.time(), host, job, ranks, device, code_state(), package_versions()))
        return number

    def end_attempt(self, number: int, outcome: Outcome, reason: str) -> None:
        """The first reason given is kept: when one rank fails, the others fail after it."""
        with suppress(OSError):  # the attempt may have failed on a full disk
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


def weights_at(path: Path) -> str | None:
    """The hash of the weights in a model folder, a checkpoint or a finished run, even if the run's were deleted."""
    for folder in (path, path / "model"):
        if (folder / WEIGHTS).is_file():
            return content_hash(folder / WEIGHTS)
    run = run_of(path)
    return run.trained_weights() if run and run.is_finished() else None


def run_of(model: Path) -> RunFolder | None:
    """The run that `model` is, or whose final model it is."""
    run = RunFolder(model.parent if model.name == "model" else model)
    return run if run.exists() else None
