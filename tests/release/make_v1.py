"""Makes v1/ with the released code. The point of v1/ is that it never changes: do not remake it to pass a test.

    git worktree add /tmp/looped-v1 10c7746
    PYTHONPATH=/tmp/looped-v1:$PWD python -P -m tests.release.make_v1 [folders] [golden] [surface]

Unlike the tests, this file may use the release's internal names.
"""

# ruff: noqa: I001 (it sorts imports by whether they exist today, and some of these do not)

import hashlib
import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from tests.release import stored
from tests.release.making import TINY, describe_python, make, pack, record, record_surface, run, slim
from tests.release.making import type_into_store, write_text_and_tasks
from tests.release.many_configs import train_all
from tests.release.stored import MADE_IN, V1

PACKAGES = ("pipeline", "pipeline.evaluate", "data_prep")
STUDY = {
    "base": TINY
    | {
        "model.layout": "2x4",
        "data.path": "data",
        "data.recipe": {"input": "text.jsonl", "tokenizer": "tokenizer.json", "seq_len": 48, "val_fraction": 0.1},
        "train.steps": 16,
        "train.milestones": [8],
        "train.validate_every": 4,
        "optim.lr": 0.02,
        "optim.decay": 0.25,
    },
    "arms": [
        {"name": "BaseLoop"},
        {"name": "H+LG", "model": {"history": "channel", "time": "loop_gate", "state_noise": 0.03}},
    ],
    "seeds": [42, 1],
    "evaluate": {"tasks": "knowledge", "task_data": "tasks", "loops": "2,4,8", "sequences": 12, "precision": "fp32"},
    "analyze": {"loops": 7, "sequences": 4},
}


def make_store(runs, kept):
    """Returns the text behind each hash in the store that depends on where the folder is."""
    shutil.rmtree(runs / "mlflow-artifacts")
    (runs / "mlflow.db").unlink()
    hashed, sha256 = {}, hashlib.sha256

    def spy(content=b"", **options):
        if str(runs).encode() in content and len(content) < 50_000 and not content.startswith(b"[("):
            hashed[sha256(content).hexdigest()] = content.decode()
        return sha256(content, **options)

    with patch.object(hashlib, "sha256", spy):
        run("sync")
    (runs / ".mlflow.lock").unlink(missing_ok=True)
    type_into_store(runs, lambda each: each["name"] == kept.name)
    return hashed


def make_folders():
    import torch

    from pipeline import TextGenerator, load_model

    MADE_IN.mkdir()
    os.chdir(MADE_IN)
    write_text_and_tasks()
    run("data", "tokenizer", "--input", "text.jsonl", "--vocab-size", 320, "--out", "tokenizer.json")
    Path("tiny.yaml").write_text(json.dumps(STUDY, indent=2))
    run("study", "tiny.yaml", "--nproc", 1)
    runs = MADE_IN / "runs"
    (kept,) = (path for path in runs.glob("*-lg-*") if "seed" not in path.name)
    run("export", kept, "export")
    slim(runs, kept)
    Path("hashed.json").write_text(json.dumps(make_store(runs, kept)))

    completion = TextGenerator(kept).generate("The old cat", loops=6, max_new_tokens=12, ignore_eos=True)
    with torch.no_grad():
        logits = load_model(kept)(torch.tensor([completion.token_ids]), loops=6).logits
    outputs = {"text": completion.text, "token_ids": completion.token_ids, "logits": logits[0, -1, ::8].tolist()}
    record(V1, "run", {"name": kept.name, **outputs})
    pack(V1, "data", "text.jsonl", "tokenizer.json", "data", "tasks")
    pack(V1, "runs", "tiny.yaml", *sorted(path for path in Path("runs").iterdir() if "mlflow" not in path.name))
    pack(V1, "mlflow", "runs/mlflow.db", "runs/mlflow-artifacts", "hashed.json")
    pack(V1, "export", "export")


GOLDEN_BASE = TINY | {
    "model.layout": "1+1x4+1",
    "model.initializer_range": 0.1,
    "train.steps": 10,
    "train.validate_loops": [2, 7],
    "optim.lr": 0.03,
    "optim.warmup": 0.2,
    "optim.decay": 0.3,
}
ADAMW = {"optim.name": "adamw"}
LOOPFORMER = {"model.variant": "loopformer", "model.layout": "1x4", "model.family": "llama"}
ADAM = {"optim.weight_decay": 0.7, "optim.beta1": 0.6, "optim.beta2": 0.3, "optim.eps": 3e-3, "optim.clip": 0.2}
# Each case is what it stands on, and the settings that it is there to pin.
GOLDEN = {
    "defaults": ({}, {}),
    "muon-tuned": ({}, ADAM | {"optim.momentum": 0.45}),
    "unclipped": ({}, {"optim.clip": 0}),
    "adamw": ({}, ADAMW),
    "adamw-tuned": (ADAMW, ADAM),
    "llama": ({}, {"model.family": "llama"}),
    **{f"initial-{kind}": ({}, {"model.initial": kind}) for kind in ("scalar", "channel", "dense")},
    "initial-residual_channel": ({"optim.weight_decay": 1.0}, {"model.initial": "residual_channel"}),
    **{f"history-{kind}": ({}, {"model.history": kind}) for kind in ("scalar", "channel", "dense")},
    **{kind: ({}, {"model.time": kind}) for kind in ("loop_gate", "branch_gate", "adaln")},
    "combined": (
        {"model.initial": "dense", "model.history": "dense", "model.time": "loop_gate"},
        {
            "model.injection_order": "history_first",
            "model.loop_gate_base": "input",
            "model.history_window": 1,
            "model.state_noise": 0.3,
            "model.noise_in_injection": True,
            "optim.muon_adapters": False,
        },
    ),
    "sampled": ({"model.initial": "channel"}, {"train.loop_sampling": "uniform", "train.backprop_loops": 2}),
    "loopformer": (LOOPFORMER, {}),
    "loopformer-tuned": (LOOPFORMER, {"train.shortcut_weight": 0.6, "train.consistency_weight": 3.0}),
    "huginn": ({"model.family": "llama"}, {"model.variant": "huginn", "train.loop_sampling": "lognormal_poisson"}),
}
SWAPS = [
    ("optim.beta1", "optim.beta2"),
    ("optim.beta1", "optim.momentum"),
    ("optim.beta2", "optim.momentum"),
    ("optim.weight_decay", "optim.clip"),
    ("train.shortcut_weight", "train.consistency_weight"),
]


