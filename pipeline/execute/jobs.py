"""The job or jobs of each stage. Each function returns the id that later stages wait for."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import data_prep
from data_prep.claim import Claim
from looped_common.progress import note
from pipeline.evaluate import EvalRequest
from pipeline.execute.inputs import TASK_DATA, snapshot_tasks
from pipeline.execute.submission import Submission

if TYPE_CHECKING:
    from pipeline.train.config import RunConfig


def submit_data(submission: Submission, recipe: data_prep.Recipe) -> str | None:
    """Fetch here, where there is internet; then an array tokenizes, and one more job writes the shards."""
    if Claim(recipe).complete():
        note(f"{recipe.out}: is complete")
        return None
    if not submission.dry_run:
        data_prep.fetch(recipe)
    profile, settings = submission.profile, recipe.model_dump(mode="json")
    prepare = ["data", "prepare", f"--workers={profile.resources('cpu').cpus}"]
    array = {"array": f"0-{profile.data_parts - 1}"}
    parts = submission.job("data", recipe.out, prepare, "cpu", settings=settings, options=array)
    return submission.job("finish", recipe.out, [*prepare, "--finish"], "cpu", settings=settings, after=[parts])


def submit_training(submission: Submission, config: "RunConfig", after: Iterable[str | None] = ()) -> str:
    """`config` has absolute paths."""
    profile = submission.profile
    return submission.job(
        "train",
        Path(str(config.run.dir)),
        ["train", f"--nodes={profile.nodes}", f"--nproc={profile.processes}"],
        "train",
        "train",
        settings=config.model_dump(),
        after=after,
        options={"signal": f"B:USR1@{profile.warning_seconds}"},
    )


def submit_evaluation(submission: Submission, request: EvalRequest) -> str:
    """Copy the tasks here, where there is internet, and wait for the run if it is still to train."""
    from pipeline.evaluate.run import make_plan

    download, training = request.task_data is None, submission.queued("train", request.model)
    if download and request.task_names:
        request = request.model_copy(update={"task_data": submission.root / TASK_DATA})
    if not submission.dry_run:
        snapshot_tasks(request, download)
        if not training:
            make_plan(request)
    return submit_on_ranks(submission, request.arguments(), request.out, [training])


def submit_on_ranks(
    submission: Submission, arguments: Sequence[str], out: Path, after: Iterable[str | None] = ()
) -> str:
    """`looped eval` or `looped analyze`, writing to `out`."""
    stage = f"{arguments[0]}-{out.absolute().parent.name}"
    return submission.job(stage, out, arguments, "evaluate", "ranks", after=after)
