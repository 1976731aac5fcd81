"""Moving the training state between the ranks and a run's checkpoints."""

import shutil
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from data_prep import Vocabulary
from looped_common.errors import UserError
from looped_common.files import sha256_file, sync_to_disk, write_json, write_text
from looped_common.progress import warn
from pipeline.model.folder import write_model
from pipeline.model.looped_lm import probe_of
from pipeline.runtime.checkpoint import FORMAT_VERSION, INDEX, KEEP, MOMENTS, Checkpoint
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.weights import CONFIG, TOKENIZER, WEIGHTS
from pipeline.train.engine import Engine
from pipeline.train.job import Job
from pipeline.train.profiling import phase
from pipeline.train.sharding import ParameterSlice, ShardedOptimizer

Tensors = dict[str, Tensor]


class NonFiniteWeights(Exception):
    pass


class Saver:
    """The ranks pause only to hand their state to rank 0, which writes it while training goes on.

    Leaving its `with` block waits until the last checkpoint is whole.
    """

    def __init__(self, job: Job, engine: Engine, lineage: dict[str, Any], vocabulary: Vocabulary | None) -> None:
        """`lineage` has the fields that are the same at every step. Only rank 0 needs the `vocabulary`."""
        self._job, self._engine, self._lineage, self._vocabulary = job, engine, lineage, vocabulary
        self._saved_at = time.monotonic()
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._writer.shutdown()
        if failure is None:
            self.wait()

    def is_overdue(self) -> bool:
        return 0 < 60 * self._job.config.train.checkpoint_minutes <= time.monotonic() - self._saved_at

    @phase("saving")
    def save(self, step: int, skipped: list[int], record: dict[str, Any]) -> None:
        """Start a checkpoint. Every rank must call it."""
        self.wait()  # so that rank 0 never holds two copies
        engine = self._engine
        parts = [*engine.optimizer.weights(), *engine.optimizer.moments()]
        # A NaN shows in a tensor's extremes, and finding those copies nothing.
        extremes = [end for _, piece, values in parts if piece.length for end in piece.of(values).aminmax()]
        if engine.sum((~torch.stack([torch.zeros((), device=engine.ranks.device), *extremes]).isfinite()).sum()):
            raise NonFiniteWeights
        weights, moments = _gather(engine.optimizer.weights()), _gather(engine.optimizer.moments())
        if engine.ranks.is_main:
            weights |= {name: tensor.cpu() for name, tensor in engine.frozen.items()}
            self._writing = self._writer.submit(self._write, step, list(skipped), record, weights, moments)
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Wait until the checkpoint that is being written is complete, and raise any error from writing it."""
        if self._writing:
            self._writing.result()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _write(self, step: int, skipped: list[int], record: dict[str, Any], weights: Tensors, moments: Tensors) -> None:
        job = self._job
        sequences = step * job.config.train.global_batch
        lineage = self._lineage | {"step": step, "skipped_steps": skipped, "lr": job.schedule.lr(step)}
        lineage |= {"tokens": sequences * job.manifest.seq_len, "sequences_taken": job.stream.taken(sequences)}
        job.run.flush_metrics()
        assert self._vocabulary
        _save_checkpoint(job, self._vocabulary, lineage | {"flops": job.flops(step)}, record, weights, moments)
        prune(job.run, job.config.train.keep_checkpoints, job.milestones)


def _gather(tensors: Iterable[tuple[str, ParameterSlice, Tensor]]) -> Tensors:
    """Whole tensors by name on rank 0, and nothing elsewhere."""
    return {name: whole for name, piece, values in tensors if (whole := piece.gather(values)) is not None}


def _save_checkpoint(
    job: Job,
    vocabulary: Vocabulary,
    lineage: dict[str, Any],
    record: dict[str, Any],
    weights: Tensors,
    moments: Tensors,
) -> None:
    """Write under a hidden name, read everything back, and only then rename the checkpoint."""
    path, config = job.run.checkpoint(lineage["step"]), job.config.model
    staging = path.with_name(f".partial-{path.name}")
    try:
        probe = probe_of(config, weights)
        write_text(staging / TOKENIZER, vocabulary.tokenizer.to_str())
        conventions = vocabulary.conventions.model_dump(mode="json")
        write_model(staging, config, weights, staging, vocabulary.eos_token, lineage, probe, conventions)
        save_file(moments, staging / MOMENTS)
        shutil.copymode(staging / CONFIG, staging / MOMENTS)
        sync_to_disk(staging / MOMENTS)
        _compare(staging / WEIGHTS, weights)
        _compare(staging / MOMENTS, moments)
        files = filter(Path.is_file, sorted(staging.rglob("*")))
        sums = {str(file.relative_to(staging)): sha256_file(file) for file in files}
        index = {"step": lineage["step"], "skipped_steps": lineage["skipped_steps"], "sha256": sums, "record": record}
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


def _compare(path: Path, tensors: Tensors) -> None:
    with safe_open(path, "pt") as file:
        if not all(file.get_tensor(name).equal(tensor) for name, tensor in tensors.items()):
            raise OSError(f"{path.name} reads back differently")


def prune(run: RunFolder, keep: int, milestones: Collection[int]) -> None:
    steps = run.checkpoint_steps()
    for step in set(steps) & set(milestones):
        (run.checkpoint(step) / KEEP).touch()  # so that it outlasts an attempt with other milestones
    for path in map(run.checkpoint, steps[:-keep]):
        if not (path / KEEP).exists():
            # Rename first, so that a crash leaves nothing half-deleted under a checkpoint's name. Files that a reader
            # on NFS holds open cannot be deleted yet, and are removed at the next start.
            shutil.rmtree(path.rename(path.with_name(f".partial-{path.name}")), ignore_errors=True)


def newest_checkpoint(run: RunFolder) -> Checkpoint | None:
    """The newest intact checkpoint. Later, damaged ones are renamed, so that their steps can be saved again."""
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


def restore_optimizer(optimizer: ShardedOptimizer, checkpoint: Checkpoint) -> None:
    optimizer.updates = checkpoint.step - len(checkpoint.skipped_steps)
    for name, piece, values in optimizer.moments():
        if piece.length:
            with safe_open(checkpoint.path / MOMENTS, "pt") as file:  # reopen each time, so that no pages stay mapped
                piece.of(values).copy_(piece.of_whole(file.get_tensor(name)))
