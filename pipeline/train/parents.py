"""The models that a run builds on: the weights that it starts from, and its teacher. Each must fit the run."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from looped_common.errors import UserError, some_of
from looped_common.progress import note, warn, warn_once
from looped_common.settings import flatten
from pipeline.inference.loading import check_fits, open_parent, open_vocabulary
from pipeline.inference.migrations import upgrade_lineage
from pipeline.model import LoopedLM, ModelConfig, ModelFolder
from pipeline.model.config import FAMILIES
from pipeline.model.cost import skeleton
from pipeline.model.looped_lm import assemble, check_probe
from pipeline.model.probe import find_change, source_hash
from pipeline.model.registry import LOADED
from pipeline.runtime.checkpoint import INDEX, KEEP, MOMENTS, Checkpoint
from pipeline.runtime.experiment import Experiment
from pipeline.runtime.migrations import upgrade_recipe
from pipeline.runtime.weights import TOKENIZER, identify_weights
from pipeline.train.batches import Stream
from pipeline.train.config import RunConfig
from pipeline.train.cost import Inherited
from pipeline.train.freezing import as_patterns, freeze, trainable_parameters
from pipeline.train.migrations import flops_of_checkpoint
from pipeline.train.optimizers import Schedule, assign_rules
from pipeline.train.teacher import open_teacher

_TRUNK_KEYS = ("family", *FAMILIES["qwen"], "qkv_bias", "sliding_window", "layer_types")
# A fork keeps the optimizer's state and goes on through the same shuffled streams.
_FORK_KEEPS = ("model.", "train.seed", "train.global_batch", "optim.name", "optim.muon_adapters")


def first_model(config: RunConfig, checkpoint: Checkpoint | None) -> LoopedLM:
    """The model that an attempt starts with."""
    if checkpoint:
        model = assemble(config.model, ModelFolder.open(checkpoint.path).read_weights(), checkpoint.path)
        return freeze(model, config.train.trainable)
    torch.manual_seed(config.train.seed)
    model = LoopedLM(config.model)
    if config.train.init_from:
        parent = open_parent(config.train.init_from)
        parent.check_weights()
        # One tensor at a time, and not mapped, so that the weights are in memory once.
        with torch.no_grad(), safe_open(parent.weights, "pt", backend="pread") as file:
            for name in _check_tensors(config.model, parent)[0]:
                model.get_parameter(name).copy_(file.get_tensor(name))
    return freeze(assemble(config.model, dict(model.named_parameters()), copy=False), config.train.trainable)


def report_start(model: LoopedLM, config: RunConfig) -> None:
    """Say what `train.init_from` gave `model`, which is on the CPU, and whether it still gives its parent's outputs."""
    parent = open_parent(str(config.train.init_from))
    loaded, fresh = map(", ".join, _list_tensors(config.model, parent).values())
    note(f"train.init_from: loaded {loaded}; {f'starting fresh: {fresh}' if fresh else 'nothing starts fresh'}")
    if idle := [name for name in _check_tensors(config.model, parent)[1] if name not in trainable_parameters(model)]:
        warn(f"train.trainable: leaves out {some_of(idle)}, which start fresh and so are never trained")
    if points := (parent.checks.get("probe") or {}).get("points"):
        with suppress(Exception):  # a plugin may run only on a GPU
            # Each at its own loop count.
            is_same = not find_change(model.eval(), {"points": [points[0] | {"loops": config.model.shape.loops}]})
            note(f"train.init_from: the model {'starts' if is_same else 'does not start'} as its parent")
        model.train()


def check_code(folder: ModelFolder, config: RunConfig) -> None:
    """Stop if the model no longer computes what it did. The model is loaded only if its code may have changed."""
    probe, plugins = folder.checks.get("probe"), folder.config.plugins
    may_differ = probe and (probe["source"] != source_hash() or plugins)
    if may_differ and not config.run.allow_changed_code and all(code in LOADED for code in plugins):
        check_probe(assemble(folder.config, folder.read_weights(), copy=False).eval(), folder, False)


def lineage_of(origin: str | Path | None) -> dict[str, Any]:
    folder = open_parent(origin) if origin else None
    return upgrade_lineage(folder.lineage, folder.path) if folder else {}


def inherited_by(config: RunConfig, seq_len: int) -> Inherited:
    """The steps and FLOPs that a fork inherits. Nothing, unless the run is a fork whose checkpoint is there."""
    path = config.train.fork_from
    if not path or not Path(path, INDEX).expanduser().is_file():
        return Inherited()
    checkpoint = ModelFolder.open(path)
    return Inherited(checkpoint.lineage["step"], flops_of_checkpoint(checkpoint, config, seq_len))


def check_parent(config: RunConfig, stream: Stream, schedule: Schedule) -> dict[str, Any] | None:
    """Refuse a parent that does not fit, and describe one that does."""
    kind = "fork_from" if config.train.fork_from else "init_from"
    if not (path := config.train.parent):
        return None
    parent = open_parent(path)
    _check_vocabulary(parent, stream, kind)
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
        origin["flops"] = inherited_by(config, stream.sources[0].manifest.seq_len).flops
    else:
        _check_init(config.model, parent.config)
        origin |= _list_tensors(config.model, parent)
    check_code(parent, config)
    return origin | identify_weights(parent.weights)


