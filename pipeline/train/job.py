"""From a config to a job: find the run's folder, and check the config against it, its data and its parent.

This happens before any rank starts, and changes no run.
"""

import itertools
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, reduce
from pathlib import Path
from typing import Any

from safetensors import safe_open

from data_prep import Manifest, ShardReader, Vocabulary, is_url, read_manifest, warn_if_outdated, why_outdated
from data_prep.manifest import MANIFEST, RULES
from looped_common.errors import UserError
from looped_common.progress import format_count, warn
from looped_common.settings import Tree, flatten, merge, read_layers
from pipeline.inference.loading import check_fits, open_parent, open_vocabulary
from pipeline.inference.migrations import upgrade_lineage
from pipeline.inference.training_data import TrainedOn, describe_training_data, find_overlap
from pipeline.model import ModelConfig, ModelFolder
from pipeline.model.config import FAMILIES
from pipeline.model.cost import model_cost, skeleton
from pipeline.model.folder import DamagedWeights
from pipeline.model.looped_lm import assemble, check_probe
from pipeline.model.probe import source_hash
from pipeline.model.registry import LOADED
from pipeline.runtime.checkpoint import INDEX, MOMENTS
from pipeline.runtime.experiment import LENGTHS, Experiment
from pipeline.runtime.migrations import upgrade_recipe
from pipeline.runtime.run_folder import RunFolder, weights_at
from pipeline.runtime.weights import TOKENIZER, content_hash, identify_weights
from pipeline.train.batches import BatchShape, Stream
from pipeline.train.config import RunConfig
from pipeline.train.cost import Inherited, total_steps, training_flops
from pipeline.train.migrations import check_no_earlier_schedule, flops_of_checkpoint, flops_of_run
from pipeline.train.optimizers import Schedule, assign_rules
from pipeline.train.probe import describe_plugin_fault, describe_untrained, probe_training

_TRUNK_KEYS = ("family", "variant", *FAMILIES["qwen"], "qkv_bias", "sliding_window", "layer_types")
# A fork keeps the optimizer's state and goes on through the same shuffled streams.
_FORK_KEEPS = ("model.", "train.seed", "train.global_batch", "optim.name", "optim.muon_adapters")


class OtherRun(UserError):
    """The run folder holds another experiment."""


@dataclass(frozen=True)
class Job:
    """A config with nothing left to defaults."""

    config: RunConfig
    stream: Stream
    steps: int
    run: RunFolder
    parent: dict[str, Any] | None = None

    @property
    def data(self) -> Path:
        """The first source's folder. All sources share its length."""
        return self.stream.sources[0].folder

    @property
    def manifest(self) -> Manifest:
        return self.stream.sources[0].manifest

    @property
    def schedule(self) -> Schedule:
        return self.config.schedule(self.steps)

    @property
    def milestones(self) -> set[int]:
        stable = self.schedule.last_stable_step
        return {stable if step == "stable" else step for step in self.config.train.milestones}

    @cached_property
    def experiment(self) -> Experiment:
        data = {source.manifest.fingerprint: source.weight for source in self.stream.sources}
        return replace(self.config.experiment(), data=data, steps=self.steps, code=probe_training(self.config))

    @property
    def is_done(self) -> bool:
        """A finished run whose weights were deleted can get them back, by going on from its newest checkpoint."""
        return self.run.is_finished() and (self.run.has_weights() or not self.run.checkpoint_steps())

    def flops(self, until: int | None = None) -> int:
        """What the weights have cost by the last step, or by step `until`."""
        config, seq_len, parent = self.config, self.manifest.seq_len, self.parent or {}
        inherited = Inherited(parent["step"], parent.get("flops", 0)) if config.train.fork_from else Inherited()
        if inherited.steps and not inherited.flops:  # 0.1.0 and 0.2.0 did not record the parent's FLOPs
            own = training_flops(config, seq_len, self.steps, inherited)
            inherited = inherited._replace(flops=flops_of_run(self.run) - own)
        return training_flops(config, seq_len, self.steps, inherited, until)

    def trained_on(self, origin: str | Path | None, fetch: bool = False) -> list[TrainedOn]:
        """The run's data, and that of the weights at `origin`, from which it starts. A URL's shards need a `fetch`."""
        before = lineage_of(origin).get("trained_on", [])
        own = [
            describe_training_data(
                each.name, each.manifest, each.reader("train") if fetch or not is_url(each.location) else None
            )
            for each in self.stream.sources
        ]
        return list({each["fingerprint"]: each for each in (*before, *own)}.values())

    def vocabulary(self, origin: str | Path | None) -> Vocabulary:
        """The model's vocabulary: that of its data, joined with that of the weights at `origin`."""
        known = [Vocabulary.open(source.folder).with_turn_ends() for source in self.stream.sources]
        if origin and ((folder := open_parent(origin)).path / TOKENIZER).is_file():
            known.append(open_vocabulary(folder, for_chat=True))
        # Plain text decides whether texts start with BOS, since only it shows the model how they start.
        plain = [each.manifest.tokenizer for each in self.stream.sources if each.manifest.is_plain_text]
        joined = reduce(Vocabulary.joined, known)
        return joined.with_conventions(starts_with_bos=plain[0].starts_with_bos) if plain else joined

    def describe(self) -> dict[str, Any]:
        """run.json, but for the run's id and the time of its creation."""
        experiment, seq_len, flops = self.experiment, self.manifest.seq_len, self.flops()
        return {
            "name": experiment.name,
            "steps": self.steps,
            "length": {key: experiment.settings[key] for key in LENGTHS},
            "recipe": experiment.stored(),
            "code": experiment.code,
            "parent": self.parent,
            "sources": [source.describe() for source in self.stream.sources],
            "cost": asdict(model_cost(self.config.model, seq_len)),
            "flops": flops,
            "flops_per_token": round(flops / (self.steps * self.config.train.global_batch * seq_len)),
        }


