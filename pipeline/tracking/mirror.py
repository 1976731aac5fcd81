"""Making MLflow's runs equal to their entries.

Each write follows from what the store holds, so a sync that was cut short anywhere is finished by the next. MLflow
cannot take back a point, a parameter or an input: a run that holds a wrong one is deleted and written afresh.
"""

import getpass
import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from pipeline.tracking.entry import Entry, Kind, Point, milliseconds
from pipeline.tracking.evaluations import SECTIONS
from pipeline.tracking.lineage import has_other_data, log_artifacts, log_datasets, log_model, logged_models
from pipeline.tracking.studies import PARENT

_MAX_TEXT = 5000
_DIGEST, _ARTIFACTS_DIGEST = "looped.digest", "looped.digest.artifacts"


class Mirror:
    def __init__(self, client: MlflowClient, experiment: str) -> None:
        self._client, self.experiment = client, experiment
        self.changed: set[str] = set()  # the `looped.id` of every run that was written to

    def search(self, condition: str) -> list[Run]:
        """Oldest first."""
        runs = self._client.search_runs([self.experiment], condition, max_results=10_000)
        return sorted(runs, key=lambda run: (run.info.start_time, run.info.run_id))

    def at(self, kind: Kind, folder: Path) -> list[Run]:
        return self.search(f"tags.`looped.place` = '{_place(kind, folder)}'")

    def find(self, looped_id: str) -> Run | None:
        first, *doubles = self.search(f"tags.`looped.id` = '{looped_id}'") or [None]
        for double in doubles:  # two writers met on a server, or a user restored a deleted run
            self._delete(double, heir=first)
        return first

    def write(self, entry: Entry) -> Run:
        """Returns the run as it was before, or as it was created."""
        artifacts_digest = _digest(sorted(entry.artifacts.items()))
        digest = _digest([replace(entry, artifacts={}), artifacts_digest])
        run = self.find(entry.id)
        if run and (run.data.tags.get(_DIGEST) == digest or _is_ahead(run, entry)):
            return run
        self.changed.add(entry.id)
        self._retire_others(entry)
        params = {key: str(value)[:_MAX_TEXT] for key, value in entry.params.items()}
        missing = self._missing_points(run, entry) if run else None
        if run is None or missing is None or self._contradicts(run, entry, params):
            run, missing = self._create(entry, run), entry.curves + entry.scores

        client, run_id = self._client, run.info.run_id
        # Until the last write below, the run vouches for nothing.
        has_artifacts = run.data.tags.get(_ARTIFACTS_DIGEST) == artifacts_digest
        tags = {key: "" for key in run.data.tags if key.startswith("looped.")} | _tags(entry)
        self.set_tags(run, tags | {_ARTIFACTS_DIGEST: artifacts_digest * has_artifacts, _DIGEST: "unfinished"})
        if new := [Param(key, value) for key, value in params.items() if key not in run.data.params]:
            client.log_batch(run_id, params=new, synchronous=True)
        log_datasets(client, run, entry)
        model_id = log_model(client, run, entry, params)
        client.log_batch(run_id, [_metric(point, model_id) for point in missing], synchronous=True)
        if not has_artifacts:
            log_artifacts(client, run, entry.artifacts)
        if entry.ended:
            client.set_terminated(run_id, entry.status, milliseconds(entry.ended))
        client.update_run(run_id, entry.status, entry.name)
        seal = [RunTag(_ARTIFACTS_DIGEST, artifacts_digest), RunTag(_DIGEST, digest)]
        client.log_batch(run_id, tags=seal, synchronous=True)
        return run

    def set_tags(self, run: Run, tags: Mapping[str, str]) -> None:
        """An empty value removes the tag."""
        changes = {key: value for key, value in tags.items() if value != run.data.tags.get(key, "")}
        if changes:
            self.changed.add(run.data.tags.get("looped.id", ""))
        for key in (key for key, value in changes.items() if not value):
            self._client.delete_tag(run.info.run_id, key)
        if new := [RunTag(key, value) for key, value in changes.items() if value]:
            self._client.log_batch(run.info.run_id, tags=new, synchronous=True)

    def _missing_points(self, run: Run, entry: Entry) -> list[Point] | None:
        """None if the run holds a point that the files do not."""
        latest = {metric.key: metric for metric in run.data.to_proto().metrics}
        curves = {point[:4] for point in entry.curves}
        # Curves are written in order, and a step taken again has another time: the last point vouches for the rest.
        for key in ({"loss"} | {point.key for point in entry.curves}) & latest.keys():
            if (key, latest[key].step, latest[key].value, latest[key].timestamp) not in curves:
                return None
        keys = (key for key in latest if key.startswith(SECTIONS))
        held = {(key, m.step, m.value) for key in keys for m in self._client.get_metric_history(run.info.run_id, key)}
        if not held <= {point[:3] for point in entry.scores}:
            return None
        missing = [point for point in entry.curves if point.key not in latest or point.step > latest[point.key].step]
        return missing + [point for point in entry.scores if point[:3] not in held]

    def _contradicts(self, run: Run, entry: Entry, params: Mapping[str, str]) -> bool:
        return (
            any(run.data.params.get(key, value) != value for key, value in params.items())
            or has_other_data(run, entry)
            or (entry.model is None and bool(logged_models(self._client, run)))
        )

    def _create(self, entry: Entry, old: Run | None) -> Run:
        """A run in place of `old`, with the notes and tags that users and studies gave that one."""
        kept = {key: value for key, value in old.data.tags.items() if not key.startswith("looped.")} if old else {}
        kept.pop("mlflow.runName", None)
        tags = {"mlflow.user": _user()} | kept | {key: value for key, value in _tags(entry).items() if value}
        if old:
            self._delete(old)
        created = self._client.create_run(self.experiment, milliseconds(entry.started), tags, entry.name)
        run = self.find(entry.id) or created
        if old:
            self._adopt(old, run)
        return run

    def _retire_others(self, entry: Entry) -> None:
        """Delete the runs that mirror what the entry's folders held before."""
        places: list[tuple[Kind, Path]] = [(entry.kind, entry.folder)]
        if entry.kind == "run" and entry.scores:
            places.append(("evaluation", entry.folder / "eval"))
        for kind, folder in places:
            for run in self.at(kind, folder):
                if run.data.tags.get("looped.id") != entry.id:
                    self._delete(run)

    def _delete(self, run: Run, heir: Run | None = None) -> None:
        self.changed.add(run.data.tags.get("looped.id", ""))
        if heir:
            self._adopt(run, heir)
        for model in logged_models(self._client, run):
            self._client.delete_logged_model(model.model_id)
        self._client.delete_run(run.info.run_id)

    def _adopt(self, old: Run, new: Run) -> None:
        for child in self.search(f"tags.`{PARENT}` = '{old.info.run_id}'"):
            self.set_tags(child, {PARENT: new.info.run_id})


