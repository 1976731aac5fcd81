"""Making MLflow's runs equal to their entries.

A run grows while the files extend what it holds, and is replaced once they do not. Each write follows from what the
store holds, so the next sync finishes one that was cut short anywhere.
"""

import json
import math
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import islice

from mlflow import entities
from mlflow.entities import Metric, Param, Run
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy.exc import SQLAlchemyError

from looped_common.errors import UserError
from looped_common.files import atomic_file
from looped_common.yaml_files import dump_yaml
from pipeline.tracking.entries import Entry, Point, as_text, milliseconds, safe_name, study_id
from pipeline.tracking.store import EmbeddedStore, Store
from pipeline.tracking.stored_runs import (
    EXTERNAL,
    FILES_DIGEST,
    PARENT,
    SCORE_TIMES,
    StoredRuns,
    digest_of,
    first_study,
    identity_tags,
    place_of,
    score_keys,
)

_POINTS_AT_ONCE = 50_000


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
        self.runs = StoredRuns(store, restore_deleted)
        self._client = self.runs.client
        self.left_deleted: set[str] = set()  # the `looped.id` of each entry whose run the user deleted

    def write(self, entry: Entry) -> None:
        if not self.runs.is_deleted and (run := self.runs.run_for(entry)):
            self._update(run, entry)
        else:
            self.left_deleted.add(entry.id)
        if entry.kind == "study" and not self.runs.is_deleted:
            self._link_members(entry)

    def _update(self, run: Run, entry: Entry) -> None:
        client, params = self._client, entry.params
        files_digest = digest_of(sorted(entry.artifacts.items()))
        has_files = run.data.tags.get(FILES_DIGEST) == files_digest
        if not has_files:
            self.runs.set_tags(run, {FILES_DIGEST: ""})
        curves, scores = _new_curves(run, entry), [] if has_files else self._new_scores(run, entry)
        if curves is None or scores is None or _has_other_inputs(run, entry, params):
            run, curves, scores, has_files = self.runs.replace(run, entry), entry.curves(), entry.scores, False

        run_id = run.info.run_id
        if new := [Param(key, value) for key, value in params.items() if key not in run.data.params]:
            client.log_batch(run_id, params=new, synchronous=True)
            run = client.get_run(run_id)
        while points := list(islice(curves, _POINTS_AT_ONCE)):
            self.runs.changed.add(entry.id)
            client.log_batch(run_id, [_metric(point) for point in points], synchronous=True)
        tags = {key: "" for key in run.data.tags if key.startswith("looped.") and "digest" not in key}
        tags |= {key: "" if value is None else as_text(value) for key, value in entry.tags.items()} | identity_tags(
            entry
        )
        if not has_files or tags.get("looped.model") != run.data.tags.get("looped.model"):
            self._log_datasets(run, entry)
            model_id = self._log_model(run, entry)
            times = {"0", *score_keys(run).values(), *(str(point.time) for point in scores)}
            self.runs.set_tags(run, {SCORE_TIMES: " ".join(sorted(times))})
            client.log_batch(run_id, [_metric(point, model_id) for point in scores], synchronous=True)
            self.runs.upload(run.info.artifact_uri, entry.artifacts)
        ended = milliseconds(entry.ended) if entry.ended else run.info.end_time
        if (run.info.status, run.info.end_time) != (entry.status, ended):
            self.runs.changed.add(entry.id)
            if entry.ended:
                client.set_terminated(run_id, entry.status, ended)
            else:
                client.update_run(run_id, entry.status)
        if entry.kind == "evaluation":
            tags[PARENT] = self.runs.mlflow_id(tags["looped.model.run"])
        for key in [key for key in tags if key.startswith("looped.parents.") and key.endswith(".run_id")]:
            tags[key.replace(".run_id", ".mlflow_run")] = self.runs.mlflow_id(tags[key])
        self.runs.set_tags(run, tags | {FILES_DIGEST: files_digest})

    def _link_members(self, study: Entry) -> None:
        name, members = safe_name(study.name), {place_of(*source): each for source, each in study.members.items()}
        ids = {study_id(folder) for folder in self.runs.paths_of(study.folder).values()}  # a move changes the id
        runs = [run for each in ids for run in self.runs.search(f"study_id.{name}", each)]
        for place in members.keys() - {run.data.tags["looped.place"] for run in runs}:
            runs += self.runs.search("looped.place", place)
        mlflow_id = cache(self.runs.mlflow_id)
        losses = {place_of(*source): loss for source, loss in study.trial_losses.items()}
        for run in runs:
            arm, baseline = members.get(run.data.tags["looped.place"], ("", ""))
            tags = {f"study.{name}": arm, f"baseline.{name}": baseline, f"study_id.{name}": study.id if arm else ""}
            if (after := run.data.tags | tags)["looped.kind"] == "run":
                tags[PARENT] = mlflow_id(after.get(f"study_id.{first_study(after)}", ""))
            self.runs.set_tags(run, tags)
            self._log_trial_loss(run, f"tuning_loss/{name}", losses.get(run.data.tags["looped.place"]), study)

    def _log_trial_loss(self, run: Run, key: str, loss: float | None, study: Entry) -> None:
        """MLflow sorts by a metric's last step, so a new judgement takes the next, and a withdrawn one is NaN."""
        held = next((metric for metric in run.data.to_proto().metrics if metric.key == key), None)
        if loss != (None if held is None or math.isnan(held.value) else held.value):
            self.runs.changed.add(study.id)
            step = 0 if held is None else held.step + 1
            self._client.log_metric(
                run.info.run_id, key, math.nan if loss is None else loss, step=step, synchronous=True
            )

    def _new_scores(self, run: Run, entry: Entry) -> list[Point] | None:
        """The scores that the run lacks, or None if it holds a score that the files do not."""
        keys = score_keys(run)
        held = {(key, m.step, m.value) for key in keys for m in self._client.get_metric_history(run.info.run_id, key)}
        is_true = held <= {point[:3] for point in entry.scores}
        return [point for point in entry.scores if point[:3] not in held] if is_true else None

    def _log_datasets(self, run: Run, entry: Entry) -> None:
        for name, digest, context, source, profile in entry.datasets:
            if (context, digest) not in _held_data(run):
                data = entities.Dataset(name, digest, "local", json.dumps({"uri": source}), profile=json.dumps(profile))
                tags = [entities.InputTag("mlflow.data.context", context), entities.InputTag("looped", "true")]
                self._client.log_inputs(run.info.run_id, [entities.DatasetInput(data, tags)])

    def _log_model(self, run: Run, entry: Entry) -> str | None:
        if entry.model is None:
            return None
        client, run_id, (path, step) = self._client, run.info.run_id, entry.model
        model = self.runs.model_of(run, entry, path)
        if model.status == "READY" and model.tags["looped.model"] == path:
            return model.model_id
        card = {"model_id": model.model_id, "run_id": run_id, "flavors": {}}
        card["metadata"] = {EXTERNAL: True, "folder": path}
        self.runs.upload(model.artifact_location, {"MLmodel": dump_yaml(card).encode()})
        links = client.get_run(run_id)
        if model.model_id not in {link.model_id for link in (*links.inputs.model_inputs, *links.outputs.model_outputs)}:
            if entry.kind == "run":
                client.log_outputs(run_id, [entities.LoggedModelOutput(model.model_id, step)])
            else:
                client.log_inputs(run_id, models=[entities.LoggedModelInput(model.model_id)])
        client.set_logged_model_tags(model.model_id, {"looped.model": path})
        client.finalize_logged_model(model.model_id, "READY")
        return model.model_id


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


def _metric(point: Point, model_id: str | None = None) -> Metric:
    lineage = (model_id, point.dataset.name, point.dataset.digest) if point.dataset else ()
    return Metric(point.key, point.value, point.time, point.step, *lineage)
