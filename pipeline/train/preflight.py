"""Every check that can be made before a worker starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep import Manifest, ShardReader, read_manifest
from looped_common.errors import UserError
from looped_common.progress import format_count
from looped_common.settings import Tree
from pipeline.runtime.run_folder import RunFolder
from pipeline.train.batches import BatchShape
from pipeline.train.config import RunConfig
from pipeline.train.naming import run_dir
from pipeline.train.origin import check_origin, has_changed
from pipeline.train.schedule import Schedule


class OtherRun(UserError):
    """The run folder holds another experiment."""


@dataclass(frozen=True)
class Job:
    """A config that has been checked against its data and its run folder, with nothing left to defaults."""

    config: RunConfig
    data: Path
    manifest: Manifest
    schedule: Schedule
    run: RunFolder
    parent: dict[str, Any] | None

    @property
    def recipe(self) -> Tree:
        """What may not change while the run lasts."""
        return _recipe(self.config, self.manifest, self.schedule)

    @property
    def milestones(self) -> set[int]:
        stable = self.schedule.last_stable_step
        return {stable if step == "stable" else step for step in self.config.train.milestones}


def with_absolute_paths(config: RunConfig) -> RunConfig:
    """The same config from any working directory."""
    paths = {
        "run.dir": str(run_dir(config)),
        "run.root": config.run.root,
        "data.path": config.data.path,
        "train.init_from": config.train.init_from,
        "train.fork_from": config.train.fork_from,
    }
    return config.updated({key: str(Path(path).expanduser().absolute()) for key, path in paths.items() if path})


def check_settings(config: RunConfig, ranks: int) -> None:
    """The checks that need no data."""
    if not config.data.path:
        raise UserError("data.path is missing; name a folder that `looped data prepare` wrote")
    if not (config.train.tokens or config.train.steps):
        raise UserError("train.tokens is missing; set it, or train.steps")
    BatchShape.derive(config.train, ranks)


def preflight(config: RunConfig, ranks: int) -> Job:
    check_settings(config, ranks)
    config = with_absolute_paths(config)
    data = Path(str(config.data.path))
    manifest = read_manifest(data)
    config = config.updated({"model.max_position_embeddings": config.model.max_position_embeddings or manifest.seq_len})
    schedule = Schedule(config.optim, config.total_steps(manifest.seq_len) or 0)
    run = RunFolder(run_dir(config))
    _check_unchanged(run, _recipe(config, manifest, schedule))
    _check_data(config, data, manifest, schedule.steps)
    # Once the run has a checkpoint of its own, its parent is no longer needed.
    parent = run.info()["parent"] if run.checkpoint_steps() else check_origin(config, manifest, schedule)
    return Job(config, data, manifest, schedule, run, parent)


def _recipe(config: RunConfig, manifest: Manifest, schedule: Schedule) -> Tree:
    recipe = config.recipe() | {"train.steps": schedule.steps, "data.fingerprint": manifest.fingerprint}
    del recipe["train.tokens"]
    return recipe


def _check_data(config: RunConfig, data: Path, manifest: Manifest, steps: int) -> None:
    if manifest.vocab_size > config.model.vocab_size:
        raise UserError(
            f"model.vocab_size: is {config.model.vocab_size}, but {data} has token ids up to "
            f"{manifest.vocab_size - 1}; set it to {manifest.vocab_size} or more"
        )
    available, needed = len(ShardReader(data, "train")), steps * config.train.global_batch
    ShardReader(data, "val")
    if not available:
        raise UserError(f"{data}: has no training sequences; prepare more text")
    if needed > available and not config.train.allow_repeats:
        raise UserError(
            f"{data}: has {available:,} training sequences ({format_count(available * manifest.seq_len)} tokens), but "
            f"{steps:,} steps need {needed:,}; prepare more, train less, or set train.allow_repeats=true"
        )


def _check_unchanged(run: RunFolder, recipe: Tree) -> None:
    if not run.has_progress():
        return
    if not run.exists():
        raise OtherRun(f"{run.path}: holds a model or checkpoints but is not a run; choose another run.dir")
    before = run.info()["recipe"]
    # Only the keys that it was started with, so that a release which adds one can still resume it.
    changes = [f"{key}: {old} -> {recipe.get(key)}" for key, old in before.items() if recipe.get(key) != old]
    if (parent := run.info()["parent"]) and has_changed(parent):
        changes.append(f"train.{parent['kind']}: {parent['path']} now holds other weights")
    if changes:
        raise OtherRun(
            f"{run.path}: was started with another recipe ({'; '.join(changes)}); restore it, or choose a new "
            "run.dir, with train.fork_from to go on from a checkpoint"
        )
