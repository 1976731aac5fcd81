"""One attempt at a run: claim the folder, find where to start, train, and record how it ended."""

import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import TypeVar

import torch

from data_prep import is_url
from looped_common.errors import UserError
from looped_common.files import NFS_DELAY, is_visible, read_json
from looped_common.lock import WriterLock
from looped_common.progress import warn
from pipeline.devices import Ranks
from pipeline.model import ModelError, ModelFolder
from pipeline.model.cost import Cost, skeleton
from pipeline.model.registry import blame_plugin
from pipeline.runs.provenance import code_state
from pipeline.runs.run_folder import Outcome
from pipeline.train.batches import BatchShape, Source
from pipeline.train.checkpoints import Checkpoint, newest_checkpoint
from pipeline.train.config import RunConfig
from pipeline.train.job import Job, preflight
from pipeline.train.loop import Training
from pipeline.train.memory import choose_batch
from pipeline.train.naming import arm_name
from pipeline.train.origin import check_code, fork_checkpoint

T = TypeVar("T")
_MEET_SECONDS = 2


def run_attempt(config: RunConfig, ranks: Ranks, should_stop: Callable[[], bool]) -> tuple[Outcome, str]:
    with ExitStack() as claim:
        job, number = _on_main(ranks, lambda: _claim(config, ranks, claim))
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


def _train(
    job: Job, attempt: int, shape: BatchShape, ranks: Ranks, should_stop: Callable[[], bool]
) -> tuple[Outcome, str]:
    if not _fetch_shards(job.stream.sources, ranks, should_stop):
        return "stopped", "asked to stop while fetching the data"
    if start := _on_main(ranks, lambda: _find_start(job, attempt)):
        for name in start.sha256:
            is_visible(start.path / name, NFS_DELAY)
    return Training(job, shape, ranks, start).run(should_stop)


def _fetch_shards(sources: Sequence[Source], ranks: Ranks, should_stop: Callable[[], bool]) -> bool:
    """False if asked to stop first. The ranks keep meeting, or those of a faster node would time out waiting."""
    if not (remote := [source for source in sources if is_url(source.location)]):
        return True
    fetching = ThreadPoolExecutor(1).submit(lambda: [source.reader("train") for source in remote])
    while not all(ranks.gather(bool(wait([fetching], _MEET_SECONDS).done and fetching.result()))):
        if any(ranks.gather(should_stop())):
            return False
    return True


def _on_main(ranks: Ranks, work: Callable[[], T]) -> T:
    """Only rank 0 looks at the run's folder, since another node may see it late. All get its answer or its refusal."""
    answer = refusal = None
    if ranks.is_main:
        try:
            answer = work()
        except (UserError, ModelError) as error:
            refusal = error
    answer, refusal = ranks.gather((answer, refusal))[0]
    if refusal:
        raise refusal
    return answer  # type: ignore[return-value]


def _claim(config: RunConfig, ranks: Ranks, claim: ExitStack) -> tuple[Job, int | None]:
    """The job and this attempt's number, unless the run is finished."""
    claim.enter_context(WriterLock(preflight(config, ranks.size).run.lock))
    job = preflight(config, ranks.size)  # again, now that nobody else can change the folder
    return job, None if job.run.is_finished() else _begin(job, ranks)


def _begin(job: Job, ranks: Ranks) -> int:
    run, config, seq_len = job.run, job.config, job.manifest.seq_len
    manifest, started_as = read_json(job.data / "manifest.json"), {"recipe": job.recipe, "parent": job.parent}
    # Preflight lets the recipe change only while no step has been taken, and the plugins only on request.
    if not run.exists() or (not run.has_progress() and run.info() | started_as != run.info()):
        info = {"id": uuid.uuid4().hex, "name": arm_name(config), "created": time.time(), "steps": job.steps}
        info["cost"] = asdict(Cost.of(skeleton(config.model), seq_len))
        info["flops_per_token"] = job.flops_per_token
        info["sources"] = [
            {
                "name": each.name,
                "location": each.location,
                "weight": each.weight,
                "fingerprint": each.manifest.fingerprint,
                "source": each.manifest.source.model_dump(include={"dataset", "revision"}),
                "sequences": {split: each.manifest.sequences(split) for split in ("train", "val")},
            }
            for each in job.stream.sources
        ]
        run.create(info | started_as, manifest)
    elif (before := run.info()["recipe"].get("plugins")) != job.recipe.get("plugins"):
        changes = [
            *run.info().get("earlier_plugins", []),
            {"until_step": max(run.checkpoint_steps(), default=0), "plugins": before},
        ]
        run.create(run.info() | {"recipe": job.recipe, "earlier_plugins": changes}, manifest)
    if run.checkpoint_steps() and run.attempts() and (code := run.attempts()[-1].code) != code_state():
        warn(f"Looped's code has changed since this run's last attempt, at commit {code['commit']}; attempts/ has both")
    run.write_config(config.model_dump())
    for plugin in config.plugins:
        plugin.write(run.path)
    device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "cpu"
    return run.begin_attempt(ranks.size, device)


def _find_start(job: Job, attempt: int) -> Checkpoint | None:
    if start := newest_checkpoint(job.run):
        check_code(ModelFolder.open(start.path), job.config)
    start = start or fork_checkpoint(job.config)
    job.run.rewind(attempt, start.step if start else 0)
    if start and any(row["step"] == start.step for row in job.run.metrics()):
        return replace(start, record=None)  # it is logged already
    return start


def _explain(error: Exception, job: Job, shape: BatchShape | None, ranks: Ranks) -> Exception | None:
    """The faults that a user can do something about."""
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
