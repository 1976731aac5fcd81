"""The fixtures in v1/ and v2/, and how both their makers and the tests read what Looped wrote."""

import csv
import json
import re
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
MADE_IN = Path("/tmp/looped-release")
# Relative. They leave room for another CPU and another order of fp32 sums.
TOLERANCES = {"loss": 1e-4, "objective": 1e-4, "val_loss": 1e-4, "grad_norm": 5e-3, "lr": 1e-9, "loops": 0}


@dataclass(frozen=True)
class Release:
    version: str
    commit: str
    folder: Path

    def recorded(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def unpack(self, folder, *names):
        for name in names:
            with tarfile.open(self.folder / f"{name}.tar.xz") as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
                archive.extractall(folder)
        return folder


V1 = Release("0.1.0", "10c7746", Path(__file__).with_name("v1"))
V2 = Release("0.2.0", "68cbd5e", Path(__file__).with_name("v2"))
RELEASES = (V1, V2)


def each_release(part):
    """Test parameters: each release with each name in `part(release)`."""
    return [
        pytest.param(release, name, id=f"{release.version}-{name}") for release in RELEASES for name in part(release)
    ]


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


def assert_same_curves(run, expected):
    found = curves(run)
    for metric, values in expected.items():
        assert found[metric] == pytest.approx(values, rel=tolerance(metric)), metric


def assert_same_tensors(found, expected):
    found, expected = load_file(found), load_file(expected)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= 1e-3 * tensor.norm(), name


def golden_command(folder, data, name, config):
    """`data` is the data folder, or the folder that holds the sources of `data.mix`."""
    mix = {str(data / source): weight for source, weight in config.get("data.mix", {}).items()}
    place = {"data.mix": mix} if mix else {"data.path": str(data)}
    (folder / f"{name}.yaml").write_text(json.dumps(config | place | {"run.dir": str(folder / name)}))
    return [folder / f"{name}.yaml"]


def modified(*patterns):
    """When each file that matches, under the working directory, was last written."""
    files = (path for pattern in patterns for path in Path().glob(pattern))
    return {path: path.stat().st_mtime_ns for path in files if path.is_file() and path.suffix != ".lock"}


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_same_table(found, expected):
    """Each released row is there, in its order, with each released column. Rows and columns may be added."""

    def same(ours, theirs):
        if NUMBER.fullmatch(theirs) and NUMBER.fullmatch(ours):
            return float(ours) == pytest.approx(float(theirs), rel=2e-4, abs=1e-5)
        return ours == theirs

    rows, released = iter(table(found)), table(expected)
    assert released
    for row in released:
        wanted = {key: value for key, value in row.items() if key != "notes"}
        if "run" in wanted:  # a report now gives only the folders' names
            wanted["run"] = wanted["run"].replace(f"{MADE_IN}/runs/", "")
        assert any(all(same(each[key], wanted[key]) for key in wanted) for each in rows), f"{found} lacks {row}"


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
