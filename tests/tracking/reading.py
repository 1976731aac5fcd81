"""Reading a store back through MLflow's own client."""

import sqlite3
from contextlib import closing
from pathlib import Path

from mlflow import MlflowClient


class Reader:
    def __init__(self, store):
        self.client = MlflowClient(f"sqlite:///{store}" if isinstance(store, Path) else store)

    def runs(self, condition=""):
        experiment = self.client.get_experiment_by_name("looped")
        return self.client.search_runs([experiment.experiment_id], condition) if experiment else []

    def run(self, name):
        [run] = (each for each in self.runs() if each.info.run_name == name)
        return self.client.get_run(run.info.run_id)

    def history(self, name, key="loss"):
        return self._points(self.run(name), key)

    def _points(self, run, key):
        return sorted((m.step, m.value) for m in self.client.get_metric_history(run.info.run_id, key))

    def artifact(self, name, path, folder):
        return Path(self.client.download_artifacts(self.run(name).info.run_id, path, str(folder))).read_text()

    def files(self, run, path=None):
        listed = self.client.list_artifacts(run.info.run_id, path)
        return [name for each in listed for name in (self.files(run, each.path) if each.is_dir else [each.path])]

    def models(self):
        return self.client.search_logged_models([self.client.get_experiment_by_name("looped").experiment_id])

    def content(self):
        """All that the store says, with names in place of MLflow's random ids."""
        runs, models = self.runs(), self.models()
        names = {run.info.run_id: run.info.run_name for run in runs}
        return {
            run.info.run_name: (
                (run.info.status, run.info.start_time, run.info.end_time),
                run.data.params,
                {key: names.get(value, value) for key, value in run.data.tags.items()},
                {key: self._points(run, key) for key in run.data.metrics},
                sorted(each.dataset.digest for each in run.inputs.dataset_inputs),
                [model.tags for model in models if model.source_run_id == run.info.run_id],
                self.files(run),
            )
            for run in runs
        }


def losses(steps, offset=0.0):
    return [(step, 1 / step + offset) for step in steps]


def is_sound(database):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
