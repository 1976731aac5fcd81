"""Run, evaluation and study folders as the other stages write them, without the cost of training."""

import json
import math
import time
import uuid
from dataclasses import replace

from looped_common.files import read_json, sha256_file, write_json
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import Score, write_scores
from pipeline.runtime.study_folder import Member, StudyFolder
from pipeline.train.config import build_config
from tests.shards import tiny_run


def start_run(path, data, steps=6, parent=None, **changes):
    config = build_config([tiny_run(data, path), {"train.steps": steps, **changes}], "test")
    run, manifest = RunFolder(path), read_json(data / "manifest.json")
    manifest["source"] |= {"dataset": "HuggingFaceFW/fineweb-edu", "revision": "87f09149"}
    recipe = replace(config.experiment(), data={manifest["fingerprint"]: 1}, steps=steps).stored()
    info = {"id": uuid.uuid4().hex, "name": "arm", "created": time.time(), "steps": steps, "recipe": recipe}
    run.write_config(config.model_dump())
    run.create(info | {"parent": parent}, manifest)
    resume(run, 0)
    return run


def resume(run, step):
    run.rewind(run.begin_attempt(1, "cpu"), step)


def take_steps(run, steps, offset=0.0, save=False):
    """The loss is 1/step + offset."""
    for step in steps:
        run.append_metrics({"step": step, "loss": 1 / step + offset, "lr": 0.001, "time": time.time()})
    if save:
        run.checkpoint(steps[-1]).mkdir(parents=True)


def lineage(run, step=None):
    info = run.info()
    return {"run_id": info["id"], "run_dir": str(run.path), "step": step or info["steps"], "recipe": info["recipe"]}


def finish(run):
    write_json(run.model / "config.json", {"lineage": lineage(run)})
    (run.model / "model.safetensors").write_text(run.info()["id"])
    run.end_attempt(len(run.attempts()), "finished", "done")
    return run


def finished_run(path, data, steps=6, **changes):
    run = start_run(path, data, steps, **changes)
    take_steps(run, range(1, steps + 1), save=True)
    return finish(run)


def evaluated(out, model, origin, overall, limit=None):
    """`overall` maps loop counts to scores, for the layout 1+2x4+1."""
    scores = []
    for loops, value in overall.items():
        regime = "under-unrolling" if loops < 4 else "horizon" if loops == 4 else "extrapolation"
        row = {"loops": loops, "depth": 2 + 2 * loops, "regime": regime, "partial": limit is not None}
        row |= {"n": 10, "ci_low": None, "ci_high": None}
        scores += [
            Score(task="overall", kind="group", metric="score", value=value, headline=True, **row),
            Score(task="sciq", kind="task", metric="acc", value=value + 0.25, headline=True, **row),
            Score(task="sciq", kind="task", metric="acc_norm", value=math.nan, headline=False, **row),
            Score(task="bbh/a,b=c", kind="subtask", metric="acc", value=0.5, headline=True, **row),
        ]
    write_scores(out, scores)
    weights = model / "model.safetensors"
    record = {"format_version": 1, "model": str(model), "lineage": origin, "layout": "1+2x4+1", "limit": limit}
    record |= {"weights_sha256": sha256_file(weights) if weights.is_file() else f"of {model}"}
    record |= {"inputs_sha256": json.dumps([list(overall), limit])}
    record |= {"tokenizer_hash": "7" * 64, "task_hashes": {"sciq": "5" * 64}, "data_fingerprint": None}
    record |= {"sequences": None, "headline": "auto", "precision": "fp32", "missing_tasks": ["piqa"]}
    write_json(out / "evaluation.json", record | {"partial": limit is not None})


def evaluate_run(run, overall, limit=None):
    evaluated(run.evaluation, run.model, lineage(run), overall, limit)


def write_study(root, name, arms):
    """`arms` maps names to runs. The first is the others' baseline."""
    first = next(iter(arms))
    members = [Member(arm, None if arm == first else first, 42, run) for arm, run in arms.items()]
    study = StudyFolder(root / "studies" / name, name, members)
    study.write()
    return study
