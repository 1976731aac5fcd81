"""One attempt at a run: claim the folder, find where to start, train, and record how it ended."""

import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from data_prep import ShardReader
from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.lock import WriterLock
from looped_common.progress import Progress, format_count, note, warn
from pipeline.devices import Ranks, return_freed_memory
from pipeline.runs.provenance import code_state
from pipeline.runs.run_folder import Outcome
from pipeline.train.batches import BatchShape, prefetched_batches
from pipeline.train.checkpoints import Checkpoint, newest_checkpoint
from pipeline.train.config import RunConfig, arm_name
from pipeline.train.cost import Meter
from pipeline.train.draws import draw_paths
from pipeline.train.engine import Engine, compile_blocks
from pipeline.train.job import Job, first_model, fork_checkpoint, preflight
from pipeline.train.saving import NonFiniteWeights, Saver, restore_optimizer
from pipeline.train.validation import validate


def run_attempt(config: RunConfig, ranks: Ranks, should_stop: Callable[[], bool]) -> tuple[Outcome, str]:
    job = preflight(config, ranks.size)
    with ExitStack() as claim:
        number = start = None
        if ranks.is_main:
            claim.enter_context(WriterLock(job.run.lock))
            job = preflight(config, ranks.size)  # again, now that nobody else can change the folder
            if not job.run.is_finished():
                number = _begin(job, ranks)
        number = ranks.gather(number)[0]
        if number is None:
            return "finished", "it was already finished"
        try:
            if ranks.is_main:
                start = newest_checkpoint(job.run) or fork_checkpoint(job.config)
                job.run.rewind(number, start.step if start else 0)
            outcome, reason = train(job, ranks, ranks.gather(start)[0], should_stop)
        except Exception as error:
            explained = _explain(error, job, ranks)
            job.run.end_attempt(number, "failed", str(explained or f"rank {ranks.rank}: {error!r}"))
            if explained is None or explained is error:
                raise
            raise explained from error
        if ranks.is_main:
            job.run.end_attempt(number, outcome, reason)
        ranks.gather(None)  # once one rank exits with an error, the launcher kills the rest
        return outcome, reason


def _begin(job: Job, ranks: Ranks) -> int:
    run, config = job.run, job.config
    started_as = {"recipe": job.recipe, "parent": job.parent}
    # Preflight lets the recipe change only while no step has been taken.
    if not run.exists() or (not run.has_progress() and run.info() | started_as != run.info()):
        info = {
            "id": uuid.uuid4().hex,
            "name": arm_name(config),
            "created": time.time(),
            "steps": job.schedule.steps,
        }
        run.create(info | started_as, read_json(job.data / "manifest.json"))
    if run.checkpoint_steps() and run.attempts() and (before := run.attempts()[-1].code) != code_state():
        warn(
            f"Looped's code has changed since this run's last attempt, at commit {before['commit']}; attempts/ has both"
        )
    run.write_config(config.model_dump())
    device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu"
    return run.begin_attempt(ranks.size, device)


def _explain(error: Exception, job: Job, ranks: Ranks) -> UserError | None:
    """The faults that a user can do something about."""
    if isinstance(error, UserError):
        return error
    if isinstance(error, OSError) and error.strerror:
        return UserError(f"{error.filename or job.run.path}: {error.strerror}; mend that, and run the same command")
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        train, micro_batch = job.config.train, BatchShape.derive(job.config.train, ranks.size).micro_batch
        return UserError(
            f"out of memory on rank {ranks.rank}; lower train.micro_batch (now {micro_batch}), set train.recompute to "
            f"loop or block (now {train.recompute}), or raise train.zero_stage (now {train.zero_stage}): "
            "none of them changes the experiment"
        )
    return None


SKIP_WINDOW = 100


