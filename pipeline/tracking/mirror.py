"""Making MLflow's runs equal to their entries, through MLflow's API alone.

A run grows while the files extend what it holds. MLflow cannot delete a point, so once the files disagree, a new run
inherits what the user added, and the old one is retired: tagged, then deleted. A deleted run without that tag was
deleted by the user, and stays so. Each write follows from what the store holds, so the next sync finishes one that was
cut short anywhere.
"""

import hashlib
import html
import json
import os
import re
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient, entities
from mlflow.entities import LoggedModel, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy.exc import SQLAlchemyError

from looped_common.errors import UserError
from looped_common.files import atomic_file, is_visible
from looped_common.privacy import user_name
from looped_common.yaml_files import dump_yaml
from pipeline.runtime.finder import MARKS
from pipeline.tracking.entries import NOTE, RUN_FILES, SCORE_KEY, Entry, Point, milliseconds, safe_name
from pipeline.tracking.store import EmbeddedStore, Store

_PARENT, _NAME, _EXTERNAL = "mlflow.parentRunId", "mlflow.runName", "mlflow.model.isExternal"
# Digests of the artifacts, which include the scores, and of the description that we last wrote.
_FILES_DIGEST, _NOTE_DIGEST = "looped.digest.artifacts", "looped.digest.note"
_RETIRED = "looped.retired"
_HOME, _SUCCEEDED_BY = "looped.artifacts", "looped.succeeded_by"  # tags of an experiment
_OUR_FOLDERS = {"eval", "report", "plugins", "attempts"}
_TABLE_ALONE = re.compile(r"\| arm \| seed \| baseline \| run \| state \|(\n\|.*)*")
_MAX_TEXT, _POINTS_AT_ONCE = 5000, 50_000


@contextmanager
def connect(store: Store, restore_deleted: bool = False) -> Iterator["Mirror"]:
    try:
        with ExitStack() as stack:
            if isinstance(store, EmbeddedStore):
                stack.enter_context(store.locked())
                if not store.exists():
                    with atomic_file(store.file) as temporary:  # a migration that is cut short cannot be finished
                        # MLflow would put the working directory here, and into its SQL with the quotes unescaped.
                        SqlAlchemyStore(EmbeddedStore(temporary).uri, store.artifacts.as_uri())
            yield Mirror(store, restore_deleted)
    except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError, ImportError) as error:
        raise UserError(_explain(store, error)) from error


def _explain(store: Store, error: BaseException) -> str:
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    reason = getattr(error, "strerror", None) or " ".join(str(error).split()).replace(store.uri, str(store))[:200]
    if not isinstance(store, EmbeddedStore):
        return f"MLflow at {store} cannot be reached ({reason}); check the server and MLFLOW_TRACKING_URI"
    if isinstance(error, OSError):
        return f"{error.filename or store}: {reason}; mend that, or set MLFLOW_TRACKING_URI"
    return f"{store}: cannot be used ({reason}); if it is damaged, delete it and `looped sync` rebuilds it"


