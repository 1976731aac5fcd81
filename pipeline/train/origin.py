"""Where a run's first weights come from: random draws, `train.init_from` or `train.fork_from`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from data_prep import Manifest, tokenizer_hash
from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.progress import warn
from pipeline.model import LoopedLM, ModelError, ModelFolder
from pipeline.model.config import FAMILIES
from pipeline.model.folder import assemble
from pipeline.model.storage import TOKENIZER
from pipeline.runtime.weights import identify_weights
from pipeline.train.checkpoints import INDEX, Checkpoint
from pipeline.train.config import RunConfig
from pipeline.train.schedule import Schedule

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
