"""The training loop."""

from collections.abc import Callable
from typing import Any

import torch

from looped_common.progress import Progress, format_count, note, warn
from pipeline.devices import Ranks, return_freed_memory
from pipeline.model.cost import count_parameters, skeleton
from pipeline.runs.run_folder import Outcome
from pipeline.train.batches import BatchShape, MicroBatch
from pipeline.train.checkpoints import Checkpoint
from pipeline.train.cost import Meter
from pipeline.train.draws import Paths
from pipeline.train.engine import Engine
from pipeline.train.fused import find_obstacle
from pipeline.train.job import Job
from pipeline.train.memory import estimate_memory, heaviest_paths, is_compiled, reserve
from pipeline.train.origin import first_model
from pipeline.train.profiling import Profiler, phase
from pipeline.train.saving import NonFiniteWeights, Saver, restore_optimizer
from pipeline.train.validation import validate

SKIP_WINDOW = 100
Record = dict[str, Any]


class Training:
    def __init__(self, job: Job, shape: BatchShape, ranks: Ranks, start: Checkpoint | None) -> None:
        self._job, self._ranks, self._start, self._schedule = job, ranks, start, job.schedule
        self._engine = _build_engine(job, shape, ranks, start)
        self._saver = Saver(job, self._engine)
        self._meter = Meter(job.config, job.manifest.seq_len, self._engine.precision, ranks)
        self._skipped = list(start.skipped_steps) if start else []

    def run(self, should_stop: Callable[[], bool]) -> tuple[Outcome, str]:
        """Train until the schedule ends, any rank's `should_stop` is true, or the run diverges."""
        job, settings, skipped = self._job, self._job.config.train, self._skipped
        steps = range(self._start.step + 1 if self._start else 1, job.steps + 1)
        if self._start and self._start.record:  # the last attempt died between saving this step and logging it
            self._validate_and_log(self._start.record)
        batches = job.stream.batches(self._engine.shape, settings.seed, self._ranks, steps)

        with (
            self._saver,
            Profiler(settings.profile if self._ranks.is_main else None, steps, job.run, self._ranks.device) as profiler,
            Progress("step", job.steps, start=steps.start - 1, quiet=not self._ranks.is_main) as progress,
        ):
            profiler.before_step(steps.start)
            self._meter.start()
            for step, paths, micro_batches in zip(steps, job.config.paths(steps, job.steps), batches, strict=False):
                record, stop, overdue = self._step(step, paths, micro_batches, should_stop)
                self._report(progress, record)
                self._saver.raise_if_failed()
                is_finite = record["grad_norm"] is not None
                if not is_finite and _has_diverged(skipped, settings.max_skipped, job.steps):
                    self._log(record)
                    return "diverged", f"the gradient was not finite at steps {', '.join(map(str, skipped[-10:]))}"
                scheduled = overdue or (settings.checkpoint_every and step % settings.checkpoint_every == 0)
                # Weights that gave a non-finite gradient must not push the last good checkpoint out.
                if (scheduled and is_finite) or stop or step == job.steps or step in job.milestones:
                    try:
                        self._saver.save(step, skipped, record)
                    except NonFiniteWeights:
                        self._log(record)
                        return "diverged", f"the weights were not finite after step {step}"
                self._validate_and_log(record)
                if stop and step < job.steps:
                    return "stopped", f"asked to stop; saved step {step}"
                profiler.before_step(step + 1)
                self._meter.start()

        if self._ranks.is_main:
            job.run.flush_metrics()
            Checkpoint.open(job.run.checkpoint(job.steps)).copy_model(job.run.model)
        return "finished", f"trained {job.steps:,} steps"

    def _step(
        self, step: int, paths: Paths, batches: list[MicroBatch], should_stop: Callable[[], bool]
    ) -> tuple[Record, bool, bool]:
        """Also whether any rank wants to stop, and whether any finds a checkpoint overdue."""
        lr = self._schedule.lr(step)
        losses, norm = self._engine.step(batches, paths, lr)
        # One small sum, and one wait for the device, settle all that the ranks must agree on.
        wishes = torch.tensor([should_stop(), self._saver.is_overdue()]).to(losses["loss"], non_blocking=True)
        numbers = torch.stack([*wishes, wishes[0] * 0 if norm is None else norm.float(), *losses.values()])
        with phase("waiting for the device and the ranks"):
            stop, overdue, grad_norm, *means = (self._engine.sum(numbers) / self._ranks.size).tolist()
        if norm is None:
            self._skipped.append(step)
        record = {
            "step": step,
            **dict(zip(losses, means, strict=True)),
            "lr": lr,
            "grad_norm": None if norm is None else grad_norm,
        }
        record |= {"loops": paths.loops, "skipped": len(self._skipped), **self._meter.measure(step, paths)}
        return record, stop > 0, overdue > 0

    def _validate_and_log(self, record: Record) -> None:
        job, every, step = self._job, self._job.config.train.validate_every, record["step"]
        found = (
            validate(self._engine, job.stream, job.config) if every and (step % every == 0 or step == job.steps) else {}
        )
        self._log(record | found)
        losses = [f"{key.partition('/')[2]} {value:.4f}" for key, value in found.items() if key.startswith("val_loss/")]
        if losses and self._ranks.is_main:
            note(f"validation loss at step {step}: {'  '.join(losses)}")

    def _log(self, record: Record) -> None:
        if self._ranks.is_main:
            self._job.run.append_metrics(record)

    def _report(self, progress: Progress, record: Record) -> None:
        if record["grad_norm"] is None and self._ranks.is_main:
            warn(f"step {record['step']}: the gradient is not finite, so it was skipped ({record['skipped']} so far)")
        speed = f"{format_count(record['tokens_per_second'])} tokens/s  MFU {record['mfu']:.0%}"
        seconds_left = self._meter.seconds_per_step * (self._job.steps - record["step"])
        progress.advance(1, f"loss {record['loss']:.4f}  {speed}", seconds_left)


def _build_engine(job: Job, shape: BatchShape, ranks: Ranks, start: Checkpoint | None) -> Engine:
    model, settings = first_model(job.config, start), job.config.train
    model.recompute = settings.recompute
    if settings.recompute != "none":
        return_freed_memory(ranks.device)
    compiled = is_compiled(job.config, count_parameters(model), ranks.device.type)
    obstacle = find_obstacle(ranks.device) if compiled else settings.compile and "ZeRO-3's hooks cannot be compiled"
    if obstacle and ranks.is_main:
        warn(f"{obstacle}; training without compiling")
    compiled = compiled and not obstacle
    config = job.config.updated({"train.compile": compiled})
    engine = Engine(model, config, shape, ranks)
    if start:
        restore_optimizer(engine, start)
    if ranks.device.type == "cuda":
        paths = heaviest_paths(config, job.steps)
        reserve(estimate_memory(skeleton(config.model), config, shape, job.manifest.seq_len, paths, "cuda"))
    if ranks.is_main:
        job.run.write_deepspeed_config(engine.deepspeed_config)
        note(
            f"{job.run.path.name}: {ranks.size} x {ranks.device.type}, {engine.precision}{', compiled' * compiled}, "
            f"ZeRO-{settings.zero_stage}, {shape.accumulation} x {shape.micro_batch} sequences "
            f"a rank{f', resuming after step {start.step}' if start else ''}"
        )
    return engine


def _has_diverged(skipped: list[int], limit: int, last_step: int) -> bool:
    recent = [step for step in skipped if step > skipped[-1] - SKIP_WINDOW]
    return len(recent) >= limit or skipped[-2:] == [last_step - 1, last_step]
