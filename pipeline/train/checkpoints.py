"""A checkpoint is a model folder, plus the optimizer's state by parameter name and a file of checksums."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from looped_common.errors import UserError
from looped_common.files import atomic_file, read_json, sha256_file, sync_to_disk, write_json
from looped_common.progress import warn
from pipeline.model import ModelConfig
from pipeline.model.folder import CONFIG, WEIGHTS, write_model
from pipeline.model.looped_lm import probe_of
from pipeline.runs.run_folder import RunFolder

FORMAT_VERSION = 1
INDEX, MOMENTS, KEEP = "checkpoint.json", "optimizer.safetensors", "keep"


@dataclass(frozen=True)
class Snapshot:
    """The whole training state, on rank 0."""

    config: ModelConfig
    weights: dict[str, Tensor]
    moments: dict[str, Tensor]
    tokenizer: Path
    eos_token: str
    lineage: dict[str, Any]  # has the step, and the steps that were skipped
    record: dict[str, Any]  # the step's metrics, which are logged only after the validation that follows saving


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    skipped_steps: list[int]
    sha256: dict[str, str]
    record: dict[str, Any] | None

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        index = read_json(path / INDEX, FORMAT_VERSION)
        try:
            return cls(path, index["step"], index["skipped_steps"], index["sha256"], index.get("record"))
        except KeyError as error:
            raise UserError(f"{path / INDEX}: has no {error}") from error

    @classmethod
    def verified(cls, path: Path) -> "Checkpoint":
        checkpoint = cls.open(path)
        for name in {CONFIG, WEIGHTS, MOMENTS, *checkpoint.sha256}:
            if not (path / name).is_file() or sha256_file(path / name) != checkpoint.sha256.get(name):
                raise UserError(f"{path / name}: is missing or does not match its checksum")
        # The index cannot hold its own checksum, but config.json repeats what it says.
        lineage = read_json(path / CONFIG)["lineage"]
        if (lineage["step"], lineage["skipped_steps"]) != (checkpoint.step, checkpoint.skipped_steps):
            raise UserError(f"{path / INDEX}: disagrees with {CONFIG}")
        return checkpoint

    def copy_model(self, folder: Path) -> None:
        """config.json comes last, since a folder that has one counts as whole."""
        for name in [*(name for name in self.sha256 if name not in (MOMENTS, CONFIG)), CONFIG]:
            with atomic_file(folder / name) as temporary:
                shutil.copyfile(self.path / name, temporary)

    def moment_names(self) -> set[str]:
        with safe_open(self.path / MOMENTS, "pt") as file:
            return set(file.keys())

    def read_moment(self, name: str) -> Tensor:
        with safe_open(self.path / MOMENTS, "pt") as file:
            return file.get_tensor(name)


def save_checkpoint(run: RunFolder, snapshot: Snapshot) -> None:
    """Write under a hidden name, read it all back, and only then give it its real one."""
    step = snapshot.lineage["step"]
    path = run.checkpoint(step)
    staging = path.with_name(f".partial-{path.name}")
    try:
        config, weights, lineage = snapshot.config, snapshot.weights, snapshot.lineage
        write_model(
            staging, config, weights, snapshot.tokenizer, snapshot.eos_token, lineage, probe_of(config, weights)
        )
        save_file(snapshot.moments, staging / MOMENTS)
        shutil.copymode(staging / CONFIG, staging / MOMENTS)
        sync_to_disk(staging / MOMENTS)
        for name, tensors in ((WEIGHTS, snapshot.weights), (MOMENTS, snapshot.moments)):
            _compare(staging / name, tensors)
        sums = {
            str(file.relative_to(staging)): sha256_file(file) for file in sorted(staging.rglob("*")) if file.is_file()
        }
        index = {"step": step, "skipped_steps": lineage["skipped_steps"], "sha256": sums, "record": snapshot.record}
        write_json(staging / INDEX, {"format_version": FORMAT_VERSION, **index})
        sync_to_disk(staging)
        staging.rename(path)
        sync_to_disk(path.parent)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path}: could not be written ({error}); earlier checkpoints are whole: make room, and run this again"
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _compare(path: Path, tensors: dict[str, Tensor]) -> None:
    with safe_open(path, "pt") as file:
        if not all(file.get_tensor(name).equal(tensor) for name, tensor in tensors.items()):
            raise OSError(f"{path.name} reads back differently")


def prune(run: RunFolder, keep: int, milestones: Collection[int]) -> None:
    steps = run.checkpoint_steps()
    for step in set(steps) & set(milestones):
        (run.checkpoint(step) / KEEP).touch()  # so that it outlasts an attempt with other milestones
    for path in map(run.checkpoint, steps[:-keep]):
        if not (path / KEEP).exists():
            # Renamed first, so that a crash leaves nothing half-deleted under a checkpoint's name. What a reader
            # on NFS holds open cannot be deleted yet, and goes at the next start.
            shutil.rmtree(path.rename(path.with_name(f".partial-{path.name}")), ignore_errors=True)


def newest_checkpoint(run: RunFolder) -> Checkpoint | None:
    """The newest whole one. Damaged ones after it are renamed, to make way for saving their steps again."""
    for leftover in run.checkpoints.glob(".partial-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    damaged: dict[Path, UserError] = {}
    for path in map(run.checkpoint, reversed(run.checkpoint_steps())):
        try:
            checkpoint = Checkpoint.verified(path)
        except UserError as error:
            damaged[path] = error
            continue
        for other, problem in damaged.items():
            aside = other.with_name(f"damaged-{other.name}")
            shutil.rmtree(aside, ignore_errors=True)
            other.rename(aside)
            warn(f"{problem}; that checkpoint is damaged (kept as {aside.name}), so falling back to {path.name}")
        return checkpoint
    if damaged:
        problem = next(iter(damaged.values()))
        raise UserError(
            f"{problem}, and no checkpoint is whole; restore one, or move {run.checkpoints} away to restart"
        )
    return None
