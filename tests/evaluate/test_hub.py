"""The real loading code against a Hub on loopback."""

import json
import os
import re
import subprocess
import sys
from urllib.parse import parse_qs

import pytest

from pipeline.evaluate import EvalRequest, evaluate, read_record, read_scores
from tests.data_prep.hub_server import Hub
from tests.evaluate.samples import read_rows

CLUTRR_FILE = "gen_train234_test2to10/CLUTRR_v1_gen_train234_test2to10_test.json"
OTHER_CLUTRR_FILE = CLUTRR_FILE.replace("train234", "train23")


@pytest.fixture
def hub(task_data):
    proofs, stories = read_rows(task_data / "proofwriter.jsonl"), read_rows(task_data / "clutrr.jsonl")
    repositories = {
        "baber/piqa": {"validation.json": read_rows(task_data / "piqa.jsonl")},
        "tasksource/proofwriter": {"test.json": [proofs[0] | {"config": "depth-2"}, *proofs], "train.json": proofs[:1]},
        "kendrivp/CLUTRR_v1_extracted": {CLUTRR_FILE: stories, OTHER_CLUTRR_FILE: stories[:2]},
    }
    server = Hub()

    class Handler(server.RequestHandlerClass):
        """Two more kinds of request, which `datasets` makes and data preparation does not."""

        def do_GET(self):
            self.path = re.sub(r"^(/api/datasets/[^/]+/[^/?]+)(\?.*)?$", r"\1/revision/main", self.path)
            super().do_GET()

        def do_POST(self):
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            _, files, _ = server.commits["/".join(self.path.split("/")[3:5]), "main"]
            found = [{"type": "file", "path": p, "size": len(files[p]), "oid": "0"} for p in paths if p in files]
            self.reply(200, json.dumps(found).encode())

    server.RequestHandlerClass = Handler
    for name, files in repositories.items():
        server.publish(name, {path: json.dumps(rows).encode() for path, rows in files.items()})
    yield server
    server.close()


@pytest.mark.slow
def test_the_hub_and_a_snapshot_of_it_give_the_same_scores(hub, model_folder, task_data, tmp_path):
    def looped(*arguments):
        environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-m", "pipeline", *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    tasks, snapshot = ["piqa", "proofwriter", "clutrr"], tmp_path / "snapshot"
    fetch = looped("fetch-tasks", snapshot, "--tasks", ",".join([*tasks, "sciq"]))
    assert fetch.returncode == 1
    assert fetch.stderr.splitlines()[-1].startswith("error: allenai/sciq (sciq): cannot be loaded"), fetch.stderr
    for task in tasks:
        assert read_rows(snapshot / f"{task}.jsonl") == read_rows(task_data / f"{task}.jsonl")

    online = EvalRequest(model=model_folder, tasks=tasks, loops="2", out=tmp_path / "online")
    done = looped(*online.arguments(), "--nproc=1")
    assert done.returncode == 0, done.stderr
    offline = online.model_copy(update={"task_data": snapshot, "out": tmp_path / "offline"})
    assert evaluate(offline) == read_scores(online.out)
    assert read_record(offline.out)["task_hashes"] == read_record(online.out)["task_hashes"]
