"""`looped sync` of one long run into a new store, beside MLflow's own client.

python -m benchmarks.sync [--steps 100000] [--peer-steps 5000]
"""

import argparse
import random
import resource
import tempfile
import time
from pathlib import Path

from pipeline.runtime.run_folder import RunFolder
from pipeline.tracking import sync
from pipeline.tracking.syncing import load_mlflow

KEYS = ("loss", "lr", "grad_norm", "loops", "skipped", "tokens", "seconds", "tokens_per_second", "mfu", "peak_memory")


def make_run(path: Path, steps: int) -> RunFolder:
    run, split = RunFolder(path), {"sequences": 1}
    manifest = {"fingerprint": "0" * 64, "seq_len": 8, "tokenizer": {"name": "", "hash": ""}, "train": split}
    manifest |= {"val": split, "source": {"dataset": None, "revision": None}}
    run.write_config({"data": {"path": "data"}})
    run.create({"id": "0" * 32, "created": time.time(), "steps": steps, "recipe": {}, "parent": None}, manifest)
    for step in range(1, steps + 1):
        run.append_metrics({"step": step, "time": time.time(), **{key: random.random() for key in KEYS}})
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--peer-steps", type=int, default=5_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = make_run(Path(folder, "run"), options.steps)
        start = time.process_time()
        sync(run.path)
        ours, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        run.append_metrics({"step": options.steps + 1, "time": time.time(), "loss": 0.0})
        start = time.process_time()
        sync(run.path)
        update = time.process_time() - start

        load_mlflow()
        from mlflow import MlflowClient
        from mlflow.entities import Metric

        client = MlflowClient(f"sqlite:///{folder}/peer.db")
        points = [Metric(key, random.random(), step, step) for step in range(options.peer_steps) for key in KEYS]
        start = time.process_time()
        client.log_batch(client.create_run("0").info.run_id, points)
        peer = time.process_time() - start
    print(f"looped sync: {options.steps:,} steps in {ours:.1f} CPU-s with start-up, at most {peak:.0f} MB")
    print(f"one more step: {update:.1f} CPU-s")
    print(f"MLflow's client: {options.peer_steps:,} steps in {peer:.1f} CPU-s without start-up")
    print(f"ratio of steps a second: {options.steps / ours / (options.peer_steps / peer):.1f}x")


if __name__ == "__main__":
    main()
