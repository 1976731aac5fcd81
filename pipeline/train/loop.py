"""One attempt at a run, top to bottom: claim the folder, find where to start, train, validate, and record the end."""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_prep import is_url
from data_prep.manifest import MANIFEST
from looped_common.errors import UserError
from looped_common.files import NFS_DELAY, is_visible, read_json
from looped_common.lock import WriterLock
from looped_common.progress import Progress, format_count, note, warn
from pipeline.inference.batches import MicroBatch
from pipeline.inference.heldout import HeldOut, HeldOutSource, sequence_losses
from pipeline.inference.training_data import find_overlap
from pipeline.model import MAX_LOOPS, LoopedLM, LoopState, ModelError, ModelFolder
from pipeline.model.registry import blame_plugin
from pipeline.runtime.checkpoint import Checkpoint
from pipeline.runtime.devices import Ranks, return_freed_memory
from pipeline.runtime.provenance import code_state
from pipeline.runtime.run_folder import Outcome
from pipeline.train.batches import BatchShape, Source
from pipeline.train.checkpoints import NonFiniteWeights, Saver, newest_checkpoint, restore_optimizer
from pipeline.train.config import RunConfig
from pipeline.train.cost import Meter
from pipeline.train.draws import Paths
from pipeline.train.engine import Engine
from pipeline.train.freezing import count_trainable
from pipeline.train.fused import find_obstacle
from pipeline.train.job import Job, preflight
from pipeline.train.memory import choose_batch, estimate_memory, heaviest_paths, is_compiled, reserve
from pipeline.train.parents import check_code, first_model, lineage_of, report_start
from pipeline.train.probe import trains_exit_gate
from pipeline.train.profiling import Profiler, phase
from pipeline.train.teacher import load_teacher

Record = dict[str, Any]
SKIP_WINDOW = 100
_MEET_SECONDS = 2


def run_attempt(config: RunConfig, ranks: Ranks, should_stop: Callable[[], bool]) -> tuple[Outcome, str]:
    # Only rank 0 looks at the run's folder, since another node may see it late.
    with ExitStack() as claim:
        job, number = ranks.from_main(lambda: _claim(config, ranks, claim))
        if number is None:
            return "finished", "it was already finished"
        shape = None
        try:
            shape = choose_batch(job.config, job.manifest.seq_len, job.steps, ranks)
            outcome, reason = _train(job, number, shape, ranks, should_stop)
        except Exception as error:
            explained = _explain(error, job, shape, ranks)
            job.run.end_attempt(number, "failed", str(explained or f"rank {ranks.rank}: {error!r}"))
            if explained is None or explained is error:
                raise
            raise explained from error
        if ranks.is_main:
            job.run.end_attempt(number, outcome, reason)
        ranks.gather(None)  # once one rank exits with an error, the launcher kills the rest
        return outcome, reason


def _claim(config: RunConfig, ranks: Ranks, claim: ExitStack) -> tuple[Job, int | None]:
    """The job and this attempt's number, unless there is nothing left to do."""
    claim.enter_context(WriterLock(preflight(config, ranks.size).run.lock))
    job = preflight(config, ranks.size)  # again, now that nobody else can change the folder
    if job.is_done:
        return job, None
    _record_job(job)
    device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu"
    return job, job.run.begin_attempt(ranks.size, device)


def _record_job(job: Job) -> None:
    """Preflight lets the experiment change only before the first step, and its code only on request."""
    run, info = job.run, job.describe()
    changes = run.experiment().differences(job.experiment) if run.exists() else {}
    if not run.exists() or (changes and not run.has_progress()):
        run.create({"id": uuid.uuid4().hex, "created": time.time(), **info}, read_json(job.data / MANIFEST))
    elif changes:
        before = {"plugins": run.info()["recipe"]["plugins"], "code": run.info()["code"]}
        earlier = {"until_step": max(run.checkpoint_steps(), default=0), **before}
        run.update(info | {"earlier_plugins": [*run.info().get("earlier_plugins", []), earlier]})
    else:
        # The data and the teacher may have moved.
        run.update({key: info[key] for key in ("sources", "teacher")} if run.has_progress() else info)
    if run.checkpoint_steps() and run.attempts() and (code := run.attempts()[-1].code) != code_state():
        warn(f"Looped's code has changed since this run's last attempt, at commit {code['commit']}; attempts/ has both")
    run.write_config(job.config.model_dump())
    for plugin in job.config.plugins:
        plugin.write(run.path)


def _train(
    job: Job, attempt: int, shape: BatchShape, ranks: Ranks, should_stop: Callable[[], bool]
) -> tuple[Outcome, str]:
    if not _fetch_shards(job.stream.sources, ranks, should_stop):
        return "stopped", "asked to stop while fetching the data"
    if start := ranks.from_main(lambda: _find_start(job, attempt)):
        for name in start.sha256:
            is_visible(start.path / name, NFS_DELAY)
    return Training(job, shape, ranks, start).run(should_stop)


