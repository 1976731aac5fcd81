"""Moving the training state between the ranks and a checkpoint."""

import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import torch
from torch import Tensor

from pipeline.train.checkpoints import Checkpoint, Snapshot, prune, save_checkpoint
from pipeline.train.engine import Engine
from pipeline.train.job import Job
from pipeline.train.profiling import phase
from pipeline.train.sharding import Piece


class NonFiniteWeights(Exception):
    pass


def restore_optimizer(engine: Engine, checkpoint: Checkpoint) -> None:
    engine.optimizer.updates = checkpoint.step - len(checkpoint.skipped_steps)
    for name, piece, values in engine.optimizer.moments():
        if piece.length:
            piece.of(values).copy_(piece.of_whole(checkpoint.read_moment(name)))


def gather(tensors: Iterable[tuple[str, Piece, Tensor]]) -> dict[str, Tensor]:
    """Whole tensors by name on rank 0, and nothing elsewhere."""
    return {name: whole for name, piece, values in tensors if (whole := piece.gather(values)) is not None}


class Saver:
    """The ranks pause only to hand their state to rank 0, which writes it while training goes on.

    Leaving its `with` block waits until the last checkpoint is whole.
    """

    def __init__(self, job: Job, engine: Engine) -> None:
        self._job, self._engine = job, engine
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
        weights, moments = gather(engine.optimizer.weights()), gather(engine.optimizer.moments())
        if engine.ranks.is_main:
            self._writing = self._writer.submit(self._write, step, list(skipped), record, weights, moments)
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Until the checkpoint that is being written is whole. Raises whatever kept it from that."""
        if self._writing:
            self._writing.result()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _write(
        self,
        step: int,
        skipped: list[int],
        record: dict[str, Any],
        weights: dict[str, Tensor],
        moments: dict[str, Tensor],
    ) -> None:
        job = self._job
        tokenizer, eos_token, lineage = (
            job.data / "tokenizer.json",
            job.manifest.eos_token,
            self._lineage(step, skipped),
        )
        job.run.flush_metrics()
        save_checkpoint(job.run, Snapshot(job.config.model, weights, moments, tokenizer, eos_token, lineage, record))
        prune(job.run, job.config.train.keep_checkpoints, job.milestones)

    def _lineage(self, step: int, skipped: list[int]) -> dict[str, object]:
        job = self._job
        return {
            "run_id": job.run.info()["id"],
            "run_dir": str(job.run.path),
            "step": step,
            "skipped_steps": skipped,
            "lr": job.schedule.lr(step),
            "tokens": step * job.config.train.global_batch * job.manifest.seq_len,
            "data_fingerprint": job.recipe["data.fingerprint"],
            "git_commit": job.run.attempts()[-1].code["commit"],
            "recipe": job.recipe,
            "sources": {each.manifest.fingerprint: each.location for each in job.stream.sources},
            "sequences_taken": job.stream.taken(step * job.config.train.global_batch),
            **{key: value for key, value in (job.parent or {}).items() if key == "end_tokens"},
        }
