"""Looped's runs in an MLflow store: finding the one for an entry, and replacing it, through MLflow's API alone.

MLflow cannot delete a point. So when a run disagrees with the files, a successor inherits what the user added, and the
old run is retired: tagged, then deleted. A deleted run without that tag was deleted by the user, and stays so.
"""

import hashlib
import html
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient, entities
from mlflow.entities import LoggedModel, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path

from looped_common.errors import UserError
from looped_common.files import is_visible
from looped_common.privacy import user_name
from pipeline.runtime.finder import MARKS
from pipeline.tracking.entries import NOTE, RUN_FILES, SCORE_KEY, Entry, milliseconds
from pipeline.tracking.store import EmbeddedStore, Store

PARENT, EXTERNAL, _NAME = "mlflow.parentRunId", "mlflow.model.isExternal", "mlflow.runName"
# Digests of the artifacts, which include the scores, and of the description that we last wrote.
FILES_DIGEST, _NOTE_DIGEST = "looped.digest.artifacts", "looped.digest.note"
SCORE_TIMES = "looped.digest.score_times"  # the timestamps that tell our scores from a user's under a similar name
_RETIRED = "looped.retired"
_HOME, _SUCCEEDED_BY = "looped.artifacts", "looped.succeeded_by"  # tags of an experiment
_OUR_FOLDERS = {"eval", "report", "plugins", "attempts"}
_TABLE_ALONE = re.compile(r"\| arm \| seed \| baseline \| run \| state \|(\n\|.*)*")


