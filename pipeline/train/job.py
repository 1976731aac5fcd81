"""A config checked against its data, its run folder and its parent, before a worker starts."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from data_prep import Manifest, ShardReader, read_manifest, tokenizer_hash
from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.progress import format_count, warn
from looped_common.settings import Tree
from pipeline.model import LoopedLM, ModelError, ModelFolder
from pipeline.model.config import FAMILIES
from pipeline.model.folder import TOKENIZER
from pipeline.model.looped_lm import assemble
from pipeline.runs.freshness import identify_weights
from pipeline.runs.run_folder import RunFolder
from pipeline.train.batches import BatchShape
from pipeline.train.checkpoints import INDEX, Checkpoint
from pipeline.train.config import RunConfig, run_dir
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


_TRUNK_KEYS = ("family", "variant", *FAMILIES["qwen"])
# A fork keeps the optimizer's state and goes on through the same shuffled stream.
_FORK_KEEPS = ("model.", "train.seed", "train.global_batch", "optim.name", "optim.muon_adapters")


def first_model(config: RunConfig, checkpoint: Checkpoint | None) -> LoopedLM:
    if checkpoint:
        return assemble(config.model, ModelFolder.open(checkpoint.path).read_weights(), checkpoint.path)
    torch.manual_seed(config.train.seed)
    model = LoopedLM(config.model)
    if config.train.init_from:
        weights = dict(model.named_parameters()) | ModelFolder.open(config.train.init_from).read_weights()
        return assemble(config.model, {name: tensor.detach() for name, tensor in weights.items()}, "train.init_from")
    return model


def check_origin(config: RunConfig, manifest: Manifest, schedule: Schedule) -> dict[str, Any] | None:
    """Refuse a parent that does not fit, and describe one that does."""
    kind = "fork_from" if config.train.fork_from else "init_from"
    if not (path := getattr(config.train, kind)):
        return None
    parent = ModelFolder.open(path)
    if (parent.path / TOKENIZER).is_file() and tokenizer_hash(parent.tokenizer) != manifest.tokenizer_hash:
        raise UserError(f"train.{kind}: {path} has another tokenizer than the data; pack with {parent.tokenizer}")
    if kind == "fork_from":
        _check_fork(config, parent, schedule)
    else:
        _check_init(config, parent)
    origin = {"kind": kind, "path": path, "run_id": parent.lineage.get("run_id"), "step": parent.lineage.get("step")}
    return origin | identify_weights(parent.weights)


def has_changed(parent: dict[str, Any]) -> bool:
    """Whether other weights now stand where a run's parent was. It may be gone: the run no longer needs it."""
    try:
        weights = ModelFolder.open(parent["path"]).weights
    except ModelError:
        return False
    return identify_weights(weights, parent)["weights_sha256"] != parent["weights_sha256"]


def _check_init(config: RunConfig, parent: ModelFolder) -> None:
    ours, theirs = asdict(config.model), asdict(parent.config)
    adapters = [key for key in ("initial", "history", "time") if theirs[key] != "none"]
    for key in (*_TRUNK_KEYS, *adapters):
        if ours[key] != theirs[key]:
            raise UserError(f"model.{key}: is {ours[key]}, but {theirs[key]} in train.init_from; leave it out")
    new, old = config.model.shape, parent.config.shape
    if (new.prelude, new.core, new.coda) != (old.prelude, old.core, old.coda):
        raise UserError(f"model.layout: is {new}, but {old} in train.init_from; only the loop count may differ")
    if "history" in adapters and ours["history_window"] < theirs["history_window"]:
        raise UserError(f"model.history_window: must be at least train.init_from's {theirs['history_window']}")


def _check_fork(config: RunConfig, parent: ModelFolder, schedule: Schedule) -> None:
    if not (parent.path / INDEX).is_file():
        raise UserError(f"train.fork_from: {parent.path} is no checkpoint; name a folder in a run's checkpoints/")
    step, lineage = read_json(parent.path / INDEX)["step"], parent.lineage
    for key, value in config.recipe().items():
        if key.startswith(_FORK_KEEPS) and value != (old := lineage["recipe"].get(key, value)):
            raise UserError(f"{key}: a fork must keep its parent's {old}, not {value}; train.init_from starts afresh")
    if step >= schedule.steps:
        raise UserError(f"train.fork_from: is at step {step}, so a run of {schedule.steps} steps has nothing to do")
    if abs(schedule.lr(step) - lineage["lr"]) > 1e-6 * lineage["lr"]:
        warn(
            f"the parent's learning rate at step {step} was {lineage['lr']:.3g}, and this schedule's is "
            f"{schedule.lr(step):.3g}; optim.warmup and optim.decay are fractions of the new length"
        )


def fork_checkpoint(config: RunConfig) -> Checkpoint | None:
    return Checkpoint.verified(Path(config.train.fork_from)) if config.train.fork_from else None
