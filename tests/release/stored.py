"""The fixtures in v1/, and how both their maker and the tests read what Looped wrote."""

import csv
import json
import tarfile
from pathlib import Path

V1 = Path(__file__).with_name("v1")
MADE_IN = Path("/tmp/looped-release")
# Relative. They leave room for another CPU and another order of fp32 sums.
TOLERANCES = {"loss": 1e-4, "objective": 1e-4, "val_loss": 1e-4, "grad_norm": 5e-3, "lr": 1e-9, "loops": 0}


def recorded(name):
    return json.loads((V1 / f"{name}.json").read_text())


def unpack(folder, *names):
    for name in names:
        with tarfile.open(V1 / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return folder


def curves(run):
    """{metric: its values in order}, for the metrics that do not depend on the machine."""
    found = {}
    for line in (run / "metrics.jsonl").read_text().splitlines():
        for key, value in json.loads(line).items():
            if key.partition("/")[0] in TOLERANCES:
                found.setdefault(key, []).append(value)
    return found


def tolerance(metric):
    return TOLERANCES[metric.partition("/")[0]]


def golden_command(folder, data, name, config):
    (folder / f"{name}.yaml").write_text(json.dumps(config | {"data.path": str(data), "run.dir": str(folder / name)}))
    return [folder / f"{name}.yaml"]


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def mlflow_client(runs):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{runs / 'mlflow.db'}")


def mlflow_runs(runs, experiment="looped"):
    """The experiment's live runs, oldest first."""
    client = mlflow_client(runs)
    found = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return [
        {
            "id": run.info.run_id,
            "name": run.info.run_name,
            "status": run.info.status,
            "params": run.data.params,
            "tags": run.data.tags,
            "metrics": {
                key: sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))
                for key in run.data.metrics
            },
        }
        for run in sorted(found, key=lambda run: (run.info.start_time, run.data.tags["looped.kind"]))
    ]