class StoredRuns:
    def __init__(self, store: Store, restore_deleted: bool) -> None:
        self.client, self._restore_deleted = MlflowClient(store.uri), restore_deleted
        self._home = store.artifacts.as_uri() if isinstance(store, EmbeddedStore) else None
        self.changed: set[str] = set()  # the `looped.id` of every run that was written to
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "looped"
        found = self._open_experiment(name)
        self.experiment: str = found.experiment_id
        self.is_deleted = found.lifecycle_stage != "active"
        earlier = self.client.search_experiments(filter_string=f"tags.`{_SUCCEEDED_BY}` = '{digest_of(name)}'")
        # The experiments that the store had before it was moved, and where their artifacts were then.
        self._earlier = {each.experiment_id: each.tags[_HOME] for each in earlier if each.name != name}

    def run_for(self, entry: Entry) -> Run | None:
        """The entry's run, or None if the user deleted it. Runs of the folder's earlier content are retired."""
        here, key = self._at(entry.kind, entry.folder), "looped.eval.weights_sha256"
        same = self.search("looped.id", entry.id, ViewType.ALL)
        if entry.kind != "run":  # the same weights under other options, or a study that has moved
            same += [each for each in here if each.data.tags.get(key) == entry.tags.get(key)]
        elif "looped.eval.status" in entry.tags:
            here += self._at("evaluation", entry.folder / "eval")
        runs = {each.info.run_id: each for each in same}
        for other in here:
            if _is_active(other) and other.info.run_id not in runs:
                self._retire(other)

        active = [each for each in runs.values() if _is_active(each)]
        if not active and (deleted := [each for each in runs.values() if _RETIRED not in each.data.tags]):
            if not self._restore_deleted:
                return None
            run_id = max(deleted, key=lambda each: FILES_DIGEST in each.data.tags).info.run_id
            self.client.restore_run(run_id)
            self.changed.add(entry.id)
            active = [self.client.get_run(run_id)]
        if not any(map(self._is_live, active)):
            created = self._create(entry, last := max(active or same, key=_last_written, default=None))
            if last and not active:  # an evaluation that was deleted, and has been made again
                self._inherit(created, last, entry)
            # Two writers may meet on a server, and must then agree on one run.
            active += [*filter(self._is_live, self.search("looped.id", entry.id))] or [created]
        run = next(filter(self._is_live, active))
        for other in active:
            if other is not run:
                self._retire(other, run, entry)
        return run if len(active) == 1 else self.client.get_run(run.info.run_id)

    def replace(self, run: Run, entry: Entry) -> Run:
        """A successor to `run`, with none of what Looped logged."""
        self._mark_retired(run)
        successor = self._create(entry, run)
        self._retire(run, successor, entry)
        return self.client.get_run(successor.info.run_id)

    def sweep(self, root: Path) -> None:
        """Mirror the deletion of folders under `root`. An evaluation is retired; a run or a study is only tagged."""
        for experiment, then in self.paths_of(root).items() if not self.is_deleted else ():
            pattern = re.sub(r"[^a-zA-Z0-9/]", "_", str(then))  # MLflow's search cannot quote every text
            for run in self.client.search_runs(
                [experiment], f"tags.`looped.folder` LIKE '{pattern}%'", max_results=50_000
            ):
                kind, folder = run.data.tags["looped.kind"], Path(run.data.tags["looped.folder"])
                is_ours = folder.is_relative_to(then) and run.data.tags["looped.place"] == place_of(kind, folder)
                if not is_ours or is_visible(root / folder.relative_to(then) / MARKS[kind]):
                    continue
                if kind == "evaluation" or _RETIRED in run.data.tags:
                    self._retire(run)
                else:
                    scores = "out of date: its folder is gone" if "looped.eval.status" in run.data.tags else ""
                    self.set_tags(run, {"looped.state": "folder gone", "looped.eval.status": scores})

    def mlflow_id(self, looped_id: str) -> str:
        runs = filter(self._is_live, self.search("looped.id", looped_id) if looped_id else ())
        return next((run.info.run_id for run in runs), "")

    def search(self, tag: str, value: str, view: int = ViewType.ACTIVE_ONLY) -> list[Run]:
        """The runs with this tag, oldest first."""
        if not value.isalnum():  # MLflow's search cannot quote every text
            raise UserError(f"{value!r} is not an id that Looped gave")
        runs = self.client.search_runs([self.experiment, *self._earlier], f"tags.`{tag}` = '{value}'", view, 10_000)
        return sorted(runs, key=lambda run: (run.info.start_time, run.info.run_id))

    def paths_of(self, folder: Path) -> dict[str, Path]:
        """The path under which each experiment knows `folder`, if it has moved along with the store."""
        paths = dict.fromkeys([self.experiment, *self._earlier], folder)
        for experiment, old_home in self._earlier.items():
            then, now = (Path(local_file_uri_to_path(home)).parent for home in (old_home, self._home or old_home))
            if folder.is_relative_to(now):
                paths[experiment] = then / folder.relative_to(now)
        return paths

    def set_tags(self, run: Run, tags: Mapping[str, str]) -> None:
        """An empty value removes the tag. A name, label or description that is not as we left it is the user's."""
        held, wanted = run.data.tags, dict(tags)
        before, after = _labels(held, run.data.params), _labels(held | wanted, run.data.params)
        wanted |= {key: after[key] for key in before if held.get(key, "") == before[key]}
        if (note := wanted.pop(NOTE, "")) and note != html.unescape(old := held.get(NOTE, "")):
            is_ours = digest_of(old) == held[_NOTE_DIGEST] if _NOTE_DIGEST in held else _TABLE_ALONE.fullmatch(old)
            wanted |= (
                {NOTE: note, _NOTE_DIGEST: digest_of(note)} if is_ours or not (old or _NOTE_DIGEST in held) else {}
            )
        changes = {key: value for key, value in wanted.items() if value != held.get(key, "")}
        if new := [RunTag(key, value) for key, value in changes.items() if value]:
            self.client.log_batch(run.info.run_id, tags=new, synchronous=True)
        for key, value in changes.items():
            self.changed.add(wanted.get("looped.id") or held["looped.id"])
            held[key] = value
            if not value:
                self.client.delete_tag(run.info.run_id, key)
                del held[key]

    def model_of(self, run: Run, entry: Entry, path: str) -> LoggedModel:
        """An external model, in MLflow's terms: it names the folder, and the weights stay there."""
        if found := self._models(run):
            return found[0]
        name, tags = re.sub(r"[/:.%\"']", "_", entry.name), {EXTERNAL: "true", "looped.model": path}
        return self.client.create_logged_model(self.experiment, name, run.info.run_id, tags, entry.params, "LoopedLM")

    def upload(self, uri: str, files: Mapping[str, bytes]) -> None:
        repository = get_artifact_repository(uri, self.client.tracking_uri)
        for old in {each.path for each in repository.list_artifacts()} & _OUR_FOLDERS:
            with suppress(MlflowException, NotImplementedError):  # not every artifact store can delete
                repository.delete_artifacts(old)
        with TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            repository.log_artifacts(folder)

    def _is_live(self, run: Run) -> bool:
        return _RETIRED not in run.data.tags and run.info.experiment_id == self.experiment

    def _at(self, kind: str, folder: Path) -> list[Run]:
        """The runs, deleted ones too, that mirror this folder."""
        paths = self.paths_of(folder)
        found = {path: self.search("looped.place", place_of(kind, path), ViewType.ALL) for path in set(paths.values())}
        return [
            run for experiment, path in paths.items() for run in found[path] if run.info.experiment_id == experiment
        ]

    def _create(self, entry: Entry, predecessor: Run | None) -> Run:
        tags = dict(predecessor.data.tags) if predecessor else {"mlflow.user": user_name(), _NAME: entry.name}
        tags = {key: value for key, value in tags.items() if key not in (_RETIRED, FILES_DIGEST)} | {SCORE_TIMES: "0"}
        # Keep the old folder tag for now: `_set_tags` uses it to tell which names the user set.
        identity = identity_tags(entry) | {"looped.folder": tags.get("looped.folder", str(entry.folder))}
        return self.client.create_run(self.experiment, milliseconds(entry.started), tags | identity)

    def _mark_retired(self, run: Run) -> None:
        self.set_tags(run, {_RETIRED: run.data.tags.get(_RETIRED) or str(time.time())})

    def _retire(self, run: Run, successor: Run | None = None, entry: Entry | None = None) -> None:
        self._mark_retired(run)
        if successor and entry:
            self._inherit(successor, run, entry)
        for model in self._models(run):
            self.client.delete_logged_model(model.model_id)
        self.upload(self._artifact_uri(run), {})  # a deleted run can still be read, and its diffs may hold a key
        self.client.delete_run(run.info.run_id)
        self.changed.add(run.data.tags["looped.id"])

    def _inherit(self, successor: Run, run: Run, entry: Entry) -> None:
        """Copy to `successor` all that a user added to `run`, and give it `run`'s children."""
        client, old, new = self.client, run.info.run_id, successor.info.run_id
        lacking = run.data.tags.keys() - successor.data.tags.keys()
        self.set_tags(successor, {key: run.data.tags[key] for key in lacking if not key.startswith("looped.")})
        for child in self.search(PARENT, old):
            self.set_tags(child, {PARENT: new})

        for model in self._models(run):
            typed = {
                key: each
                for key, each in model.tags.items()
                if key == NOTE or not key.startswith(("looped.", "mlflow."))
            }
            if typed and entry.model:
                client.set_logged_model_tags(self.model_of(successor, entry, entry.model[0]).model_id, typed)

        scores = score_keys(run)
        others = [each for each in run.data.to_proto().metrics if each.key not in scores]
        steps = {(each.step, each.timestamp) for key in ("lr", "loss") for each in client.get_metric_history(old, key)}
        keys = [each.key for each in others if (each.step, each.timestamp) not in steps]
        metrics = [
            Metric(key, m.value, m.timestamp, m.step) for key in keys for m in client.get_metric_history(old, key)
        ]
        known = entry.params.keys() | successor.data.params.keys()
        params = [Param(*each) for each in run.data.params.items() if each[0] not in known]
        client.log_batch(new, metrics, params, synchronous=True)
        if inputs := [each for each in run.inputs.dataset_inputs if "looped" not in {tag.key for tag in each.tags}]:
            client.log_inputs(new, inputs)

        repository = get_artifact_repository(self._artifact_uri(run), client.tracking_uri)
        if names := {each.path for each in repository.list_artifacts()} - {*_OUR_FOLDERS, *RUN_FILES}:
            with TemporaryDirectory() as folder:
                for name in names:
                    repository.download_artifacts(name, folder)
                client.log_artifacts(new, folder)

    def _artifact_uri(self, run: Run) -> str:
        """Where the run's artifacts are now. The old place may still belong to another copy of the store."""
        old_home = self._earlier.get(run.info.experiment_id)
        return (
            run.info.artifact_uri.replace(old_home, self._home, 1) if old_home and self._home else run.info.artifact_uri
        )

    def _models(self, run: Run) -> list[LoggedModel]:
        models = self.client.search_logged_models([run.info.experiment_id], f"source_run_id = '{run.info.run_id}'")
        return [model for model in models if "looped.model" in model.tags]

    def _open_experiment(self, name: str) -> entities.Experiment:
        client = self.client
        found = client.get_experiment_by_name(name) or self._create_experiment(name)
        if found.lifecycle_stage != "active":
            if not self._restore_deleted:
                return found
            client.restore_experiment(found.experiment_id)
        if self._home and found.tags.get(_HOME, self._home) != self._home:
            # The store was moved or copied, and MLflow cannot give an experiment another place for its artifacts.
            client.set_experiment_tag(found.experiment_id, _SUCCEEDED_BY, digest_of(name))
            client.rename_experiment(found.experiment_id, f"{name}, before move {found.experiment_id}")
            return self._create_experiment(name)
        return client.get_experiment(found.experiment_id)

    def _create_experiment(self, name: str) -> entities.Experiment:
        tags = {"mlflow.experimentKind": "custom_model_development"}  # or else the UI opens on traces, not runs
        try:
            self.client.create_experiment(name, self._home, tags | ({_HOME: self._home} if self._home else {}))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return self.client.get_experiment_by_name(name)