def train(job: Job, ranks: Ranks, start: Checkpoint | None, should_stop: Callable[[], bool]) -> tuple[Outcome, str]:
    """Train from `start` until the schedule ends, any rank's `should_stop` is true, or the run diverges."""
    config, settings, last_step = job.config, job.config.train, job.schedule.steps
    engine = _build_engine(job, ranks, start)
    saver, meter = Saver(job, engine), Meter(job.config, job.manifest.seq_len, engine.precision, ranks)
    heldout = ShardReader(job.data, "val")
    done, skipped = (start.step, list(start.skipped_steps)) if start else (0, [])
    steps = range(done + 1, last_step + 1)
    batches = prefetched_batches(
        ShardReader(job.data, "train"), engine.shape, settings.seed, ranks.rank, steps, ranks.device
    )

    with Progress("step", last_step, start=done, quiet=not ranks.is_main) as progress:
        meter.start()
        for step, micro_batches in batches:
            paths, lr = draw_paths(config, step), job.schedule.lr(step)
            losses, grad_norm = engine.step(micro_batches, paths, lr)

            # One small sum settles all that the ranks must agree on.
            wishes = torch.tensor([should_stop(), saver.is_overdue()]).to(losses, non_blocking=True)
            total, loss, stop, overdue = (engine.sum(torch.cat((losses, wishes))) / ranks.size).tolist()
            if grad_norm is None:
                skipped.append(step)

            record: dict[str, Any] = {"step": step, "loss": loss, "lr": lr, "grad_norm": grad_norm}
            record |= {"loops": paths.loops, "skipped": len(skipped), **meter.measure(step, paths)}
            if paths.shortcut:
                record["objective"] = total
            if len(heldout) and settings.validate_every and (step % settings.validate_every == 0 or step == last_step):
                record |= validate(engine, heldout, config)
            if ranks.is_main:
                job.run.append_metrics(record)
                _report(progress, record, meter.seconds_per_step * (last_step - step))

            if grad_norm is None and _has_diverged(skipped, settings.max_skipped, last_step):
                return "diverged", f"the gradient was not finite at steps {', '.join(map(str, skipped[-10:]))}"
            scheduled = overdue or (settings.checkpoint_every and step % settings.checkpoint_every == 0)
            # Weights that gave a non-finite gradient must not push the last good checkpoint out.
            if (scheduled and grad_norm is not None) or stop or step == last_step or step in job.milestones:
                try:
                    saver.save(step, skipped)
                except NonFiniteWeights:
                    return "diverged", f"the weights were not finite after step {step}"
            if stop and step < last_step:
                return "stopped", f"asked to stop; saved step {step}"
            meter.start()

    if not steps:  # an earlier attempt died between its last checkpoint and its model
        saver.save(last_step, skipped)
    return "finished", f"trained {last_step:,} steps"


def _build_engine(job: Job, ranks: Ranks, start: Checkpoint | None) -> Engine:
    model, settings = first_model(job.config, start), job.config.train
    model.recompute = settings.recompute
    if settings.recompute != "none":
        return_freed_memory(ranks.device)
    compiled = ranks.device.type == "cuda" if settings.compile is None else settings.compile
    if compiled:
        is_sharded = settings.zero_stage == 3
        obstacle = "ZeRO-3's hooks cannot be compiled" if is_sharded else compile_blocks(model, ranks.device)
        compiled = obstacle is None
        if obstacle and ranks.is_main:
            warn(f"{obstacle}; training without compiling")
    engine = Engine(model, job.config.updated({"train.compile": compiled}), ranks)
    if start:
        restore_optimizer(engine, start)
    if ranks.is_main:
        job.run.write_deepspeed_config(engine.deepspeed_config)
        note(
            f"{job.run.path.name}: {ranks.size} x {ranks.device.type}, {engine.precision}{', compiled' * compiled}, "
            f"ZeRO-{job.config.train.zero_stage}, {engine.shape.accumulation} x {engine.shape.micro_batch} sequences "
            f"a rank{f', resuming after step {start.step}' if start else ''}"
        )
    return engine


def _has_diverged(skipped: list[int], limit: int, last_step: int) -> bool:
    recent = [step for step in skipped if step > skipped[-1] - SKIP_WINDOW]
    return len(recent) >= limit or skipped[-2:] == [last_step - 1, last_step]


def _report(progress: Progress, record: dict[str, Any], seconds_left: float) -> None:
    if record["grad_norm"] is None:
        warn(f"step {record['step']}: the gradient is not finite, so it was skipped ({record['skipped']} so far)")
    speed = f"{format_count(record['tokens_per_second'])} tokens/s  MFU {record['mfu']:.0%}"
    progress.advance(1, f"loss {record['loss']:.4f}  {speed}", seconds_left)
    losses = [f"{key.partition('/')[2]} {value:.4f}" for key, value in record.items() if key.startswith("val_loss/")]
    if losses:
        note(f"validation loss at step {record['step']}: {'  '.join(losses)}")