class Mirror:
    def __init__(self, store: Store, restore_deleted: bool) -> None:
        self._client, self._restore_deleted = MlflowClient(store.uri), restore_deleted
        self._home = store.artifacts.as_uri() if isinstance(store, EmbeddedStore) else None
        self.changed: set[str] = set()  # the `looped.id` of every run that was written to
        self.left_deleted: set[str] = set()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "looped"
        found = self._open_experiment(name)
        self.experiment: str = found.experiment_id
        self._is_deleted = found.lifecycle_stage != "active"
        earlier = self._client.search_experiments(filter_string=f"tags.`{_SUCCEEDED_BY}` = '{_digest(name)}'")
        # The experiments that the store had before it was moved, and where their artifacts were then.
        self._earlier = {each.experiment_id: each.tags[_HOME] for each in earlier if each.name != name}

    def write(self, entry: Entry) -> None:
        if not self._is_deleted and (run := self._run_for(entry)):
            self._update(run, entry)
        else:
            self.left_deleted.add(entry.id)
        if entry.kind == "study" and not self._is_deleted:
            self._link_members(entry)

    def sweep(self, root: Path) -> None:
        """Mirror the deletion of folders under `root`. An evaluation is retired; a run or a study is only tagged."""
        for experiment, then in self._paths_of(root).items() if not self._is_deleted else ():
            pattern = re.sub(r"[^a-zA-Z0-9/]", "_", str(then))  # MLflow's search cannot quote every text
            for run in self._client.search_runs(
                [experiment], f"tags.`looped.folder` LIKE '{pattern}%'", max_results=50_000
            ):
                kind, folder = run.data.tags["looped.kind"], Path(run.data.tags["looped.folder"])
                is_ours = folder.is_relative_to(then) and run.data.tags["looped.place"] == _place(kind, folder)
                if not is_ours or is_visible(root / folder.relative_to(then) / MARKS[kind]):
                    continue
                if kind == "evaluation" or _RETIRED in run.data.tags:
                    self._retire(run)
                else:
                    scores = "out of date: its folder is gone" if "looped.eval.status" in run.data.tags else ""
                    self._set_tags(run, {"looped.state": "folder gone", "looped.eval.status": scores})

    def _update(self, run: Run, entry: Entry) -> None:
        client, params = self._client, {key: str(value)[:_MAX_TEXT] for key, value in entry.params.items()}
        files_digest = _digest(sorted(entry.artifacts.items()))
        has_files = run.data.tags.get(_FILES_DIGEST) == files_digest
        if not has_files:
            self._set_tags(run, {_FILES_DIGEST: ""})
        curves, scores = _new_curves(run, entry), [] if has_files else self._new_scores(run, entry)
        if curves is None or scores is None or _has_other_inputs(run, entry, params):
            self._set_tags(run, {_RETIRED: run.data.tags.get(_RETIRED) or str(time.time())})
            successor = self._create(entry, run)
            self._retire(run, successor, entry)
            run, curves, scores, has_files = client.get_run(successor.info.run_id), entry.curves(), entry.scores, False

        run_id = run.info.run_id
        if new := [Param(key, value) for key, value in params.items() if key not in run.data.params]:
            client.log_batch(run_id, params=new, synchronous=True)
            run = client.get_run(run_id)
        while points := list(islice(curves, _POINTS_AT_ONCE)):
            self.changed.add(entry.id)
            client.log_batch(run_id, [_metric(point) for point in points], synchronous=True)
        tags = {key: "" for key in run.data.tags if key.startswith("looped.") and "digest" not in key} | _tags(entry)
        if not has_files or tags.get("looped.model") != run.data.tags.get("looped.model"):
            self._log_datasets(run, entry)
            model_id = self._log_model(run, entry, params)
            client.log_batch(run_id, [_metric(point, model_id) for point in scores], synchronous=True)
            self._upload(run.info.artifact_uri, entry.artifacts)
        ended = milliseconds(entry.ended) if entry.ended else run.info.end_time
        if (run.info.status, run.info.end_time) != (entry.status, ended):
            self.changed.add(entry.id)
            if entry.ended:
                client.set_terminated(run_id, entry.status, ended)
            else:
                client.update_run(run_id, entry.status)
        if entry.kind == "evaluation":
            tags[_PARENT] = self._mlflow_id(tags["looped.model.run"])
        self._set_tags(run, tags | {_FILES_DIGEST: files_digest})

    def _run_for(self, entry: Entry) -> Run | None:
        """The entry's run, or None if the user deleted it. Runs of the folder's earlier content are retired."""
        here, key = self._at(entry.kind, entry.folder), "looped.eval.weights_sha256"
        same = self._search("looped.id", entry.id, ViewType.ALL)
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
            run_id = max(deleted, key=lambda each: _FILES_DIGEST in each.data.tags).info.run_id
            self._client.restore_run(run_id)
            self.changed.add(entry.id)
            active = [self._client.get_run(run_id)]
        if not any(map(self._is_live, active)):
            created = self._create(entry, last := max(active or same, key=_last_written, default=None))
            if last and not active:  # an evaluation that was deleted, and has been made again
                self._inherit(created, last, entry)
            # Two writers may meet on a server, and must then agree on one run.
            active += [*filter(self._is_live, self._search("looped.id", entry.id))] or [created]
        run = next(filter(self._is_live, active))
        for other in active:
            if other is not run:
                self._retire(other, run, entry)
        return run if len(active) == 1 else self._client.get_run(run.info.run_id)

    def _is_live(self, run: Run) -> bool:
        return _RETIRED not in run.data.tags and run.info.experiment_id == self.experiment

    def _mlflow_id(self, looped_id: str) -> str:
        runs = filter(self._is_live, self._search("looped.id", looped_id) if looped_id else ())
        return next((run.info.run_id for run in runs), "")

    def _search(self, tag: str, value: str, view: int = ViewType.ACTIVE_ONLY) -> list[Run]:
        """The runs with this tag, oldest first."""
        if not value.isalnum():  # MLflow's search cannot quote every text
            raise UserError(f"{value!r} is not an id that Looped gave")
        runs = self._client.search_runs([self.experiment, *self._earlier], f"tags.`{tag}` = '{value}'", view, 10_000)
        return sorted(runs, key=lambda run: (run.info.start_time, run.info.run_id))

    def _at(self, kind: str, folder: Path) -> list[Run]:
        """The runs, deleted ones too, that mirror this folder."""
        paths = self._paths_of(folder)
        found = {path: self._search("looped.place", _place(kind, path), ViewType.ALL) for path in set(paths.values())}
        return [
            run for experiment, path in paths.items() for run in found[path] if run.info.experiment_id == experiment
        ]

    def _paths_of(self, folder: Path) -> dict[str, Path]:
        """The path under which each experiment knows `folder`, if it has moved along with the store."""
        paths = dict.fromkeys([self.experiment, *self._earlier], folder)
        for experiment, old_home in self._earlier.items():
            then, now = (Path(local_file_uri_to_path(home)).parent for home in (old_home, self._home or old_home))
            if folder.is_relative_to(now):
                paths[experiment] = then / folder.relative_to(now)
        return paths

    def _create(self, entry: Entry, predecessor: Run | None) -> Run:
        tags = dict(predecessor.data.tags) if predecessor else {"mlflow.user": user_name(), _NAME: entry.name}
        tags = {key: value for key, value in tags.items() if key not in (_RETIRED, _FILES_DIGEST)}
        # Keep the old folder tag for now: `_set_tags` uses it to tell which names the user set.
        identity = _identity(entry) | {"looped.folder": tags.get("looped.folder", str(entry.folder))}
        return self._client.create_run(self.experiment, milliseconds(entry.started), tags | identity)

    def _retire(self, run: Run, successor: Run | None = None, entry: Entry | None = None) -> None:
        self._set_tags(run, {_RETIRED: run.data.tags.get(_RETIRED) or str(time.time())})
        if successor and entry:
            self._inherit(successor, run, entry)
        for model in self._models(run):
            self._client.delete_logged_model(model.model_id)
        self._upload(self._artifact_uri(run), {})  # a deleted run can still be read, and its diffs may hold a key
        self._client.delete_run(run.info.run_id)
        self.changed.add(run.data.tags["looped.id"])

    def _inherit(self, successor: Run, run: Run, entry: Entry) -> None:
        """Copy to `successor` all that a user added to `run`, and give it `run`'s children."""
        client, old, new = self._client, run.info.run_id, successor.info.run_id
        lacking = run.data.tags.keys() - successor.data.tags.keys()
        self._set_tags(successor, {key: run.data.tags[key] for key in lacking if not key.startswith("looped.")})
        for child in self._search(_PARENT, old):
            self._set_tags(child, {_PARENT: new})

        others = [each for each in run.data.to_proto().metrics if not SCORE_KEY.match(each.key)]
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

    def _set_tags(self, run: Run, tags: Mapping[str, str]) -> None:
        """An empty value removes the tag. A name, label or description that is not as we left it is the user's."""
        held, wanted = run.data.tags, dict(tags)
        before, after = _labels(held, run.data.params), _labels(held | wanted, run.data.params)
        wanted |= {key: after[key] for key in before if held.get(key, "") == before[key]}
        if (note := wanted.pop(NOTE, "")) and note != html.unescape(old := held.get(NOTE, "")):
            is_ours = _digest(old) == held[_NOTE_DIGEST] if _NOTE_DIGEST in held else _TABLE_ALONE.fullmatch(old)
            wanted |= {NOTE: note, _NOTE_DIGEST: _digest(note)} if is_ours or not (old or _NOTE_DIGEST in held) else {}
        changes = {key: value for key, value in wanted.items() if value != held.get(key, "")}
        if new := [RunTag(key, value) for key, value in changes.items() if value]:
            self._client.log_batch(run.info.run_id, tags=new, synchronous=True)
        for key, value in changes.items():
            self.changed.add(wanted.get("looped.id") or held["looped.id"])
            held[key] = value
            if not value:
                self._client.delete_tag(run.info.run_id, key)
                del held[key]

    def _link_members(self, study: Entry) -> None:
        name, members = safe_name(study.name), {_place(*source): each for source, each in study.members.items()}
        runs = self._search(f"study_id.{name}", study.id)
        for place in members.keys() - {run.data.tags["looped.place"] for run in runs}:
            runs += self._search("looped.place", place)
        mlflow_id = cache(self._mlflow_id)
        for run in runs:
            arm, baseline = members.get(run.data.tags["looped.place"], ("", ""))
            tags = {f"study.{name}": arm, f"baseline.{name}": baseline, f"study_id.{name}": study.id if arm else ""}
            if (after := run.data.tags | tags)["looped.kind"] == "run":
                tags[_PARENT] = mlflow_id(after.get(f"study_id.{_first_study(after)}", ""))
            self._set_tags(run, tags)

    def _new_scores(self, run: Run, entry: Entry) -> list[Point] | None:
        """The scores that the run lacks, or None if it holds a score that the files do not."""
        keys = filter(SCORE_KEY.match, run.data.metrics)
        held = {(key, m.step, m.value) for key in keys for m in self._client.get_metric_history(run.info.run_id, key)}
        is_true = held <= {point[:3] for point in entry.scores}
        return [point for point in entry.scores if point[:3] not in held] if is_true else None

    def _log_datasets(self, run: Run, entry: Entry) -> None:
        for name, digest, context, source, profile in entry.datasets:
            if (context, digest) not in _held_data(run):
                data = entities.Dataset(name, digest, "local", json.dumps({"uri": source}), profile=json.dumps(profile))
                tags = [entities.InputTag("mlflow.data.context", context), entities.InputTag("looped", "true")]
                self._client.log_inputs(run.info.run_id, [entities.DatasetInput(data, tags)])

    def _models(self, run: Run) -> list[LoggedModel]:
        models = self._client.search_logged_models([run.info.experiment_id], f"source_run_id = '{run.info.run_id}'")
        return [model for model in models if "looped.model" in model.tags]

    def _log_model(self, run: Run, entry: Entry, params: dict[str, str]) -> str | None:
        """Log an external model, in MLflow's terms: it names the folder, and the weights stay there."""
        if entry.model is None:
            return None
        client, run_id, (path, step) = self._client, run.info.run_id, entry.model
        tags, name = {_EXTERNAL: "true", "looped.model": path}, re.sub(r"[/:.%\"']", "_", entry.name)
        model = next(iter(self._models(run)), None)
        model = model or client.create_logged_model(self.experiment, name, run_id, tags, params, "LoopedLM")
        if model.status == "READY" and model.tags["looped.model"] == path:
            return model.model_id
        card = {"model_id": model.model_id, "run_id": run_id, "flavors": {}}
        card["metadata"] = {_EXTERNAL: True, "folder": path}
        self._upload(model.artifact_location, {"MLmodel": dump_yaml(card).encode()})
        links = client.get_run(run_id)
        if model.model_id not in {link.model_id for link in (*links.inputs.model_inputs, *links.outputs.model_outputs)}:
            if entry.kind == "run":
                client.log_outputs(run_id, [entities.LoggedModelOutput(model.model_id, step)])
            else:
                client.log_inputs(run_id, models=[entities.LoggedModelInput(model.model_id)])
        client.set_logged_model_tags(model.model_id, tags)
        client.finalize_logged_model(model.model_id, "READY")
        return model.model_id

    def _upload(self, uri: str, files: Mapping[str, bytes]) -> None:
        repository = get_artifact_repository(uri, self._client.tracking_uri)
        for old in {each.path for each in repository.list_artifacts()} & _OUR_FOLDERS:
            with suppress(MlflowException, NotImplementedError):  # not every artifact store can delete
                repository.delete_artifacts(old)
        with TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            repository.log_artifacts(folder)

    def _open_experiment(self, name: str) -> entities.Experiment:
        client = self._client
        found = client.get_experiment_by_name(name) or self._create_experiment(name)
        if found.lifecycle_stage != "active":
            if not self._restore_deleted:
                return found
            client.restore_experiment(found.experiment_id)
        if self._home and found.tags.get(_HOME, self._home) != self._home:
            # The store was moved or copied, and MLflow cannot give an experiment another place for its artifacts.
            client.set_experiment_tag(found.experiment_id, _SUCCEEDED_BY, _digest(name))
            client.rename_experiment(found.experiment_id, f"{name}, before move {found.experiment_id}")
            return self._create_experiment(name)
        return client.get_experiment(found.experiment_id)

    def _create_experiment(self, name: str) -> entities.Experiment:
        tags = {"mlflow.experimentKind": "custom_model_development"}  # or else the UI opens on traces, not runs
        try:
            self._client.create_experiment(name, self._home, tags | ({_HOME: self._home} if self._home else {}))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return self._client.get_experiment_by_name(name)


