"""Making MLflow's runs equal to their entries.

A run only grows while the files begin with what it holds. Once they do not, it starts over: see `_start_over`. Each
write follows from what the store holds, so a sync that was cut short anywhere is finished by the next.
"""

import hashlib
import html
import json
import os
import re
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient, entities
from mlflow.entities import LoggedModel, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy.exc import SQLAlchemyError

from looped_common.errors import UserError
from looped_common.files import atomic_file
from looped_common.privacy import user_name
from looped_common.yaml_files import dump_yaml
from pipeline.tracking.entries import NOTE, SCORE_KEY, Entry, Point, milliseconds, safe_name
from pipeline.tracking.store import EmbeddedStore, Store

_PARENT, _NAME, _EXTERNAL = "mlflow.parentRunId", "mlflow.runName", "mlflow.model.isExternal"
# Of the artifacts, which include the scores, and of the description that we last wrote.
_FILES_DIGEST, _NOTE_DIGEST = "looped.digest.artifacts", "looped.digest.note"
_TABLE_ALONE = re.compile(r"\| arm \| seed \| baseline \| run \| state \|(\n\|.*)*")
_MAX_TEXT, _POINTS_AT_ONCE = 5000, 50_000


@contextmanager
def connect(store: Store) -> Iterator["Mirror"]:
    try:
        with ExitStack() as stack:
            if isinstance(store, EmbeddedStore):
                stack.enter_context(store.locked())
                if not store.exists():
                    with atomic_file(store.file) as temporary:  # a migration that is cut short cannot be finished
                        # MLflow would put the working directory here, and into its SQL with the quotes unescaped.
                        SqlAlchemyStore(EmbeddedStore(temporary).uri, store.artifacts.as_uri())
            yield Mirror(store)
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
    def __init__(self, store: Store) -> None:
        self._client, self._file = MlflowClient(store.uri), store if isinstance(store, EmbeddedStore) else None
        self.changed: set[str] = set()  # the `looped.id` of every run that was written to
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "looped"
        found = self._client.get_experiment_by_name(name) or self._create_experiment(name)
        self.experiment: str = found.experiment_id
        if found.lifecycle_stage != "active":
            self._client.restore_experiment(self.experiment)
        if self._file and found.tags.get("looped.artifacts") not in (None, self._file.artifacts.as_uri()):
            self._follow_move(self._file, found.tags["looped.artifacts"])

    def write(self, entry: Entry) -> None:
        run, client = self._run_for(entry), self._client
        params = {key: str(value)[:_MAX_TEXT] for key, value in entry.params.items()}
        files_digest = _digest(sorted(entry.artifacts.items()))
        has_files = run.data.tags.get(_FILES_DIGEST) == files_digest
        if not has_files:
            self._set_tags(run, {_FILES_DIGEST: ""})
        curves, scores = _new_curves(run, entry), [] if has_files else self._new_scores(run, entry)
        if curves is None or scores is None or _has_other_inputs(run, entry, params):
            self._set_tags(run, {_FILES_DIGEST: ""})
            run, curves, scores, has_files = self._start_over(run, entry), entry.curves(), entry.scores, False

        run_id = run.info.run_id
        if new := [Param(key, value) for key, value in params.items() if key not in run.data.params]:
            client.log_batch(run_id, params=new, synchronous=True)
            run = client.get_run(run_id)
        while points := list(islice(curves, _POINTS_AT_ONCE)):
            self.changed.add(entry.id)
            if self._file:
                self._file.append(run_id, points)
            else:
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
        if entry.kind == "study":
            self._tie_members(entry)

    def _run_for(self, entry: Entry) -> Run:
        """The entry's run. Any other that mirrors what its folder held before is deleted."""
        run, others = self._find(entry.id), self._search("looped.place", _place(entry.kind, entry.folder))
        if run is None and entry.kind != "run":  # the same weights under other options, or a study that has moved
            key = "looped.eval.weights_sha256"
            run = next((each for each in others if each.data.tags.get(key) == entry.tags.get(key)), None)
        if entry.kind == "run" and entry.scores:
            others += self._search("looped.place", _place("evaluation", entry.folder / "eval"))
        for other in others:
            if run is None or other.info.run_id != run.info.run_id:
                self._delete(other)
        if run is None:
            created = self._create(entry, {"mlflow.user": user_name(), _NAME: entry.name})
            run = self._find(entry.id) or created
        return run

    def _find(self, looped_id: str) -> Run | None:
        first, *doubles = self._search("looped.id", looped_id) or [None]
        for double in doubles:  # two writers met on a server, or a user restored a deleted run
            self._delete(double, heir=first)
        return first

    def _mlflow_id(self, looped_id: str) -> str:
        run = self._find(looped_id) if looped_id else None
        return run.info.run_id if run else ""

    def _search(self, tag: str, value: str) -> list[Run]:
        """Oldest first."""
        if not value.isalnum():  # MLflow's search cannot quote every text
            raise UserError(f"{value!r} is not an id that Looped gave")
        runs = self._client.search_runs([self.experiment], f"tags.`{tag}` = '{value}'", max_results=10_000)
        return sorted(runs, key=lambda run: (run.info.start_time, run.info.run_id))

    def _create(self, entry: Entry, tags: Mapping[str, str]) -> Run:
        return self._client.create_run(self.experiment, milliseconds(entry.started), {**tags} | _identity(entry))

    def _start_over(self, run: Run, entry: Entry) -> Run:
        """`run` without what we logged. A server cannot take anything back, so there a new run inherits its tags."""
        if self._file:
            self._file.erase(run.info.run_id, filter(SCORE_KEY.match, run.data.metrics), entry.params)
            return self._client.get_run(run.info.run_id)
        heir = self._create(entry, run.data.tags)
        self._delete(run, heir)
        return heir

    def _delete(self, run: Run, heir: Run | None = None) -> None:
        self.changed.add(run.data.tags["looped.id"])
        if heir:
            lacking = run.data.tags.keys() - heir.data.tags.keys() - {_FILES_DIGEST}
            self._set_tags(heir, {key: run.data.tags[key] for key in lacking})
            for child in self._search(_PARENT, run.info.run_id):
                self._set_tags(child, {_PARENT: heir.info.run_id})
        for model in self._models(run):
            self._client.delete_logged_model(model.model_id)
        self._upload(run.info.artifact_uri, {})  # a deleted run can still be read, and its diffs may hold a key
        self._client.delete_run(run.info.run_id)

    def _set_tags(self, run: Run, tags: Mapping[str, str]) -> None:
        """An empty value removes the tag. A name, label or description that is not as we left it is the user's."""
        held, wanted = run.data.tags, dict(tags)
        before, after = _labels(held, run.data.params), _labels(held | wanted, run.data.params)
        wanted |= {key: after[key] for key in before if held.get(key, "") == before[key]}
        if (note := wanted.pop(NOTE, "")) and note != html.unescape(old := held.get(NOTE, "")):
            is_ours = _digest(old) == held[_NOTE_DIGEST] if _NOTE_DIGEST in held else _TABLE_ALONE.fullmatch(old)
            wanted |= {NOTE: note, _NOTE_DIGEST: _digest(note)} if is_ours or not old else {}
        changes = {key: value for key, value in wanted.items() if value != held.get(key, "")}
        if new := [RunTag(key, value) for key, value in changes.items() if value]:
            self._client.log_batch(run.info.run_id, tags=new, synchronous=True)
        for key, value in changes.items():
            self.changed.add(wanted.get("looped.id") or held["looped.id"])
            held[key] = value
            if not value:
                self._client.delete_tag(run.info.run_id, key)
                del held[key]

    def _tie_members(self, study: Entry) -> None:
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
        """None if the run holds one that the files do not."""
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
        models = self._client.search_logged_models([self.experiment], f"source_run_id = '{run.info.run_id}'")
        return [model for model in models if "looped.model" in model.tags]

    def _log_model(self, run: Run, entry: Entry, params: dict[str, str]) -> str | None:
        """An external model, in MLflow's terms: it names the folder, and the weights stay there."""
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
        for old in {each.path for each in repository.list_artifacts()} & {"eval", "report", "plugins", "attempts"}:
            with suppress(MlflowException, NotImplementedError):  # not every artifact store can delete
                repository.delete_artifacts(old)
        with TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            repository.log_artifacts(folder)

    def _create_experiment(self, name: str) -> entities.Experiment:
        tags = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on traces instead of runs
        tags |= {"looped.artifacts": self._file.artifacts.as_uri()} if self._file else {}
        try:
            self._client.create_experiment(name, tags.get("looped.artifacts"), tags)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return self._client.get_experiment_by_name(name)

    def _follow_move(self, store: EmbeddedStore, old_uri: str) -> None:
        """The store was moved or copied, and with it the folders beside it."""
        store.move_artifacts(old_uri)
        old_home = Path(local_file_uri_to_path(old_uri)).parent
        for run in self._client.search_runs([self.experiment], "tags.`looped.kind` != ''", max_results=50_000):
            kind, folder = run.data.tags["looped.kind"], Path(run.data.tags["looped.folder"])
            folder = store.file.parent / folder.relative_to(old_home) if folder.is_relative_to(old_home) else folder
            self._set_tags(run, {"looped.place": _place(kind, folder), _FILES_DIGEST: ""})
        self._client.set_experiment_tag(self.experiment, "looped.artifacts", store.artifacts.as_uri())


def _new_curves(run: Run, entry: Entry) -> Iterator[Point] | None:
    """None if the run holds steps that a resume has taken back. A step taken again has another time."""
    held = next((metric for metric in run.data.to_proto().metrics if metric.key == "loss"), None)
    if held is None or entry.kind != "run":
        return entry.curves()
    points = entry.curves(held.step)
    if found := next((point for point in points if point.key == "loss"), None):
        return points if found[1:4] == (held.step, held.value, held.timestamp) else None
    # No attempt takes back its own steps, so another writer has seen further than we have: NFS shows writes late.
    return points if held.timestamp > milliseconds(entry.launched) else None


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
    return {key: "" if value is None else str(value)[:_MAX_TEXT] for key, value in entry.tags.items()} | _identity(
        entry
    )


def _metric(point: Point, model_id: str | None = None) -> Metric:
    lineage = (model_id, point.dataset.name, point.dataset.digest) if point.dataset else ()
    return Metric(point.key, point.value, point.time, point.step, *lineage)


def _place(kind: str, folder: Path) -> str:
    """MLflow's search cannot quote every path, and on a shared server two users may have the same one."""
    return _digest([kind, str(folder), user_name()])


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
