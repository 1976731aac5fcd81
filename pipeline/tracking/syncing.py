"""Syncing a folder: once, again and again, or on behalf of another command, which it must never fail or hold up."""

import os
import select
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from looped_common.errors import UserError
from looped_common.processes import collect_garbage_rarely, die_with_parent
from looped_common.progress import warn
from pipeline.runtime.finder import MARKS, Kind, find_folders, kind_of
from pipeline.runtime.provenance import with_our_code
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import read_record
from pipeline.runtime.study_folder import StudyFolder
from pipeline.tracking.entries import (
    Source,
    describe,
    is_own_evaluation,
    parts_of,
    reading,
    status_of,
    trainer_of,
    trainers_of_average,
)
from pipeline.tracking.store import EmbeddedStore, Store, find_store

INTERVAL_SECONDS = 30.0

_MLFLOW_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",  # its errors reach the user as ours
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's defaults would wait for minutes on a dead server.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    # No connection may outlive the lock: NFS shows another host's writes only to a file opened afterwards.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
}


def load_mlflow() -> None:
    """Import MLflow. That takes seconds, so no module that a command starts with does it."""
    os.environ |= _MLFLOW_SETTINGS | os.environ
    import mlflow  # noqa: F401


def sync(folder: Path, restore_deleted: bool = False) -> str:
    """Mirror every run, evaluation and study at or under `folder`, and say in one line what was done."""
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder; name one that holds runs, evaluations or studies")
    store = find_store(folder)
    if not any(find_folders(folder)) and not (isinstance(store, EmbeddedStore) and store.exists()):
        return f"{folder} holds no runs, evaluations or studies"
    follower = Follower(folder, store, restore_deleted)
    for problem in follower.catch_up():
        warn(problem)
    return follower.summary


class Follower:
    """Syncs one folder again and again, at little cost while nothing changes."""

    def __init__(self, folder: Path, store: Store, restore_deleted: bool = False) -> None:
        self._folder, self._store, self._restore_deleted = folder, store, restore_deleted
        self._stamps: dict[Source, object] = {}
        self._holders: dict[str, Path] = {}  # by id
        self.experiment = self.summary = ""

    def catch_up(self) -> list[str]:
        """Mirror what has changed since the last call that succeeded. Returns why any folder was left out."""
        if isinstance(self._store, EmbeddedStore) and not self._store.exists():
            self._stamps.clear()
        stamps = {source: _stamp(*source) for source in _find_sources(self._folder)}
        changed = [source for source, stamp in stamps.items() if stamp != self._stamps.get(source)]
        any_gone = not self.experiment or not self._stamps.keys() <= stamps.keys()
        problems = self._mirror(changed, any_gone) if changed or any_gone else []
        self._stamps = stamps
        return problems

    def _mirror(self, sources: list[Source], any_gone: bool) -> list[str]:
        load_mlflow()
        from pipeline.tracking.mirror import connect

        problems, kinds = [], {}
        # Files are read under the lock, so an older reading never overwrites a newer one.
        with connect(self._store, self._restore_deleted) as mirror:
            for kind, folder in sources:
                try:
                    entry = describe(kind, folder)
                    if (first := self._holders.get(entry.id, folder)) != folder and kind_of(first):
                        raise UserError(f"{folder}: is a copy of {first}")
                    mirror.write(entry)
                    self._holders[entry.id], kinds[entry.id] = folder, kind
                except UserError as error:
                    problems.append(f"{error}; this {kind} is not mirrored")
            if any_gone:
                mirror.runs.sweep(self._folder.resolve())
        kinds = {looped_id: kind for looped_id, kind in kinds.items() if looped_id not in mirror.left_deleted}
        plurals = {"run": "runs", "average": "averages", "evaluation": "evaluations", "study": "studies"}
        held = ", ".join(f"{n} {kind if n == 1 else plurals[kind]}" for kind, n in Counter(kinds.values()).items())
        changes = f"{count} updated" if (count := len(mirror.runs.changed)) else "nothing had changed"
        changes += f", {len(problems)} skipped" if problems else ""
        if mirror.left_deleted:
            changes += f"; {len(mirror.left_deleted)} that you deleted there stay so, until you add --restore-deleted"
        self.experiment, self.summary = (
            mirror.runs.experiment,
            f"Mirrored {held or 'nothing'} to {self._store} ({changes})",
        )
        return problems