def _fetch_shards(sources: Sequence[Source], ranks: Ranks, should_stop: Callable[[], bool]) -> bool:
    """False if asked to stop first. The ranks keep synchronising, so that a faster node's do not time out."""
    if not (remote := [source for source in sources if is_url(source.location)]):
        return True
    fetching = ThreadPoolExecutor(1).submit(lambda: [source.reader("train") for source in remote])
    while not all(ranks.gather(bool(wait([fetching], _MEET_SECONDS).done and fetching.result()))):
        if any(ranks.gather(should_stop())):
            return False
    return True


def _find_start(job: Job, attempt: int) -> Checkpoint | None:
    if start := newest_checkpoint(job.run):
        check_code(ModelFolder.open(start.path), job.config)
    elif parent := job.config.train.fork_from:
        start = replace(Checkpoint.verified(Path(parent)), record=None)  # the parent logged that step
    job.run.rewind(attempt, start.step if start else 0)
    if start and any(row["step"] == start.step for row in job.run.metrics()):
        return replace(start, record=None)  # the step is logged already
    return start


def _describe_lineage(job: Job, start: Checkpoint | None) -> Record:
    """Where the weights come from. They inherit the training data of the weights that they start from."""
    origin = start.path if start else job.config.train.init_from
    had_untrained_gate = job.config.model.has_exit_gate and lineage_of(origin).get("has_untrained_exit_gate", True)
    return {
        "run_id": job.run.info()["id"],
        "run_dir": str(job.run.path),
        "git_commit": job.run.attempts()[-1].code["commit"],
        "recipe": job.experiment.stored(),
        "data_fingerprint": job.experiment.data_fingerprint,
        "sources": {each.manifest.fingerprint: each.location for each in job.stream.sources},
        "trained_on": job.trained_on(origin, fetch=True),
        "has_untrained_exit_gate": had_untrained_gate and not trains_exit_gate(job.config),
    }


class Training:
    def __init__(self, job: Job, shape: BatchShape, ranks: Ranks, start: Checkpoint | None) -> None:
        self._job, self._ranks, self._start, self._schedule = job, ranks, start, job.schedule
        lineage = ranks.from_main(lambda: _describe_lineage(job, start))
        vocabulary = job.vocabulary(start.path if start else job.config.train.init_from) if ranks.is_main else None
        self._heldout = _open_heldout(job, lineage["trained_on"], ranks)
        self._engine = _build_engine(job, shape, ranks, start)
        self._saver = Saver(job, self._engine, lineage, vocabulary)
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
            job.run.install_model(Checkpoint.open(job.run.checkpoint(job.steps)))
        return "finished", f"trained {job.steps:,} steps"

    def _step(
        self, step: int, paths: Paths, batches: list[MicroBatch], should_stop: Callable[[], bool]
    ) -> tuple[Record, bool, bool]:
        """Train one step. Returns its record, whether any rank wants to stop, and whether a checkpoint is overdue."""
        lr = self._schedule.lr(step)
        losses, norm = self._engine.step(batches, paths, lr)
        # One small all-reduce, and one wait for the device, settle all that the ranks must agree on.
        flags = torch.tensor([should_stop(), self._saver.is_overdue()]).to(losses["loss"], non_blocking=True)
        numbers = torch.stack([*flags, flags[0] * 0 if norm is None else norm.float(), *losses.values()])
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
        is_due = every and len(self._heldout) and (step % every == 0 or step == job.steps)
        found = validate(self._engine, self._heldout, job.config) if is_due else {}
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


def _has_diverged(skipped: list[int], limit: int, last_step: int) -> bool:
    recent = [step for step in skipped if step > skipped[-1] - SKIP_WINDOW]
    return len(recent) >= limit or skipped[-2:] == [last_step - 1, last_step]