def preflight(config: RunConfig, ranks: int) -> Job:
    check_settings(config, ranks)
    config = with_absolute_paths(config)
    run = RunFolder(run_dir(config))
    stream = Stream.open(config.data, [source["fingerprint"] for source in run.sources()] if run.has_begun() else ())
    seq_len = stream.sources[0].manifest.seq_len
    config = config.updated({"model.max_position_embeddings": _context_length(config, run, seq_len)})
    job = Job(config, stream, count_steps(config, run, seq_len) or 0, run)
    if (traced := config.train.profile) and traced[0] > job.steps:
        raise UserError(
            f"train.profile: starts at step {traced[0]}, but the run has only {job.steps}; name earlier steps"
        )
    _check_same_experiment(job)
    # Once the run has a checkpoint of its own, its parent is no longer needed.
    parent = run.info()["parent"] if run.checkpoint_steps() or run.is_finished() else _check_parent(job)
    job = replace(job, parent=parent, stream=_continued(job, parent))
    _check_data(job)
    check_gradients(config, run)
    if config.train.validate_every and (config.train.parent or config.data.mix):
        check_held_out(job, [source.folder for source in stream.sources if not is_url(source.location)])
    if run.is_finished():
        _check_final_model(job)
    return job


def check_settings(config: RunConfig, ranks: int) -> None:
    """The checks that need no data."""
    if not config.data.main:
        raise UserError("data.path is missing; name a folder that `looped data prepare` wrote")
    if not (config.train.tokens or config.train.steps or config.train.flops):
        raise UserError("train.tokens is missing; set it, or train.steps or train.flops")
    BatchShape.derive(config.train, ranks)
    if problem := describe_plugin_fault(config):
        raise UserError(problem)
    if config.optim.groups:
        assign_rules(skeleton(config.model), config.optim, config.codes)
    check_no_earlier_schedule(config)


def check_gradients(config: RunConfig, run: RunFolder) -> None:
    """Stop before the first step if a parameter would never train. A run that has taken steps goes on."""
    if not run.has_progress() and (problem := describe_untrained(config)):
        raise UserError(problem)


# Where the run lies


def read_config_layers(path: Path) -> list[Tree]:
    """A config's layers. A run's own config.yaml means that run and its data, even if they were moved or renamed."""
    layers, run = read_layers(path), RunFolder(path.absolute().parent)
    if path.name != "config.yaml" or len(layers) > 1 or not run.exists():
        return layers
    (config,) = layers
    was, parent = config["run"]["dir"], run.info()["parent"]

    def moved(place: str) -> Path:
        """Where `place` would be now, had it moved along with the run."""
        return Path(os.path.normpath(run.path.resolve() / os.path.relpath(place, was)))

    given = [each for each in config["data"].get("mix") or [config["data"]["path"]] if not is_url(each)]
    near = [*map(Path, given), *map(moved, given)]
    near += [sibling for place in near for sibling in sorted(place.parent.glob("*/"))]
    found = {
        str(next((each for each in near if _fingerprint(each) == source["fingerprint"]), source["location"])): source
        for source in run.sources()
    }
    changes: Tree = {"run.dir": str(run.path)}
    if not all(map(_fingerprint, map(Path, given))):
        weights = {location: source["weight"] for location, source in found.items()}
        changes |= {"data.mix": weights} if config["data"].get("mix") else {"data.path": next(iter(found))}
        if isinstance(may_repeat := config["train"]["allow_repeats"], list):
            renamed = {source["name"]: Path(location).name for location, source in found.items()}
            changes["train.allow_repeats"] = [renamed.get(Path(name).name, name) for name in may_repeat]
    if parent and (place := config["train"][parent["kind"]]) and not Path(place).exists():
        is_beside = weights_at(moved(place)) == parent["weights_sha256"]
        changes[f"train.{parent['kind']}"] = str(moved(place)) if is_beside else place
    return [merge(config, changes)]


