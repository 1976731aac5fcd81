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

from data_prep import Manifest, ShardReader, Vocabulary, is_url, read_manifest, warn_if_outdated, why_outdated
from data_prep.manifest import MANIFEST, RULES
from looped_common.errors import UserError
from looped_common.progress import format_count, warn
from looped_common.settings import Tree, merge, read_layers
from pipeline.inference.loading import identify_model, open_parent, open_vocabulary
from pipeline.inference.training_data import TrainedOn, describe_training_data, find_overlap
from pipeline.model import ModelFolder
from pipeline.model.cost import model_cost
from pipeline.model.folder import DamagedWeights
from pipeline.runtime.experiment import LENGTHS, Experiment
from pipeline.runtime.run_folder import RunFolder, weights_at
from pipeline.runtime.weights import TOKENIZER, content_hash
from pipeline.train.batches import BatchShape, Stream
from pipeline.train.config import RunConfig
from pipeline.train.cost import Inherited, total_steps, training_flops
from pipeline.train.migrations import check_no_earlier_schedule, flops_of_run
from pipeline.train.optimizers import Schedule, assign_rules
from pipeline.train.parents import check_code, check_parent, check_teacher, inherited_by, lineage_of
from pipeline.train.probe import describe_plugin_fault, describe_untrained, probe_training
from pipeline.train.teacher import describe_teacher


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
    teacher: dict[str, Any] | None = None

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
        """The run's data, and that of its teacher and of the weights at `origin`. A URL's shards need a `fetch`."""
        models = (origin, self.config.train.teacher)
        before = [each for model in models for each in lineage_of(model).get("trained_on", [])]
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
            "teacher": self.teacher,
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
    is_started = run.checkpoint_steps() or run.is_finished()
    parent = run.info()["parent"] if is_started else check_parent(config, stream, job.schedule)
    job = replace(job, parent=parent, teacher=_find_teacher(job), stream=_continued(job, parent))
    _check_data(job)
    check_gradients(config, run)
    if config.train.validate_every and (config.train.parent or config.train.teacher or config.data.mix):
        check_held_out(job, [source.folder for source in stream.sources if not is_url(source.location)])
    if run.is_finished():
        _check_final_model(job)
    return job


def _find_teacher(job: Job) -> dict[str, Any] | None:
    """A run needs its teacher until it is done."""
    if job.is_done or not job.config.train.teacher:
        return job.run.info()["teacher"] if job.is_done and job.run.exists() else None
    check_teacher(job.config, job.stream)
    return describe_teacher(job.config, job.manifest.seq_len)


def check_settings(config: RunConfig, ranks: int) -> None:
    """The checks that need no data."""
    if not config.data.main:
        raise UserError("data.path is missing; name a folder that `looped data prepare` wrote")
    if not (config.train.tokens or config.train.steps or config.train.flops):
        raise UserError("train.tokens is missing; set it, or train.steps or train.flops")
    BatchShape.derive(config.train, ranks)
    if problem := describe_plugin_fault(config):
        raise UserError(problem)
    if config.optim.groups or config.train.trainable:
        assign_rules(config.skeleton(), config.optim, config.codes)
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
    if (teacher := run.info()["teacher"]) and not Path(place := config["train"]["teacher"]).exists():
        is_beside = identify_model(str(moved(place))) == teacher["content_sha256"]
        changes["train.teacher"] = str(moved(place)) if is_beside else place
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
        "train.teacher": config.train.teacher,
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
