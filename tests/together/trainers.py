"""Real ranks that stay up between runs, since a launch takes longer than many tiny runs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from pipeline.execute.launch import Placement


class Killed(BaseException):
    """It passes every handler, so a run's folder is left as a dead process leaves it."""


class Trainers:
    """Stands in for `launch`, and counts the steps that each run takes."""

    def __init__(self, folder):
        self._folder, self._groups = folder, {}
        self.steps, self.kill_after = [], None

    def launch(self, job, placement, mirror=False):
        inbox = self._folder / str(placement.ranks)
        if inbox not in self._groups:
            inbox.mkdir()
            environment = Placement(placement.ranks).environment() | {"WORKER": __name__, "OMP_NUM_THREADS": "1"}
            self._groups[inbox] = subprocess.Popen(placement.command([str(inbox)]), env=environment)
        number = len(list(inbox.glob("*.answer")))
        _write(inbox / f"{number}.request", {"config": job.config.model_dump(), "kill_after": self.kill_after})
        steps = _wait_for(inbox / f"{number}.answer", lambda: self._groups[inbox].poll() is None)
        self.steps.append((job.config, steps))
        if steps == self.kill_after:
            raise Killed
        return job.run.attempts()[-1]

    def close(self):
        for inbox, group in self._groups.items():
            _write(inbox / f"{len(list(inbox.glob('*.answer')))}.request", None)
            group.wait(60)


def _write(path, content):
    path.with_suffix(".tmp").write_text(json.dumps(content))
    path.with_suffix(".tmp").rename(path)


def _wait_for(path, is_alive):
    while not path.exists():
        assert is_alive(), "the other side has ended"
        time.sleep(0.02)
    return json.loads(path.read_text())


def _serve(inbox):
    from pipeline.train.worker import import_deepspeed

    import_deepspeed()
    from pipeline.train.config import build_config
    from pipeline.train.engine import connect
    from pipeline.train.loop import run_attempt

    ranks, number = connect(timeout_minutes=30), 0
    while request := _wait_for(inbox / f"{number}.request", inbox.exists):
        steps = []

        def should_stop(steps=steps, last=request["kill_after"]):
            steps.append(None)
            if len(steps) == last:
                raise Killed
            return False

        try:
            run_attempt(build_config([request["config"]], "request"), ranks, should_stop)
        except Killed:
            ranks.gather(None)
        if ranks.is_main:
            _write(inbox / f"{number}.answer", len(steps))
        number += 1


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
    os._exit(0)
