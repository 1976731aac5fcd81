"""A config checked against its data, its run folder and its parent, before a worker starts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_prep import Manifest, is_url
from looped_common.errors import UserError
from looped_common.files import sha256_json
from looped_common.progress import format_count, warn
from looped_common.settings import Tree
from pipeline.model import ModelFolder
from pipeline.model.cost import skeleton
from pipeline.model.folder import WEIGHTS
from pipeline.runs.freshness import identify_weights
from pipeline.runs.run_folder import RunFolder
from pipeline.train.batches import BatchShape, Stream
from pipeline.train.checkpoints import INDEX, Checkpoint
from pipeline.train.config import OPTIONAL_RECIPE, RunConfig
from pipeline.train.cost import mean_flops_per_token, total_steps
from pipeline.train.naming import parent_weights, run_dir
from pipeline.train.optimizers import assign_rules
from pipeline.train.origin import check_code, check_origin
from pipeline.train.schedule import Schedule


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
        """The main source's folder, whose tokenizer and length all share."""
        return self.stream.sources[0].folder

    @property
    def manifest(self) -> Manifest:
        return self.stream.sources[0].manifest

    @property
    def schedule(self) -> Schedule:
        return self.config.schedule(self.steps)

    @property
    def flops_per_token(self) -> int:
        """The mean over its steps. Those that a fork inherits cost what they did at the parent's K."""
        ours = mean_flops_per_token(self.config, self.manifest.seq_len)
        if not self.parent or "flops_per_token" not in self.parent:
            return ours
        return round(ours + (self.parent["flops_per_token"] - ours) * self.parent["step"] / self.steps)

    @property
    def recipe(self) -> Tree:
        """What may not change while the run lasts."""
        prints = [source.manifest.fingerprint for source in self.stream.sources]
        fingerprint = sha256_json(prints) if self.config.data.mix else prints[0]
        recipe = self.config.recipe() | {"train.steps": self.steps, "data.fingerprint": fingerprint}
        return {key: value for key, value in recipe.items() if key not in ("train.tokens", "train.flops")}

    @property
    def milestones(self) -> set[int]:
        stable = self.schedule.last_stable_step
        return {stable if step == "stable" else step for step in self.config.train.milestones}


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


def check_settings(config: RunConfig, ranks: int) -> None:
    """The checks that need no data."""
    if not config.data.main:
        raise UserError("data.path is missing; name a folder that `looped data prepare` wrote")
    if not (config.train.tokens or config.train.steps or config.train.flops):
        raise UserError("train.tokens is missing; set it, or train.steps or train.flops")
    BatchShape.derive(config.train, ranks)
    if config.optim.groups:
        assign_rules(skeleton(config.model), config.optim, config.codes)
    _check_no_earlier_schedule(config)


def preflight(config: RunConfig, ranks: int) -> Job:
    check_settings(config, ranks)
    config = with_absolute_paths(config)
    run, stream = RunFolder(run_dir(config)), Stream(config.data)
    seq_len = stream.sources[0].manifest.seq_len
    config = config.updated({"model.max_position_embeddings": _context_length(config, run, seq_len)})
    job = Job(config, stream, total_steps(config, seq_len) or 0, run)
    if (traced := config.train.profile) and traced[0] > job.steps:
        raise UserError(
            f"train.profile: starts at step {traced[0]}, but the run has only {job.steps}; name earlier steps"
        )
    _check_unchanged(job)
    # Once the run has a checkpoint of its own, its parent is no longer needed.
    parent = (
        run.info()["parent"]
        if run.checkpoint_steps() or run.is_finished()
        else check_origin(config, job.manifest, job.schedule)
    )
    job = replace(job, parent=parent, stream=_continued(job, parent))
    _check_data(job)
    if run.is_finished():
        _check_model(job)
    return job


def _context_length(config: RunConfig, run: RunFolder, seq_len: int) -> int:
    """Training on short sequences does not shrink a parent's context."""
    if given := config.model.max_position_embeddings:
        return given
    if not config.train.parent:
        return seq_len
    if run.exists() and run.has_progress():
        return run.info()["recipe"]["model.max_position_embeddings"]
    return max(seq_len, ModelFolder.open(config.train.parent).config.max_position_embeddings or 0)