def _is_active(run: Run) -> bool:
    return run.info.lifecycle_stage == "active"


def _last_written(run: Run) -> float:
    """Retired runs of one entry share their start, so each is tagged with the time of its retirement."""
    return float(run.data.tags.get(_RETIRED, "inf"))


def _new_curves(run: Run, entry: Entry) -> Iterator[Point] | None:
    """The points to add, or None if the run holds steps that the files no longer do. A redone step has a new time."""
    held = next((metric for metric in run.data.to_proto().metrics if metric.key == "loss"), None)
    if held is None or entry.kind != "run":
        return entry.curves()
    points = entry.curves(held.step)
    if found := next((point for point in points if point.key == "loss"), None):
        return points if found[1:4] == (held.step, held.value, held.timestamp) else None
    # A live attempt never rewinds its own steps, so another writer has read further: NFS shows writes late.
    return points if entry.status == "RUNNING" and held.timestamp > milliseconds(entry.launched) else None


def _has_other_inputs(run: Run, entry: Entry, params: Mapping[str, str]) -> bool:
    has_other_params = any(run.data.params.get(key, value) != value for key, value in params.items())
    return has_other_params or not _held_data(run) <= {(each.context, each.digest) for each in entry.datasets}


def _held_data(run: Run) -> set[tuple[str, str]]:
    inputs = (({tag.key: tag.value for tag in each.tags}, each.dataset) for each in run.inputs.dataset_inputs)
    return {(tags["mlflow.data.context"], data.digest) for tags, data in inputs if "looped" in tags}