def with_absolute_paths(config: RunConfig) -> RunConfig:
    """The same config from any working directory."""

    def absolute(path: str) -> str:
        return path if is_url(path) else str(Path(path).expanduser().absolute())

    paths = {
        "run.dir": str(run_dir(config)),
        "run.root": config.run.root,
        "data.path": config.data.path,
        "train.init_from": config.train.init_from,
        "train.fork_from": config.train.fork_from,
    }
    mix = config.data.mix and {absolute(path): weight for path, weight in config.data.mix.items()}
    return config.updated({key: absolute(path) for key, path in paths.items() if path} | {"data.mix": mix})


def run_dir(config: RunConfig) -> Path:
    """The folder that holds this experiment, or else a new one for it. Studies thereby share their equal arms."""
    if config.run.dir:
        return Path(config.run.dir).expanduser()
    root, weights = Path(config.run.root).expanduser(), config.data.weights
    data = {_fingerprint(Path(location).expanduser()) or "": weight for location, weight in weights.items()}
    wanted = replace(config.experiment(), data=None if "" in data else data)
    usual = root / wanted.folder_name
    if (differences := _differences(usual, wanted)) == {}:
        return usual
    # A folder's name holds the names that the data and the parent had when the run began.
    stem = usual.name.rpartition("-")[0]
    for path in sorted(root.glob(f"{stem}-*")):
        if re.fullmatch(r"(-[0-9a-f]{8})+", path.name.removeprefix(stem)) and _differences(path, wanted) == {}:
            return path
    if differences and differences.keys() == {"data.fingerprint"} and RunFolder(usual).has_progress():
        return _beside(usual, wanted.data_fingerprint)
    return usual


@cache
def _beside(usual: Path, fingerprint: str) -> Path:
    folder = usual.with_name(f"{usual.name}-{fingerprint[:8]}")
    warn(f"{usual}: was trained on other data under the same name, so this is a new run, {folder.name}")
    return folder


def _differences(folder: Path, wanted: Experiment) -> dict[str, str] | None:
    """How `wanted` differs from the folder's run. None if the folder holds no readable run."""
    with suppress(UserError, OSError, KeyError):
        return _experiment_in(folder, content_hash(folder / "run.json")).differences(wanted)
    return None


def _fingerprint(data: Path) -> str | None:
    """The data's fingerprint. None unless `data` is a complete data folder on this disk."""
    with suppress(UserError, OSError):
        return _fingerprint_in(data, content_hash(data / MANIFEST))
    return None


# A study looks for each of its runs among all the others, so each file is read once for each content that it has.


@cache
def _experiment_in(folder: Path, _content: str) -> Experiment:
    return RunFolder(folder).experiment()


@cache
def _fingerprint_in(data: Path, _content: str) -> str:
    return read_manifest(data).fingerprint


# What the run has been so far


def _check_same_experiment(job: Job) -> None:
    run, config = job.run, job.config
    if not run.has_progress():
        return
    if not run.exists():
        raise OtherRun(f"{run.path}: holds a model or checkpoints but is not a run; choose another run.dir")
    changes = run.experiment().differences(job.experiment)
    if "plugins" in changes:
        changes["plugins"] = f"{', '.join(each.name for each in config.plugins) or 'their code'} changed"
    # A finished run is the result of the plugins that it ended with.
    may_go_on = {"code"} if run.is_finished() else {"code", "plugins"}
    listed = "; ".join(text if key == "code" else f"{key}: {text}" for key, text in changes.items())
    if changes.keys() - may_go_on:
        raise OtherRun(
            f"{run.path}: holds another experiment ({listed}); restore those settings, or choose a new run.dir, "
            "with train.fork_from to go on from a checkpoint"
        )
    if changes and not config.run.allow_changed_code:
        with_the_old = "undo the edit to go" if "code" in changes else f"`looped train {run.path / 'config.yaml'}` goes"
        raise OtherRun(
            f"{run.path}: was started with other code ({listed}); {with_the_old} on with the old, "
            "run.allow_changed_code=true goes on with the new, and another run.dir or run.root starts afresh"
        )


