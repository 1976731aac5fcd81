"""Studies whose results are made up, and written by the evaluator's own writers."""

import math
import zlib
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from looped_common.files import write_json
from pipeline.evaluate import TASKS
from pipeline.evaluate.catalog import DIFFICULTY
from pipeline.evaluate.results import Item, Metric, Task, TaskResults, item_schema, summarize
from pipeline.generate import latency
from pipeline.runtime.run_folder import Attempt, RunFolder
from pipeline.runtime.scores import Score, write_scores
from pipeline.runtime.study_folder import Member, StudyFolder
from pipeline.runtime.weights import identify_weights
from pipeline.train.config import build_config
from tests.tiny import WIDTHS

ALL_TASKS = (*TASKS[:-1], "bbh/snarks", "bbh/hyperbaton")
LEVELS = {"proofwriter": range(6), "clutrr": range(2, 11)}
ODD_NAMES = (
    "<script>alert(1)</script>",
    "=SUM(A1:A9)",
    '@x "y", z',
    r"_a $\nope{$ 5% & #1 ~^",
    "[a](b) | *c* `d` ~~e~~",
    "two\nlines",
)


def random(*keys):
    return np.random.default_rng(zlib.crc32(repr(keys).encode()))


@dataclass
class Simulated:
    """An arm. `edge` lowers its loss and raises its accuracy; `drift` undoes that beyond K."""

    name: str
    baseline: str | None = None
    layout: str = "2x2"
    seeds: tuple = (42,)
    edge: float = 0.0
    drift: float = 0.05
    seed_noise: float = 0.002
    tasks: tuple = ()
    items: int = 40
    sequences: int = 30
    loops: tuple | None = None
    data: str = "d" * 64
    task_data: str = "t" * 64
    prompts: str = "p" * 64
    seq_len: int = 16
    steps: int = 20
    settings: dict = field(default_factory=lambda: {"model": WIDTHS})
    losses: dict = field(default_factory=dict)  # each sequence's loss by (seed, loops), in place of the made-up ones
    reach: int = 0  # if set, its tasks are generated ones, and r loops solve every item up to difficulty reach·r

    def shortfall(self, seed, loops, horizon):
        ratio = loops / horizon
        away = 1.2 * math.log(ratio) ** 2 if ratio < 1 else self.drift * (ratio - 1) ** 1.5
        return away - self.edge + self.seed_noise * random(self.name, seed).normal()


def write_study(root, arms, name="simulated"):
    members = []
    for index, arm in enumerate(arms):
        for seed in arm.seeds:
            run = RunFolder(root / "runs" / f"{index}-{seed}")
            write_training(run, arm, seed)
            write_evaluation(run, arm, seed)
            members.append(Member(arm.name, arm.baseline, seed, run))
    return StudyFolder(root / "study", name, members)


def config_of(arm, seed):
    base = {"model": {"family": "qwen", "layout": arm.layout}, "train": {"steps": arm.steps, "seed": seed}}
    return build_config([base, arm.settings], "test")


