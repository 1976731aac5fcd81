"""One command's jobs, and the frozen copy of the code and configs that they run."""

import re
import shutil
import time
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from looped_common.bundled import LAUNCH
from looped_common.errors import UserError
from looped_common.files import sha256_json, write_json, write_text
from looped_common.progress import note
from looped_common.settings import Tree
from looped_common.yaml_files import dump_yaml
from pipeline.execute import slurm
from pipeline.execute.profile import Kind, Profile
from pipeline.execute.scripts import Options, Template, log_pattern, render, resource_options
from pipeline.runs.provenance import FROZEN_STATE, PACKAGES, SOURCE, code_state


class Submission:
    """Its folder, under `root`/jobs, holds the code, configs, scripts and logs. A dry run prints and writes nothing."""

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

        `settings` are frozen in a file that becomes the last argument. If such a job is queued, it stands for this one.
        """
        name = _job_name(stage, target)
        # A job that waits for others whatever their fate must wait for these ones, so an older one cannot stand for it.
        if not even_if_failed and (queued := self.queued(stage, target)):
            note(f"{name}: is already job {queued}, with the code and settings that it was submitted with")
            return queued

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
        script = render(template, directives, setup, self._code, [*arguments, *([str(config)] if settings else [])])
        if self.dry_run:
            print(script)
            return name

        self._freeze_code()
        if settings:
            write_text(config, dump_yaml(settings))
        write_text(path, script)
        job = slurm.submit(path)
        print(f"Submitted job {job}, {name}; logs are in {self.folder}")
        return job

    def _freeze_code(self) -> None:
        if self._code.exists():
            return
        # An installed wheel keeps launch/ inside a package.
        for name in (*PACKAGES, *(["launch"] if LAUNCH.parent == SOURCE else [])):
            shutil.copytree(SOURCE / name, self._code / name, ignore=shutil.ignore_patterns("__pycache__"))
        write_json(self._code / FROZEN_STATE, code_state())


def _job_name(stage: str, target: Path) -> str:
    """The queue is the only record of what is submitted, so a name tells its folder from all others."""
    readable = re.sub(r"[^\w.+-]", "_", f"{stage}-{target.name}", flags=re.ASCII)[:100]
    return f"{readable}.{sha256_json(str(target.resolve()))[:6]}"
