"""One attempt at a run: claim the folder, find where to start, train, and record how it ended."""

import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack

import torch

from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.progress import warn
from pipeline.runtime.lock import WriterLock
from pipeline.runtime.provenance import code_state
from pipeline.runtime.ranks import Ranks
from pipeline.runtime.run_folder import Outcome
from pipeline.train.batches import BatchShape
from pipeline.train.checkpoints import newest_checkpoint
from pipeline.train.config import RunConfig
from pipeline.train.loop import train
from pipeline.train.naming import arm_name
from pipeline.train.origin import fork_checkpoint
from pipeline.train.preflight import Job, preflight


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
