"""Where a run's first weights come from: random draws, a checkpoint, `train.init_from` or `train.fork_from`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from data_prep import Manifest, tokenizer_hash
from looped_common.errors import UserError
from looped_common.progress import warn
from pipeline.model import LoopedLM, ModelConfig, ModelFolder
from pipeline.model.config import FAMILIES
from pipeline.model.cost import skeleton
from pipeline.model.folder import TOKENIZER
from pipeline.model.looped_lm import assemble, check_probe
from pipeline.model.probe import source_hash
from pipeline.model.registry import LOADED
from pipeline.runs.freshness import identify_weights
from pipeline.train.checkpoints import INDEX, Checkpoint
from pipeline.train.config import OPTIONAL_RECIPE, RunConfig
from pipeline.train.cost import mean_flops_per_token
from pipeline.train.optimizers import assign_rules
from pipeline.train.schedule import Schedule

_TRUNK_KEYS = ("family", "variant", *FAMILIES["qwen"])
# A fork keeps the optimizer's state and goes on through the same shuffled streams.
_FORK_KEEPS = ("model.", "train.seed", "train.global_batch", "optim.name", "optim.muon_adapters")


def first_model(config: RunConfig, checkpoint: Checkpoint | None) -> LoopedLM:
    if checkpoint:
        return assemble(config.model, ModelFolder.open(checkpoint.path).read_weights(), checkpoint.path)
    torch.manual_seed(config.train.seed)
    weights: dict[str, torch.Tensor] = dict(LoopedLM(config.model).named_parameters())
    if config.train.init_from:
        weights |= ModelFolder.open(config.train.init_from).read_weights()
    return assemble(config.model, weights, "train.init_from", copy=bool(config.train.init_from))


def check_code(folder: ModelFolder, config: RunConfig) -> None:
    """Stop if the model no longer computes what it did. It is loaded only if its code may have changed."""
    probe, plugins = folder.checks.get("probe"), folder.config.plugins
    may_differ = probe and (probe["source"] != source_hash() or plugins)
    if may_differ and not config.run.allow_changed_code and all(code in LOADED for code in plugins):
        check_probe(assemble(folder.config, folder.read_weights(), copy=False).eval(), folder, False)


def check_origin(config: RunConfig, manifest: Manifest, schedule: Schedule) -> dict[str, Any] | None:
    """Refuse a parent that does not fit, and describe one that does."""
    kind = "fork_from" if config.train.fork_from else "init_from"
    if not (path := config.train.parent):
        return None
    parent = ModelFolder.open(path)
    if (parent.path / TOKENIZER).is_file() and tokenizer_hash(parent.tokenizer) != manifest.tokenizer_hash:
        raise UserError(f"train.{kind}: {path} has another tokenizer than the data; pack with {parent.tokenizer}")
    _check_layers(config.model, parent.config, kind)
    if set(parent.config.plugins) - set(config.model.plugins) and not config.run.allow_changed_code:
        files = ", ".join(map(str, parent.plugin_files().values()))
        raise UserError(
            f"train.{kind}: {path} was made with other plugin code; add plugins=[{files}] "
            "to use that, or run.allow_changed_code=true to go on under yours"
        )
    lineage = parent.lineage
    origin = {"kind": kind, "path": path, "run_id": lineage.get("run_id"), "step": lineage.get("step")}
    if (before := parent.config.branch_scale) != (now := config.model.branch_scale):
        warn(f"train.{kind}: scaled its branches by {before:g}, not {now:g}; model.residual_scale={before} keeps that")
    if kind == "fork_from":
        _check_fork(config, parent, schedule)
        taken = {lineage["data_fingerprint"]: lineage["step"] * config.train.global_batch}
        origin["sequences_taken"] = lineage.get("sequences_taken", taken)
        if parent.config.layout != config.model.layout:
            as_parent = config.model_copy(update={"model": parent.config})
            origin["flops_per_token"] = mean_flops_per_token(as_parent, manifest.seq_len)
    else:
        _check_init(config.model, parent.config)
    check_code(parent, config)
    return origin | {key: lineage[key] for key in lineage.keys() & {"end_tokens"}} | identify_weights(parent.weights)


def _check_layers(ours: ModelConfig, theirs: ModelConfig, kind: str) -> None:
    if replace(ours.shape, loops=1) != replace(theirs.shape, loops=1):
        raise UserError(
            f"model.layout: is {ours.layout}, but {theirs.layout} in train.{kind}; only the loop count may differ"
        )


def _check_init(ours: ModelConfig, theirs: ModelConfig) -> None:
    adapters = [key for key in ("initial", "history", "time") if getattr(theirs, key) != "none"]
    for key in (*_TRUNK_KEYS, *adapters):
        if (new := getattr(ours, key)) != (old := getattr(theirs, key)):
            raise UserError(f"model.{key}: is {new}, but {old} in train.init_from; leave it out")
    if "history" in adapters and ours.history_window < theirs.history_window:
        raise UserError(f"model.history_window: must be at least train.init_from's {theirs.history_window}")


def _check_fork(config: RunConfig, parent: ModelFolder, schedule: Schedule) -> None:
    if not (parent.path / INDEX).is_file():
        raise UserError(f"train.fork_from: {parent.path} is no checkpoint; name a folder in a run's checkpoints/")
    checkpoint, lineage = Checkpoint.open(parent.path), parent.lineage
    before, step = OPTIONAL_RECIPE | lineage["recipe"], checkpoint.step
    for key, value in (OPTIONAL_RECIPE | config.recipe()).items():
        if key.startswith(_FORK_KEEPS) and key != "model.layout" and value != (old := before.get(key, value)):
            raise UserError(f"{key}: a fork must keep its parent's {old}, not {value}; train.init_from starts afresh")
    stored = checkpoint.moment_names()
    for name, rule in assign_rules(skeleton(config.model), config.optim, config.codes).items():
        if not {f"{name}/{moment}" for moment in rule.optimizer.moments} <= stored:
            raise UserError(f"train.fork_from: has no {rule.name} state for {name}; train.init_from starts afresh")
    if step >= schedule.steps:
        raise UserError(f"train.fork_from: is at step {step}, so a run of {schedule.steps} steps has nothing to do")
    if abs(schedule.lr(step) - lineage["lr"]) > 1e-6 * lineage["lr"]:
        warn(
            f"the parent's learning rate at step {step} was {lineage['lr']:.3g}, and this schedule's is "
            f"{schedule.lr(step):.3g}; optim.warmup and optim.decay are fractions of the new length"
        )


def fork_checkpoint(config: RunConfig) -> Checkpoint | None:
    """Its step was logged by the parent."""
    path = config.train.fork_from
    return replace(Checkpoint.verified(Path(path)), record=None) if path else None