def _continued(job: Job, parent: dict[str, Any] | None) -> Stream:
    """A fork neither repeats nor skips a source's sequences, whatever its blend."""
    taken, data = (parent or {}).get("sequences_taken"), job.config.data
    if parent is None or not taken:
        return job.stream
    start = parent["step"] * job.config.train.global_batch
    if not data.mix and len(taken) == 1:  # one folder in place of another is entered at the parent's position
        taken = {job.manifest.fingerprint: start} | taken
    return Stream(data, start, taken)


def _check_data(job: Job) -> None:
    config, first = job.config, job.stream.sources[0]
    needed, allowed = job.stream.taken(job.steps * config.train.global_batch), config.train.allow_repeats
    if isinstance(allowed, list) and (unknown := {Path(name).name for name in allowed} - set(config.data.by_name)):
        raise UserError(f"train.allow_repeats: '{unknown.pop()}' is not one of {', '.join(config.data.by_name)}")
    seen: dict[str, str] = {}
    for source in job.stream.sources:
        where, manifest = source.location, source.manifest
        if manifest.tokenizer_hash != first.manifest.tokenizer_hash:
            raise UserError(f"data.mix: {where} and {first.location} have different tokenizers; pack both with one")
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


def _check_unchanged(job: Job) -> None:
    run, config = job.run, job.config
    if not run.has_progress():
        return
    if not run.exists():
        raise OtherRun(f"{run.path}: holds a model or checkpoints but is not a run; choose another run.dir")
    before, now = OPTIONAL_RECIPE | run.info()["recipe"], OPTIONAL_RECIPE | job.recipe
    changes = {key: f"{key}: {old} -> {now.get(key)}" for key, old in before.items() if now.get(key) != old}
    if (parent := run.info()["parent"]) and (path := getattr(config.train, parent["kind"])):
        # A parent counts by its weights. It may be gone: the run no longer needs it.
        key, weights = f"train.{parent['kind']}", parent_weights(path)
        if weights == parent["weights_sha256"] or Path(path).resolve() == Path(parent["path"]).resolve():
            changes.pop(key, None)
        if weights not in (None, parent["weights_sha256"]):
            changes[key] = f"{key}: {path} now holds other weights"
    if set(changes) == {"plugins"} and not run.is_finished():
        if config.run.allow_changed_code:
            return
        raise OtherRun(
            f"{run.path}: was started with other code than {', '.join(each.name for each in config.plugins)} has now; "
            f"`looped train {run.path / 'config.yaml'}` goes on with the old, run.allow_changed_code=true with the "
            "new, and another run.dir starts afresh"
        )
    if "plugins" in changes:
        changes["plugins"] = "the code of its plugins"
    if changes:
        raise OtherRun(
            f"{run.path}: was started with another recipe ({'; '.join(changes.values())}); restore it, or choose a new "
            "run.dir, with train.fork_from to go on from a checkpoint"
        )


def _check_no_earlier_schedule(config: RunConfig) -> None:
    """The paper's built-in configs once decayed to zero, so the same command would now mean another run."""
    if (
        config.optim.final_lr != 0.1
        or config.run.dir
        or config.run.beside_earlier
        or RunFolder(run_dir(config)).exists()
    ):
        return
    earlier = RunFolder(run_dir(config.updated({"optim.final_lr": 0})))
    if earlier.exists() and earlier.has_progress() and "cost" not in earlier.info():
        raise UserError(
            f"{earlier.path}: is this run with a learning rate that decays to zero, where the config now ends at "
            "0.1 of the peak; add optim.final_lr=0 to go on with it, or run.beside_earlier=true to start the new one"
        )


def _check_model(job: Job) -> None:
    """Restore a finished run's model if it is damaged, and stop if today's code would not give it."""
    run, last = job.run, job.run.checkpoint(job.steps)
    if not (run.model / WEIGHTS).is_file():  # deleted, to save space
        return
    folder = ModelFolder.open(run.model)
    expected = folder.checks.get("weights_sha256") or (
        (last / INDEX).is_file() and Checkpoint.open(last).sha256[WEIGHTS]
    )
    if expected and expected != identify_weights(folder.weights)["weights_sha256"]:
        try:
            Checkpoint.verified(last).copy_model(run.model)
        except UserError as error:
            raise UserError(
                f"{folder.weights}: is damaged, and the last checkpoint cannot restore it ({error}); "
                f"move {run.model} away, and run this again to train from the newest whole checkpoint"
            ) from error
        warn(f"{folder.weights}: was damaged, and is restored from {last.name}")
    check_code(folder, job.config)