def _build_engine(job: Job, shape: BatchShape, ranks: Ranks, start: Checkpoint | None) -> Engine:
    model, settings = first_model(job.config, start), job.config.train
    if settings.init_from and not start and ranks.is_main:
        report_start(model, job.config)
    model.recompute = settings.recompute
    if settings.recompute != "none":
        return_freed_memory(ranks.device)
    compiled = is_compiled(job.config, count_trainable(model), ranks.device.type)
    obstacle = find_obstacle(ranks.device) if compiled else settings.compile and "ZeRO-3's hooks cannot be compiled"
    if obstacle and ranks.is_main:
        warn(f"{obstacle}; training without compiling")
    compiled = compiled and not obstacle
    config = job.config.updated({"train.compile": compiled})
    teacher = load_teacher(config) if settings.teacher else None
    engine = Engine(model, config, shape, ranks, teacher)
    if start:
        restore_optimizer(engine.optimizer, start)
    if ranks.device.type == "cuda":
        paths = heaviest_paths(config, job.steps)
        reserve(estimate_memory(config.skeleton(), config, shape, job.manifest.seq_len, paths, "cuda"))
    if ranks.is_main:
        job.run.write_deepspeed_config(engine.deepspeed_config)
        note(
            f"{job.run.path.name}: {ranks.size} x {ranks.device.type}, {engine.precision}, "
            f"{'compiled, ' if compiled else ''}"
            f"ZeRO-{settings.zero_stage}, {shape.accumulation} x {shape.micro_batch} sequences "
            f"a rank{f', resuming after step {start.step}' if start else ''}"
        )
    return engine


def _open_heldout(job: Job, trained_on: Sequence[Record], ranks: Ranks) -> HeldOut:
    """The first validation sequences of each source.

    Preflight refuses a source whose text the model trains on. It cannot see a URL's text, and it lets a run
    that has begun go on.
    """
    train, sources = job.config.train, []
    for source in job.stream.sources if train.validate_every else ():
        reader = source.reader("val")
        if not (overlap := find_overlap(trained_on, reader)):
            sources.append(
                HeldOutSource(source.name, source.weight, reader, min(train.validate_sequences, len(reader)))
            )
        elif ranks.is_main:
            warn(f"{source.location}: is left out of validation, as {overlap}")
    return HeldOut(sources, job.config.data.mask_documents)


@phase("validation")
def validate(engine: Engine, heldout: HeldOut, config: RunConfig) -> dict[str, float]:
    """The held-out loss at a few loop counts, so that a model that will not extrapolate shows early."""
    horizon, ranks = config.model.shape.loops, engine.ranks
    default = [math.ceil(horizon / 2), horizon, 2 * horizon, 3 * horizon] if horizon > 1 else [1]
    counts = sorted({min(count, MAX_LOOPS) for count in config.train.validate_loops or default})
    rows = torch.zeros(len(counts) + counts[-1], len(heldout), dtype=torch.float64, device=ranks.device)
    at_once, progress = (
        ranks.size * engine.shape.micro_batch,
        Progress("validating", len(heldout), quiet=not ranks.is_main),
    )
    engine.model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), progress:
        for first in range(0, len(heldout), at_once):
            sequences = range(first, min(first + at_once, len(heldout)))
            # ZeRO-3 needs every rank in every pass, so a rank with nothing left runs a sequence and ignores it.
            mine = list(ranks.share(sequences))
            rows[:, mine] = engine.run(_measure, heldout.batch(mine or [0], ranks.device), counts)[:, : len(mine)]
            progress.advance(len(sequences))
    engine.model.train()

    losses, norms = np.split(np.array(engine.sum(rows).tolist()), [len(counts)])
    record = {f"val_loss/r{count}": heldout.loss(row) for count, row in zip(counts, losses, strict=True)}
    record |= {f"state_norm/loop{loop}": float(heldout.token_weights @ row) for loop, row in enumerate(norms, 1)}
    for count, row in zip(counts, losses, strict=True) if len(config.data.weights) > 1 else ():
        for source, loss in zip(heldout.sources, heldout.source_losses(row).tolist(), strict=True):
            record[f"source_val_loss/{source.name}/r{count}"] = loss
    return record


def _measure(model: LoopedLM, batch: MicroBatch, counts: list[int]) -> Tensor:
    """For each sequence, its loss at each count, and its state's mean norm at each loop of the deepest pass."""
    norms: dict[int, Tensor] = {}

    def keep_norm(state: LoopState) -> None:
        norms[state.loop] = batch.mean_over_tokens(state.hidden.norm(dim=-1)).double()

    losses = [loss for _, loss in sequence_losses(model, batch, counts, keep_norm)]
    return torch.stack([*losses, *norms.values()])


def _explain(error: Exception, job: Job, shape: BatchShape | None, ranks: Ranks) -> Exception | None:
    """An error for the user, if they can do something about the failure. Otherwise None."""
    if shape and (isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)):
        train = job.config.train
        return UserError(
            f"out of memory on rank {ranks.rank}; lower train.micro_batch (now {shape.micro_batch}), set "
            f"train.recompute to loop or block (now {train.recompute}), or raise train.zero_stage (now "
            f"{train.zero_stage}): none of them changes the experiment"
        )
    if blamed := blame_plugin(error):
        return UserError(blamed)
    if isinstance(error, UserError | ModelError):
        return error
    if isinstance(error, OSError) and error.strerror:
        return UserError(f"{error.filename or job.run.path}: {error.strerror}; mend that, and run the same command")
    return None