def _is_ahead(run: Run, entry: Entry) -> bool:
    """Whether another writer has seen more of a live attempt than we have: NFS shows new files late."""
    if entry.status != "RUNNING" or int(run.data.tags.get("looped.attempts", 0)) < entry.tags.get("looped.attempts", 1):
        return False
    step = entry.curves[-1].step if entry.curves else 0
    is_further = any(metric.key == "loss" and metric.step > step for metric in run.data.to_proto().metrics)
    return is_further or run.info.status == "FINISHED"


def _tags(entry: Entry) -> dict[str, str]:
    tags = entry.tags | {
        "looped.id": entry.id,
        "looped.kind": entry.kind,
        "looped.folder": entry.folder,
        "looped.place": _place(entry.kind, entry.folder),
    }
    return {key: "" if value is None else str(value)[:_MAX_TEXT] for key, value in tags.items()}


def _metric(point: Point, model_id: str | None) -> Metric:
    if point.dataset is None:
        return Metric(point.key, point.value, point.time, point.step)
    return Metric(point.key, point.value, point.time, point.step, model_id, point.dataset.name, point.dataset.digest)


def _place(kind: Kind, folder: Path) -> str:
    """MLflow's search cannot quote every path, and on a shared server two users may have the same one."""
    return _digest([kind, str(folder), _user()])


def _user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return "unknown"


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