def write_training(run, arm, seed, outcome="finished", reason="", steps_done=None):
    config = config_of(arm, seed)
    recipe = replace(config.experiment(), data={arm.data: 1}, steps=arm.steps).stored()
    info = {"id": run.path.name, "steps": arm.steps, "recipe": recipe}
    info["sources"] = [{"name": "data", "weight": 1, "fingerprint": arm.data}]
    run.create(info, {"seq_len": arm.seq_len})
    run.write_config(config.model_dump())
    attempt = Attempt(1, 0.0, "host", None, 1, "cpu", {}, {}, 0, 1.0, outcome, reason)
    write_json(run.path / "attempts" / "0001.json", {"format_version": 1, **vars(attempt)})
    noise, every = random(seed), max(arm.steps // 200, 1)
    for step in range(every, (steps_done or arm.steps) + 1, every):
        loss = 3 - arm.edge + 7 * math.exp(-12 * step / arm.steps) + 0.4 * (1 - step / arm.steps)
        row = {"step": step, "tokens": step * config.train.global_batch * arm.seq_len}
        row |= {"loss": loss + 0.02 * noise.normal(), "grad_norm": loss / 8 + 0.1 * noise.random()}
        run.append_metrics(row | ({} if step % (10 * every) else {f"val_loss/r{config.model.shape.loops}": loss}))
    if outcome == "finished":
        write_json(run.model / "config.json", {})
        (run.model / "model.safetensors").write_text(run.path.name)


def made_from(run):
    return {
        "format_version": 1,
        "lineage": {"run_id": run.path.name, "step": run.info()["steps"]},
        **identify_weights(run.model / "model.safetensors"),
    }


def write_evaluation(run, arm, seed):
    layout = config_of(arm, seed).model.shape
    counts = arm.loops or range(1, 3 * layout.loops + 1 if layout.loops > 1 else 2)
    tasks = [_task(name, arm) for name in arm.tasks]
    scores, sequences, items = [], [], []
    for loops in counts:
        shortfall = arm.shortfall(seed, loops, layout.loops)
        if arm.sequences:
            own = 0.02 * random(arm.name, seed, "loss").normal(size=arm.sequences)
            loss = arm.losses.get((seed, loops), 3 + shortfall + own + 0.3 * random("text").normal(size=arm.sequences))
            sequences.append(pa.table({"sequence": range(len(loss)), "loops": [loops] * len(loss), "loss": loss}))
            where = ("validation", loops, layout.executed_depth(loops), "loss", float(np.mean(loss)), len(loss))
            broken = int((~np.isfinite(loss)).sum())
            scores.append(Score(*where, None, None, layout.regime(loops), "validation", True, False, non_finite=broken))
        if tasks:
            sheets = [_answers(task, (arm.name, seed), loops, shortfall) for task in tasks]
            sheets = [_within_reach(task, arm.reach * loops) for task in tasks] if arm.reach else sheets
            items += [sheet.table(loops, item_schema(is_binary=True)) for sheet in sheets]
            scores += summarize(sheets, loops, layout)
    write_scores(run.evaluation, scores)
    files = {name: parts for name, parts in (("validation.parquet", sequences), ("items.parquet", items)) if parts}
    for name, parts in files.items():
        pq.write_table(pa.concat_tables(parts), run.evaluation / name)
    record = {"lineage": made_from(run)["lineage"] | {"data_fingerprint": arm.data}}
    record |= {"loops": list(counts), "tasks": list(arm.tasks), "task_hashes": dict.fromkeys(arm.tasks, arm.task_data)}
    record |= {"prompt_hashes": dict.fromkeys(arm.tasks, arm.prompts)}
    record |= {"hardest_trained": dict.fromkeys(arm.tasks, 8) if arm.reach else {}}
    record |= {"sequences": arm.sequences, "data_fingerprint": arm.data, "precision": "fp32", "files": list(files)}
    write_json(run.evaluation / "evaluation.json", made_from(run) | record)


def _task(name, arm):
    levels = LEVELS.get(name, [0])
    items = [Item([("", "")] * 4, [1] * 4, [row % 4], levels[row % len(levels)], 0.25) for row in range(arm.items)]
    return Task(name, items, arm.items < 40, "acc", arm.task_data, difficulty_unit=DIFFICULTY.get(name))


def _answers(task, model, loops, shortfall):
    count, difficulty = len(task.items), np.array([item.difficulty for item in task.items])
    chance = 0.25 + (0.4 if task.name in TASKS[:3] else 0.12) * math.exp(-2 * shortfall) * 0.8**difficulty
    own = random(task.name, model).random((2, count))
    luck = np.where(own[0] < 0.7, random(task.name).random(count), own[1])
    right = (luck + 0.03 * random(task.name, model, loops).normal(size=count) < chance).astype(np.int8)
    return TaskResults(task, dict.fromkeys(("acc", "acc_norm"), Metric.mean(right)))


def _within_reach(task, hardest):
    right = np.array([item.difficulty <= hardest for item in task.items], np.int8)
    return TaskResults(task, dict.fromkeys(("acc", "acc_norm"), Metric.mean(right)))


def write_latency(run, layout, device="a CPU", pace=1.0):
    lines = [",".join(latency.Latency.__annotations__)]
    for loops in range(1, 3 * layout.loops + 1 if layout.loops > 1 else 2):
        depth = layout.executed_depth(loops)
        prefill, decode = pace * (9 + 4 * depth), pace * (1 + depth / 2)
        lines.append(f"{loops},{depth},{prefill},{decode},{1000 / decode},64,1,1,1,1,1,512,32,fp32,{device},")
    write_json(run.latency / "latency.json", made_from(run))
    (run.latency / latency.TABLE).write_text("\n".join(lines) + "\n")