def count_steps(config: RunConfig, run: RunFolder, seq_len: int) -> int | None:
    """The run's length in steps. A begun run keeps the steps that its FLOPs budget gave, as its parent may be gone."""
    if not config.train.flops:
        return total_steps(config, seq_len)
    if run.has_begun() and run.experiment().settings["train.flops"] == config.train.flops:
        return run.info()["steps"]
    return total_steps(config, seq_len, inherited_by(config, seq_len))


def _context_length(config: RunConfig, run: RunFolder, seq_len: int) -> int:
    """Training on short sequences does not shrink a parent's context."""
    if given := config.model.max_position_embeddings:
        return given
    if not config.train.parent:
        return seq_len
    if run.has_begun():
        return run.info()["recipe"]["model.max_position_embeddings"]
    return max(seq_len, open_parent(config.train.parent).config.max_position_embeddings or 0)


def _check_final_model(job: Job) -> None:
    """Stop if today's code would not give a finished run's model."""
    run = job.run
    if run.has_weights() and not run.has_changed_weights():
        check_code(ModelFolder.open(run.model), job.config)
    elif run.final_checkpoint.is_dir():
        with suppress(DamagedWeights):
            check_code(ModelFolder.open(run.final_checkpoint), job.config)


def check_code(folder: ModelFolder, config: RunConfig) -> None:
    """Stop if the model no longer computes what it did. The model is loaded only if its code may have changed."""
    probe, plugins = folder.checks.get("probe"), folder.config.plugins
    may_differ = probe and (probe["source"] != source_hash() or plugins)
    if may_differ and not config.run.allow_changed_code and all(code in LOADED for code in plugins):
        check_probe(assemble(folder.config, folder.read_weights(), copy=False).eval(), folder, False)


# Its data


def check_held_out(job: Job, folders: Iterable[Path]) -> None:
    """Stop before the first step if the run would later be scored on text that it trains on."""
    if not job.run.has_progress():
        trained_on = job.trained_on(job.config.train.parent)
        for folder in folders:
            if overlap := find_overlap(trained_on, ShardReader(folder, "val")):
                raise UserError(f"{folder}: {overlap}")


def _continued(job: Job, parent: dict[str, Any] | None) -> Stream:
    """The job's stream, continued so that a fork neither repeats nor skips a source's sequences, whatever its blend."""
    taken, data = (parent or {}).get("sequences_taken"), job.config.data
    if parent is None or not taken:
        return job.stream
    start = parent["step"] * job.config.train.global_batch
    if not data.mix and len(taken) == 1:  # a folder that replaces the parent's starts at the parent's position
        taken = {job.manifest.fingerprint: start} | taken
    return Stream(job.stream.sources, data.mask_documents, start, taken)


def _check_data(job: Job) -> None:
    config, first = job.config, job.stream.sources[0]
    needed, allowed = job.stream.taken(job.steps * config.train.global_batch), config.train.allow_repeats
    if isinstance(allowed, list) and (unknown := {Path(name).name for name in allowed} - set(config.data.by_name)):
        raise UserError(f"train.allow_repeats: '{unknown.pop()}' is not one of {', '.join(config.data.by_name)}")
    _check_one_vocabulary(job)
    seen: dict[str, str] = {}
    for source in job.stream.sources:
        where, manifest = source.location, source.manifest
        if manifest.seq_len != first.manifest.seq_len:
            lengths = f"{manifest.seq_len} tokens, and {first.location} of {first.manifest.seq_len}"
            raise UserError(f"data.mix: {where} has sequences of {lengths}; pack both with one seq_len")
        if (twin := seen.setdefault(manifest.fingerprint, where)) != where:
            raise UserError(f"data.mix: {where} and {twin} hold the same data; keep one, and add up their weights")
        if manifest.vocab_size > config.model.vocab_size:
            raise UserError(
                f"model.vocab_size: is {config.model.vocab_size}, but {where} has token ids up to "
                f"{manifest.vocab_size - 1}; set it to {manifest.vocab_size} or more"
            )
        if not is_url(where):  # opening a reader checks that the shards are there
            source.reader("train"), source.reader("val")
        if not (available := manifest.sequences("train")):
            raise UserError(f"{where}: has no training sequences; prepare more text")
        may_repeat = source.name in [Path(name).name for name in allowed] if isinstance(allowed, list) else allowed
        if needed[manifest.fingerprint] > available and not may_repeat:
            raise UserError(
                f"{where}: has {available:,} training sequences ({format_count(available * manifest.seq_len)} tokens), "
                f"but {job.steps:,} steps need {needed[manifest.fingerprint]:,}; prepare more, train less, or set "
                f"train.allow_repeats={f'[{source.name}]' if config.data.mix else 'true'}"
            )