def _first_study(tags: Mapping[str, str]) -> str | None:
    """MLflow gives a run one parent. Of several studies, the first by name is the parent and names the arm."""
    return min(
        (key.removeprefix("study_id.") for key in tags if key.startswith("study_id.") and tags[key]), default=None
    )


def _labels(tags: Mapping[str, str], params: Mapping[str, str]) -> dict[str, str]:
    """What a run with these tags is called, unless a user says otherwise."""
    study, folder = _first_study(tags), Path(tags["looped.folder"])
    arm, baseline = tags.get(f"study.{study}", ""), tags.get(f"baseline.{study}", "")
    name = f"{arm}, seed {params.get('seed')}" if arm else folder.name
    if tags["looped.kind"] == "evaluation":
        name = f"{name}, scored for {study}" if arm else f"{folder.parent.name}/{name}"
    return {} if tags["looped.kind"] == "study" else {_NAME: name, "arm": arm, "baseline": baseline}


def _identity(entry: Entry) -> dict[str, str]:
    identity = {"id": entry.id, "kind": entry.kind, "folder": entry.folder, "place": _place(entry.kind, entry.folder)}
    return {f"looped.{key}": str(value) for key, value in identity.items()}


def _tags(entry: Entry) -> dict[str, str]:
    tags = {key: "" if value is None else str(value)[:_MAX_TEXT] for key, value in entry.tags.items()}
    return tags | _identity(entry)


def _metric(point: Point, model_id: str | None = None) -> Metric:
    lineage = (model_id, point.dataset.name, point.dataset.digest) if point.dataset else ()
    return Metric(point.key, point.value, point.time, point.step, *lineage)


def _place(kind: str, folder: Path) -> str:
    """MLflow's search cannot quote every path, and on a shared server two users may have the same one."""
    return _digest([kind, str(folder), user_name()])


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
