"""Submitting to Slurm: the frozen copy of the code and configs, and each stage's jobs and inputs."""

import re
import shutil
import time
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import data_prep
from data_prep import Recipe
from data_prep.claim import Claim
from looped_common.errors import UserError
from looped_common.files import sha256_json, write_json, write_text
from looped_common.lock import WriterLock
from looped_common.progress import note
from looped_common.settings import CONSTRAINTS, LAUNCH, Tree, find_config, merge, read_tree, validate
from looped_common.yaml_files import dump_yaml
from pipeline.evaluate import EvalRequest
from pipeline.execute import slurm
from pipeline.execute.profile import Kind, Profile
from pipeline.execute.slurm import Options, Template, log_pattern, render, resource_options
from pipeline.runtime.provenance import FROZEN_STATE, PACKAGES, SOURCE, code_state
from pipeline.runtime.results import make_output_folder

if TYPE_CHECKING:  # this import would bring torch into `looped data prepare --cluster`
    from pipeline.train.config import RunConfig

TASK_DATA = "task-data"  # a folder beside the runs
_STAGES = ("data", "finish", "train", "tune", "report", "doctor")


class Submission:
    """One submission to Slurm. Its folder, under `root`/jobs, holds the code, configs, scripts and logs.

    A dry run prints the scripts and writes nothing.
    """

    def __init__(self, profile: Profile, root: Path, dry_run: bool = False) -> None:
        self.profile, self.dry_run = profile, dry_run
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.root = root.expanduser().absolute()
        self.folder = self.root / "jobs" / name
        self._code = self.folder / "code"
        if ":" in str(self._code):
            raise UserError(f"{root}: holds a colon, so Python could not find the code frozen there; rename it")

    def queued(self, stage: str, target: Path) -> str | None:
        """The id of the job that is doing `stage` for the folder `target`, or waiting to."""
        return None if self.dry_run else slurm.queued_job(_job_name(stage, target))

    def job(
        self,
        stage: str,
        target: Path,
        arguments: Sequence[str],
        kind: Kind,
        template: Template = "task",
        *,
        settings: Tree | None = None,
        after: Iterable[str | None] = (),
        even_if_failed: bool = False,
        options: Options | None = None,
    ) -> str:
        """Submit `looped ARGUMENTS`, which works on the folder `target`, and return the job's id.

        `settings` are frozen in a file that becomes the last argument. If such a job is already queued, it is reused.
        """
        name = _job_name(stage, target)
        resources, earlier = self.profile.resources(kind), [job for job in after if job]
        directives = {
            "job-name": name,
            "output": log_pattern(self.folder, name),
            "open-mode": "append",
            **resource_options(resources, resources.processes if template == "ranks" else 1),
            **(options or {}),
        }
        if earlier:
            directives["dependency"] = ":".join(["afterany" if even_if_failed else "afterok", *earlier])
            directives["kill-on-invalid-dep"] = "yes"
        config, path = self.folder / f"{name}.yaml", self.folder / f"{name}.sbatch"
        setup = [self.profile.setup] if isinstance(self.profile.setup, str) else self.profile.setup
        arguments = [*arguments, *([str(config)] if settings else [])]
        script = render(template, directives, setup, resources, self._code, arguments)
        if self.dry_run:
            print(script)
            return name

        # Without the lock, two commands in the same second would each find the queue empty.
        with WriterLock(self.folder.with_name(".submitting.lock"), wait=True):
            # An `afterany` job must wait for this submission's jobs, so a queued older one cannot replace it.
            if not even_if_failed and (queued := self.queued(stage, target)):
                note(f"{name}: is already job {queued}, with the code and settings that it was submitted with")
                return queued
            self._freeze_code()
            if settings:
                write_text(config, dump_yaml(settings))
            write_text(path, script, private=True)  # a profile's `setup` may hold a key
            job = slurm.submit(path)
        print(f"Submitted job {job}, {name}; logs are in {self.folder}")
        return job

    def _freeze_code(self) -> None:
        if self._code.exists():
            return
        left_out = shutil.ignore_patterns("__pycache__", "clusters")  # profiles may hold keys
        for name in PACKAGES:
            shutil.copytree(SOURCE / name, self._code / name, ignore=left_out)
        if LAUNCH.parent == SOURCE:  # an installed wheel keeps launch/ and constraints.txt inside a package
            shutil.copytree(LAUNCH, self._code / LAUNCH.name, ignore=left_out)
            shutil.copy(CONSTRAINTS, self._code)
        write_json(self._code / FROZEN_STATE, code_state())


def _job_name(stage: str, target: Path) -> str:
    """A name that is unique to the folder, since the queue is the only record of what is submitted."""
    readable = re.sub(r"[^\w.+-]", "_", f"{stage}-{target.name}", flags=re.ASCII)[:100]
    return f"{readable}.{sha256_json(str(target.resolve()))[:6]}"


def _stage_writing(command: str, out: Path) -> str:
    """Every run has a folder called eval, so the job's name needs the run's too."""
    return f"{command}-{out.absolute().parent.name}"


def job_names(*targets: Path) -> set[str]:
    """Every name that a job which works on one of these folders can have."""
    return {
        _job_name(stage, target)
        for target in targets
        for stage in (*_STAGES, _stage_writing("eval", target), _stage_writing("analyze", target))
    }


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
        "nodes",
        settings=config.model_dump(),
        after=after,
        options={"signal": f"B:USR1@{profile.warning_seconds}", "requeue": True},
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
            make_output_folder(request.out)
    return submit_on_ranks(submission, request.arguments(), request.out, [training])


def submit_on_ranks(
    submission: Submission, arguments: Sequence[str], out: Path, after: Iterable[str | None] = ()
) -> str:
    """`looped eval MODEL` or `looped analyze MODEL`, writing to `out`."""
    command, model, *_ = arguments
    stage = _stage_writing(command, out)
    job = submission.job(stage, out, arguments, "evaluate", "ranks", after=after)
    if (script := submission.folder / f"{_job_name(stage, out)}.sbatch").is_file():
        write_json(script.with_suffix(".json"), {"model": model})  # `looped prune` keeps this model
    return job


def data_recipe(config: "RunConfig") -> Recipe | None:
    """`data.recipe`, a recipe's name or one written in place, aimed at `data.path`."""
    given = config.data.recipe
    if given is None or config.data.path is None:
        return None
    tree = dict(given) if isinstance(given, dict) else {"extends": given}
    parent = tree.pop("extends", None)
    tree = merge(read_tree(find_config(parent)) if parent else {}, tree | {"out": config.data.path})
    if tree.get("plugins"):
        from pipeline.train.plugins import with_loaded_plugins

        tree = with_loaded_plugins(tree, "data.recipe")
    return validate(Recipe, tree, "data.recipe")


def snapshot_tasks(request: EvalRequest, download: bool) -> None:
    """Check the tasks now rather than after training and, if asked, copy their data from the Hub."""
    if request.task_names and request.task_data:
        from pipeline.evaluate.lookup import find_definitions
        from pipeline.evaluate.sources import check_snapshot, fetch_tasks

        definitions = find_definitions(request.task_names, request.bbh_subtasks, request.num_fewshot)
        (fetch_tasks if download else check_snapshot)(definitions, request.task_data)