def _find_sources(root: Path) -> list[Source]:
    """Everything at or under `root`, the runs that it refers to, and the studies that name those runs."""
    # What `looped eval --checkpoints` keeps for each step is mirrored as one curve, with the evaluation above it.
    found = {
        each for each in find_folders(root) if not each[1].match("checkpoints/step-*") or each[1] == root.resolve()
    }
    for kind, folder in list(found):
        with suppress(UserError), reading(folder):  # the error is reported when the source is described
            if kind == "study":
                found |= parts_of(StudyFolder.open(folder)).keys()
            elif kind == "evaluation":
                runs = [run for run in (trainer_of(folder), RunFolder(folder.parent)) if run and run.exists()]
                found |= {("run", run.path) for run in runs}
                found -= {(kind, folder) for run in runs if is_own_evaluation(folder, run)}
                found |= {
                    ("average", model)
                    for model in [Path(read_record(folder)["model"]).resolve()]
                    if kind_of(model) == "average"
                }
    for folder in [folder for kind, folder in found if kind == "average"]:
        with suppress(UserError), reading(folder):
            found |= {("run", run.path) for run in trainers_of_average(folder)}
    if kind_of(root) == "run":
        for kind, folder in find_folders(root.resolve().parent / "studies"):
            with suppress(UserError), reading(folder):
                if kind == "study" and ("run", root.resolve()) in parts_of(StudyFolder.open(folder)):
                    found.add((kind, folder))
    return sorted(found, key=lambda source: (list(MARKS).index(source[0]), source[1]))


def _stamp(kind: Kind, folder: Path) -> object:
    """A cheap fingerprint that changes whenever the entry would."""
    files, runs = [folder / MARKS[kind]], []
    with suppress(UserError), reading(folder):
        if kind == "run":
            files, runs = [*folder.iterdir(), *folder.glob("eval/*")], [RunFolder(folder)]
        elif kind == "study":
            study = StudyFolder.open(folder)
            files += [*study.report.rglob("*"), *(path / MARKS[part] for part, path in parts_of(study))]
            runs = [member.run for member in study.everyone]
        states = (
            [run.describe_state() for run in runs if run.exists()],
            kind in ("run", "evaluation") and status_of(folder / "eval" if runs else folder),
        )
        return states, {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}
    return object()  # a file came or went just now


def try_sync(folder: Path) -> None:
    """`sync`, for the end of another command: it takes a bounded time, and a failure is one warning."""
    with _child(folder, interval=0, server_wait=60, file_wait=180):
        pass


@contextmanager
def mirroring(run_dir: Path, interval: float = INTERVAL_SECONDS) -> Iterator[None]:
    """Mirror the run every `interval` seconds while the block lasts, and once at its end."""
    with _child(run_dir, interval, server_wait=5, file_wait=60):  # a file may have to be created, but does not hang
        yield


@contextmanager
def mirroring_study(folder: Path) -> Iterator[None]:
    """The same for a study and all its runs. If this process is killed, there is no last sync."""
    with _child(folder, INTERVAL_SECONDS, server_wait=60, file_wait=180, before=die_with_parent):
        yield


@contextmanager
def _child(
    folder: Path, interval: float, server_wait: float, file_wait: float, before: Callable[[], None] | None = None
) -> Iterator[None]:
    """Sync in a child process, since only a process can be stopped in the middle of a call to MLflow."""
    is_file = isinstance(find_store(folder), EmbeddedStore)
    if is_file and os.environ.get("SLURM_JOB_ID"):  # jobs end on many nodes at once, which SQLite cannot handle
        yield
        return
    # -P, since the working directory may hold other code under our names.
    command = [sys.executable, "-P", "-c", f"from {__name__} import _follow; _follow()", folder.absolute(), interval]
    pipe, log = subprocess.PIPE, None if os.environ.get("LOOPED_DEBUG") else subprocess.DEVNULL
    # The child gets its own process session, so that Ctrl-C reaches only us.
    with subprocess.Popen(
        list(map(str, command)),
        env=with_our_code(os.environ),
        stdin=pipe,
        stdout=pipe,
        stderr=log,
        text=True,
        start_new_session=True,
        preexec_fn=before,
    ) as child:
        try:
            yield
        finally:
            seconds = file_wait if is_file else server_wait
            try:
                output = child.communicate(timeout=seconds)[0].strip()  # closing its input asks for the last sync
                problem = child.returncode and (output or f"the sync ended with code {child.returncode}")
            except subprocess.TimeoutExpired:
                problem = f"the sync took more than {seconds:g} s"
            finally:
                child.kill()
            if problem:
                warn(f"{problem}. Nothing is lost: `looped sync` will bring MLflow up to date")


def _follow() -> None:
    """The child process. It syncs at an interval (0: never), and once more when its standard input ends."""
    folder, interval = Path(sys.argv[1]), float(sys.argv[2])

    def has_ended(seconds: float) -> bool:
        return bool(select.select([sys.stdin], [], [], seconds)[0])

    collect_garbage_rarely()
    load_mlflow()  # now, so that the last sync is quick however short the run
    while not kind_of(folder) and not has_ended(1):
        pass
    follower = Follower(folder, store := find_store(folder))
    while True:
        is_last = not interval or has_ended(0)
        try:
            is_ours = any(find_folders(folder)) and not (isinstance(store, EmbeddedStore) and store.ui_elsewhere())
            problems = follower.catch_up() if is_ours else []
        except Exception as error:  # the next round may do better
            problems = [str(error) if isinstance(error, UserError) else f"the sync failed ({error!r})"]
        if is_last:
            print(*problems[:1], flush=True)
            os._exit(bool(problems))  # unloading MLflow takes most of a second
        has_ended(interval)
