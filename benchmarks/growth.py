"""How plan, status, report and sync grow with a study, and how soon absurd input is refused.

    python -m benchmarks.growth [--runs 700]

Prints Markdown tables. Each figure is a whole command, from start to exit. The runs' results are made up.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from looped_common.files import write_json, write_text
from looped_common.tables import markdown_table
from pipeline.runtime.provenance import SOURCE
from pipeline.runtime.run_folder import RunFolder
from tests.common.test_limits import ABSURD_FILES
from tests.report.simulated import Simulated, write_study

LONG_RUNS, LONG_STEPS = 100, 100_000
STEPS, SEEDS = 20, (42, 43)


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure(folder: Path, *arguments: str, expect: int = 0) -> Cost:
    # Through a small process in between, since a child's peak memory starts at its parent's.
    relay = "import resource as r, subprocess as s, sys; c = s.call(sys.argv[1:], stdout=s.DEVNULL, timeout=120)"
    relay += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss); sys.exit(c)"
    command = [sys.executable, "-S", "-c", relay, sys.executable, "-m", "pipeline", *arguments]
    began, environment = perf_counter(), os.environ | {"PYTHONPATH": str(SOURCE), "MLFLOW_TRACKING_URI": ""}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode != expect:
        sys.exit(result.stderr)
    return Cost(perf_counter() - began, int(result.stdout) / 1e3)


def metrics(steps: int) -> str:
    usual = {"lr": 3e-3, "grad_norm": 0.31, "loops": 7, "skipped": 0, "seconds": 1.1, "tokens_per_second": 1.9e6}
    records = (
        usual | {"step": step, "loss": 3 + 7 / step, "tokens": step * 2**21, "time": 1.8e9 + step}
        for step in range(1, steps + 1)
    )
    return "".join(json.dumps(record) + "\n" for record in records)


def describe(run: RunFolder, steps: int) -> None:
    info = {"id": run.path.name, "name": "qwen-2x2", "created": 1.8e9, "steps": steps, "recipe": {}, "parent": None}
    write_json(run.path / "run.json", {"format_version": 1, **info})


def study_costs(folder: Path, runs: int) -> dict[str, Cost]:
    count = runs // len(SEEDS)
    grid = {"optim.lr": [1e-3 + arm * 1e-6 for arm in range(count)]}
    write_json(folder / "study.yaml", {"base": "qwen/4x7", "arms": [{"grid": grid}], "seeds": SEEDS})
    arms = [
        Simulated(f"arm {n}", "arm 0" if n else None, seeds=SEEDS, edge=n * 1e-4, steps=STEPS) for n in range(count)
    ]
    study = write_study(folder / "made-up", arms)
    study.write()
    for member in study.members:
        describe(member.run, STEPS)
        (member.run.path / "metrics.jsonl").write_text(metrics(STEPS))
    costs = {"plan": measure(folder, "plan", "study.yaml"), "status": measure(folder, "status", "made-up")}
    costs["sync"] = measure(folder, "sync", "made-up")  # before the report, which would do it too
    return costs | {"report": measure(folder, "report", "made-up/study")}


def long_status(folder: Path) -> list[str]:
    write_text(shared := folder / "metrics.jsonl", metrics(LONG_STEPS))
    for number in range(LONG_RUNS):
        describe(run := RunFolder(folder / "runs" / str(number)), LONG_STEPS)
        run.end_attempt(run.begin_attempt(1, "cpu"), "stopped", "asked to stop")
        (run.path / "metrics.jsonl").hardlink_to(shared)
    began = perf_counter()
    sum(1 for _ in run.metrics())
    parsing = LONG_RUNS * (perf_counter() - began)
    return [f"{LONG_RUNS} runs of {LONG_STEPS:,} steps", f"{measure(folder, 'status').seconds:.1f}", f"{parsing:.0f}"]


def refusals(folder: Path) -> dict[str, Cost]:
    cases = {key: ("train", "qwen/4x7", key) for key in ("train.global_batch=1e12", "model.hidden_size=1e20")}
    for name in ("aliases in sections", "nested lists", "digits"):
        write_text(folder / f"{name}.yaml", ABSURD_FILES[name][0])
        cases[f"YAML: {name}"] = ("train", f"{name}.yaml")
    grid = dict.fromkeys(("train.seed", "train.steps", "train.global_batch"), tuple(range(1, 101)))
    write_json(folder / "grid.yaml", {"base": "qwen/4x7", "arms": [{"grid": grid}]})
    cases["a million arms"] = ("plan", "grid.yaml")
    return {name: measure(folder, *arguments, expect=1) for name, arguments in cases.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=700, help="the larger study; the smaller has a tenth")
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (study_costs(Path(scratch, str(size)), size) for size in (runs // 10, runs))
        rows = [
            [name, f"{small[name].seconds:.1f}", f"{cost.seconds:.1f}", f"{cost.megabytes:.0f}"]
            for name, cost in large.items()
        ]
        print(markdown_table(["Command", f"{runs // 10} runs, s", f"{runs} runs, s", f"{runs} runs, MB"], rows))
        print(markdown_table(["Status of", "Seconds", "Parsing every line would take"], [long_status(Path(scratch))]))
        rows = [
            [name, f"{cost.seconds:.1f}", f"{cost.megabytes:.0f}"] for name, cost in refusals(Path(scratch)).items()
        ]
        print(markdown_table(["Refusing", "Seconds", "MB"], rows))


if __name__ == "__main__":
    main()