def _check_one_vocabulary(job: Job) -> None:
    """A run that has taken steps goes on with the data that it has."""
    if job.run.has_progress():
        return
    for one, other in itertools.combinations(job.stream.sources, 2):
        both, ours, theirs = f"{other.location} and {one.location}", one.manifest.tokenizer, other.manifest.tokenizer
        if ours.hash != theirs.hash and not Vocabulary.open(one.folder).agrees_with(Vocabulary.open(other.folder)):
            raise UserError(f"data.mix: {both} have different tokenizers; pack both with one")
        if ours.chat and theirs.chat and not ours.chat.renders_as(theirs.chat):
            raise UserError(f"data.mix: {both} have different chat templates, and a model has one; pack both with it")
        if one.manifest.is_plain_text and other.manifest.is_plain_text and ours.bos_token != theirs.bos_token:
            raise UserError(f"data.mix: {both} start their texts differently; pack both with one value of bos")
    check_one_edition([source.folder for source in job.stream.sources])


def check_one_edition(folders: Iterable[Path]) -> None:
    """Refuse data whose targets an earlier release chose otherwise, beside such data that this release packed."""
    manifests = {folder: read_manifest(folder) for folder in folders}
    current = {folder: manifest for folder, manifest in manifests.items() if manifest.rules == RULES}
    for folder, old in manifests.items():
        files = {file.sha256 or file.name for file in old.source.files}
        for other, new in current.items() if (reason := why_outdated(folder)) else ():
            shares_input = files & {file.sha256 or file.name for file in new.source.files}
            if shares_input or not (old.is_plain_text or new.is_plain_text):
                raise UserError(f"{folder}: cannot be used together with {other}, as it {reason}")
        warn_if_outdated(folder)


# Its parent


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


def _check_parent(job: Job) -> dict[str, Any] | None:
    """Refuse a parent that does not fit, and describe one that does."""
    config, manifest = job.config, job.manifest
    kind = "fork_from" if config.train.fork_from else "init_from"
    if not (path := config.train.parent):
        return None
    parent = open_parent(path)
    if (parent.path / TOKENIZER).is_file():
        vocabulary = open_vocabulary(parent)
        try:
            for source in job.stream.sources:
                check_fits(source.folder, vocabulary)
        except UserError as error:
            raise UserError(f"train.{kind}: {error}") from error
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
        _check_fork(config, parent, job.schedule)
        taken = {lineage["data_fingerprint"]: lineage["step"] * config.train.global_batch}
        origin["sequences_taken"] = lineage.get("sequences_taken", taken)
        origin["flops"] = inherited_by(config, manifest.seq_len).flops
    else:
        _check_init(config.model, parent.config)
        _check_tensors(config.model, parent)
    check_code(parent, config)
    return origin | identify_weights(parent.weights)


def _check_layers(ours: ModelConfig, theirs: ModelConfig, kind: str) -> None:
    if replace(ours.shape, loops=1) != replace(theirs.shape, loops=1):
        raise UserError(
            f"model.layout: is {ours.layout}, but {theirs.layout} in train.{kind}; only the loop count may differ"
        )


def _check_init(ours: ModelConfig, theirs: ModelConfig) -> None:
    adapters = [key for key in ("initial", "history", "time") if getattr(theirs, key) != "none"]
    now, before = (flatten({"options": each.options}) | each.all_keys() for each in (ours, theirs))
    own = [key for key in now | before if key.startswith(ours.part("variant").fixed_keys)]
    for key in (*_TRUNK_KEYS, *adapters, *own):
        if (new := now.get(key)) != (old := before.get(key)):
            raise UserError(f"model.{key}: is {new}, but {old} in train.init_from; leave it out")
    if "history" in adapters and ours.history_window < theirs.history_window:
        raise UserError(f"model.history_window: must be at least train.init_from's {theirs.history_window}")


def _check_tensors(ours: ModelConfig, parent: ModelFolder) -> None:
    shapes = {name: list(each.shape) for name, each in skeleton(ours).named_parameters()}
    with safe_open(parent.weights, "pt") as file:
        stored = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (it is no dict)
    for name in (name for name in stored if shapes.get(name) != stored[name]):
        fate = f"would have the shape {shapes[name]}, not {stored[name]}" if name in shapes else "would be dropped"
        raise UserError(f"train.init_from: its tensor {name} {fate}; keep the parent's settings for that part")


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