def mistakes(base, pinned):
    """The configs that a trainer would really run if it ignored one setting, or took one for another."""
    found = {f"ignoring {key}": base | {other: pinned[other] for other in pinned if other != key} for key in pinned}
    for one, other in SWAPS:
        if one in pinned and other in pinned:
            found[f"swapping {one} and {other}"] = base | pinned | {one: pinned[other], other: pinned[one]}
    if pinned.get("model.initial") == "residual_channel":
        found["using channel"] = base | {"model.initial": "channel"}
    return found


def make_golden():
    wrong = {name: mistakes(*case) for name, case in GOLDEN.items()}
    configs = {name: base | pinned for name, (base, pinned) in GOLDEN.items()}
    distinct = {json.dumps(each, sort_keys=True) for name in GOLDEN for each in (configs[name], *wrong[name].values())}
    with TemporaryDirectory() as temporary:
        folder = V1.unpack(Path(temporary), "data")
        names = {text: f"case{number}" for number, text in enumerate(sorted(distinct))}
        train_all(
            stored.golden_command(folder, folder / "data", name, GOLDEN_BASE | json.loads(text))
            for text, name in names.items()
        )
        results = {text: stored.curves(folder / name) for text, name in names.items()}

    def gap(config, other):
        """The largest difference of the losses, in tolerances."""
        ours, theirs = (results[json.dumps(each, sort_keys=True)] for each in (config, other))
        pairs = ((key, *pair) for key in ours if "loss" in key for pair in zip(ours[key], theirs[key], strict=True))
        return round(max(abs(b / a - 1) / stored.tolerance(key) for key, a, b in pairs))

    gaps = {name: {what: gap(configs[name], each) for what, each in wrong[name].items()} for name in GOLDEN}
    curves = {name: results[json.dumps(config, sort_keys=True)] for name, config in configs.items()}
    record(V1, "golden", {"base": GOLDEN_BASE, "cases": configs, "gaps_in_tolerances": gaps, "curves": curves})
    assert min(size for each in gaps.values() for size in each.values()) >= 5, gaps


# What the docs show, beside what the packages export.
DOCUMENTED = """
    pipeline:LoopedLM.forward pipeline:LoopedLM.embed pipeline:LoopedLM.step pipeline:LoopedLM.unroll
    pipeline:LoopedLM.read_out pipeline:LoopedLM.sweep pipeline:LoopedLM.save
    pipeline:TextGenerator.generate pipeline:TextGenerator.stream data_prep:ShardReader.read
    pipeline.model.initial:INITIAL pipeline.model.initial:INITIAL.add pipeline.model.initial:InitialScheme
    pipeline.model.initial:InitialScheme.forward pipeline.model.initial:InitialScheme.hidden_matrices
    pipeline.model.history:HISTORY pipeline.model.history:HISTORY.add pipeline.model.history:HistoryScheme
    pipeline.model.history:HistoryScheme.lag_shape pipeline.model.history:HistoryScheme.map
    pipeline.model.history:HistoryScheme.hidden_matrices
    pipeline.model.timing:TIME pipeline.model.timing:TIME.add pipeline.model.timing:TimeScheme
    pipeline.model.timing:TimeScheme.forward pipeline.model.timing:Gates
    pipeline.runtime.study_folder:StudyFolder.open pipeline.study.report:write_report
    pipeline.train.worker:main pipeline.cli.main:main
"""


def make_surface():
    from data_prep import Recipe
    from pipeline.analyze import AnalysisRequest
    from pipeline.evaluate import EvalRequest
    from pipeline.serve.latency import LatencyRequest
    from pipeline.serve.settings import GenerationSettings
    from pipeline.study.arms import StudySettings
    from pipeline.study.cluster.profile import Profile
    from pipeline.study.plan import Hardware
    from pipeline.train.config import RunConfig

    kinds = {"training": RunConfig, "study": StudySettings, "data recipe": Recipe, "cluster profile": Profile}
    kinds |= {"evaluate": EvalRequest, "analyze": AnalysisRequest, "generate": GenerationSettings}
    kinds |= {"latency": LatencyRequest, "plan": Hardware}
    record_surface(V1, kinds, ("standard", "loopformer", "huginn"), describe_python(PACKAGES, DOCUMENTED))


if __name__ == "__main__":
    from pipeline.runtime.provenance import code_state

    make(V1, code_state(), {"folders": make_folders, "golden": make_golden, "surface": make_surface})