def score_keys(run: Run) -> dict[str, str]:
    """The scores that Looped logged, each with its last point's timestamp. Earlier releases listed no timestamps."""
    times = run.data.tags.get(SCORE_TIMES)
    scores = (each for each in run.data.to_proto().metrics if SCORE_KEY.match(each.key))
    return {each.key: str(each.timestamp) for each in scores if times is None or str(each.timestamp) in times.split()}


def _is_active(run: Run) -> bool:
    return run.info.lifecycle_stage == "active"


def _last_written(run: Run) -> float:
    """Retired runs of one entry share their start, so each is tagged with the time of its retirement."""
    return float(run.data.tags.get(_RETIRED, "inf"))


def first_study(tags: Mapping[str, str]) -> str | None:
    """MLflow gives a run one parent. Of several studies, the first by name is the parent and names the arm."""
    return min(
        (key.removeprefix("study_id.") for key in tags if key.startswith("study_id.") and tags[key]), default=None
    )


def _labels(tags: Mapping[str, str], params: Mapping[str, str]) -> dict[str, str]:
    """What a run with these tags is called, unless a user says otherwise."""
    study, folder = first_study(tags), Path(tags["looped.folder"])
    arm, baseline = tags.get(f"study.{study}", ""), tags.get(f"baseline.{study}", "")
    name = f"{arm}, seed {params.get('seed')}" if arm else folder.name
    if tags["looped.kind"] == "evaluation":
        name = f"{name}, scored for {study}" if arm else f"{folder.parent.name}/{name}"
    return {} if tags["looped.kind"] == "study" else {_NAME: name, "arm": arm, "baseline": baseline}


def identity_tags(entry: Entry) -> dict[str, str]:
    identity = {"id": entry.id, "kind": entry.kind, "folder": entry.folder, "place": place_of(entry.kind, entry.folder)}
    return {f"looped.{key}": str(value) for key, value in identity.items()}


def place_of(kind: str, folder: Path) -> str:
    """MLflow's search cannot quote every path, and on a shared server two users may have the same one."""
    return digest_of([kind, str(folder), user_name()])


def digest_of(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
