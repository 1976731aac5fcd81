"""Moving the training state between the ranks and a checkpoint."""

import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pipeline.train.checkpoints import Checkpoint, Snapshot, prune, save_checkpoint
from pipeline.train.engine import Engine
from pipeline.train.job import Job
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
    def __init__(self, job: Job, engine: Engine) -> None:
        self._job, self._engine = job, engine
        self._saved_at = time.monotonic()

    def is_overdue(self) -> bool:
        return 0 < 60 * self._job.config.train.checkpoint_minutes <= time.monotonic() - self._saved_at

    def save(self, step: int, skipped: list[int], record: dict[str, Any]) -> None:
        """Write a checkpoint. Every rank must call it."""
        job, engine = self._job, self._engine
        parts = [*engine.optimizer.weights(), *engine.optimizer.moments()]
        if engine.sum(torch.stack([(~piece.of(values).isfinite()).sum() for _, piece, values in parts]).sum()):
            raise NonFiniteWeights
        weights, moments = gather(engine.optimizer.weights()), gather(engine.optimizer.moments())
        if engine.ranks.is_main:
            tokenizer, eos_token, lineage = (
                job.data / "tokenizer.json",
                job.manifest.eos_token,
                self._lineage(step, skipped),
            )
            job.run.flush_metrics()
            save_checkpoint(
                job.run, Snapshot(job.config.model, weights, moments, tokenizer, eos_token, lineage, record)
            )
            prune(job.run, job.config.train.keep_checkpoints, job.milestones)
        engine.ranks.gather(None)  # no rank may leave while rank 0 is writing
        self._saved_at = time.monotonic()

    def _lineage(self, step: int, skipped: list[int]) -> dict[str, object]:
        job = self._job
        return {
            "run_id": job.run.info()["id"],
            "run_dir": str(job.run.path),
            "step": step,
            "skipped_steps": list(skipped),
            "lr": job.schedule.lr(step),
            "tokens": step * job.config.train.global_batch * job.manifest.seq_len,
            "data_fingerprint": job.recipe["data.fingerprint"],
            "git_commit": job.run.attempts()[-1].code["commit"],
            "recipe": job.recipe,
            "sources": {each.manifest.fingerprint: each.location for each in job.stream.sources},
            "sequences_taken": job.stream.taken(step * job.config.train.global_batch),
            **{key: value for key, value in (job.parent or {}).items() if key == "end_tokens"},
        }