def check_teacher(config: RunConfig, stream: Stream) -> None:
    teacher = open_teacher(config)
    _check_vocabulary(teacher, stream, "teacher")
    ours, theirs, manifest = config.model.vocab_size, teacher.config.vocab_size, stream.sources[0].manifest
    # With a tokenizer to compare, the sizes may differ by rows that no token uses.
    tokens = max(source.manifest.vocab_size for source in stream.sources)
    if theirs < tokens if (teacher.path / TOKENIZER).is_file() else theirs != ours:
        raise UserError(f"train.teacher: has {theirs} tokens, and the model {ours}; name one with the same vocabulary")
    if (context := teacher.config.max_position_embeddings) and context < manifest.seq_len:
        raise UserError(
            f"train.teacher: has a context of {context} tokens, and the data has sequences of {manifest.seq_len}; "
            f"pack the data with seq_len={context}, or name another teacher"
        )
    if (teacher.path / INDEX).is_file() and not (teacher.path / KEEP).exists():
        warn_once(f"train.teacher: its own run may delete this checkpoint, unless you create {teacher.path / KEEP}")
    is_plain = teacher.config.shape.loops == 1 and "loop_mix" not in teacher.config.extensions
    if is_plain and (loops := config.train.teacher_loops or 1) > 1:
        warn_once(f"train.teacher_loops: the teacher was never trained to loop, so at {loops} loops it may teach noise")
    check_code(teacher, config)


def _check_vocabulary(model: ModelFolder, stream: Stream, key: str) -> None:
    if (model.path / TOKENIZER).is_file():
        vocabulary = open_vocabulary(model)
        try:
            for source in stream.sources:
                check_fits(source.folder, vocabulary)
        except UserError as error:
            raise UserError(f"train.{key}: {error}") from error


def _check_layers(ours: ModelConfig, theirs: ModelConfig, kind: str) -> None:
    if replace(ours.shape, loops=1) != replace(theirs.shape, loops=1):
        raise UserError(
            f"model.layout: is {ours.layout}, but {theirs.layout} in train.{kind}; only the loop count may differ"
        )


def _check_init(ours: ModelConfig, theirs: ModelConfig) -> None:
    adapters = [key for key in ("initial", "history", "time") if getattr(theirs, key) != "none"]
    now, before = (flatten({"options": each.options}) | each.all_keys() for each in (ours, theirs))
    own = []
    if theirs.variant != "standard":  # its weights mean the same only to that variant, or to one that builds on it
        is_known = all(code in LOADED for code in theirs.plugins)
        if ours.variant != theirs.variant and is_known and not issubclass(ours.part("variant"), theirs.part("variant")):
            raise UserError(
                f"model.variant: is {ours.variant}, but {theirs.variant} in train.init_from; keep that, or subclass it"
            )
        own = [key for key in now | before if key.startswith(ours.part("variant").fixed_keys)]
    for key in (*_TRUNK_KEYS, *adapters, *own):
        if (new := now.get(key)) != (old := before.get(key)):
            raise UserError(f"model.{key}: is {new}, but {old} in train.init_from; leave it out")
    if "history" in adapters and ours.history_window < theirs.history_window:
        raise UserError(f"model.history_window: must be at least train.init_from's {theirs.history_window}")


def _list_tensors(ours: ModelConfig, parent: ModelFolder) -> dict[str, list[str]]:
    loaded, fresh = _check_tensors(ours, parent)
    return {"loaded": as_patterns(loaded, fresh), "fresh": as_patterns(fresh, loaded)}


def _check_tensors(ours: ModelConfig, parent: ModelFolder) -> tuple[list[str], list[str]]:
    """The names of the parameters that the parent has, and of the rest."""
    shapes = {name: list(each.shape) for name, each in skeleton(ours).named_parameters()}
    with safe_open(parent.weights, "pt") as file:
        stored = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (it is no dict)
    for name in (name for name in stored if shapes.get(name) != stored[name]):
        fate = f"would have the shape {shapes[name]}, not {stored[name]}" if name in shapes else "would be dropped"
        raise UserError(f"train.init_from: its tensor {name} {fate}; keep the parent's settings for that part")
    return [name for name in shapes if name in stored], [name for name in shapes if name not in stored]


def _check_fork(config: RunConfig, parent: ModelFolder, schedule: Schedule) -> None:
    if not (parent.path / INDEX).is_file():
        raise UserError(f"train.fork_from: {parent.path} is no checkpoint; name a folder in a run's checkpoints/")
    lineage, step, ours = parent.lineage, parent.lineage["step"], config.experiment()
    theirs = Experiment.from_stored(upgrade_recipe(lineage["recipe"]))
    for key in theirs.differences(ours):
        if key.startswith(_FORK_KEEPS) and key != "model.layout":
            old, new = theirs.settings.get(key), ours.settings.get(key)
            raise UserError(f"{key}: a fork must keep its parent's {old}, not {new}; train.init_from starts afresh")
    with safe_open(parent.path / MOMENTS, "pt") as file:
        stored = set(file.keys())
    for name, rule in assign_rules(config.skeleton(), config.optim, config.codes).items():
        if not {f"{name}/{moment}" for moment in rule.optimizer.moments} <= stored:
            raise UserError(f"train.fork_from: has no {rule.name} state for {name}; train.init_from starts afresh")
    if step >= schedule.steps:
        raise UserError(f"train.fork_from: is at step {step}, so a run of {schedule.steps} steps has nothing to do")
    if abs(schedule.lr(step) - lineage["lr"]) > 1e-6 * lineage["lr"]:
        warn(
            f"the parent's learning rate at step {step} was {lineage['lr']:.3g}, and this schedule's is "
            f"{schedule.lr(step):.3g}; optim.warmup and optim.decay are fractions of the new length"
        )
