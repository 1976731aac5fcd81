"""Makes v1/ with the released code. The point of v1/ is that it never changes: do not remake it to pass a test.

    git worktree add /tmp/looped-v1 10c7746
    PYTHONPATH=/tmp/looped-v1:$PWD python -P -m tests.release.make_fixtures [folders] [golden] [surface]

Unlike the tests, this file may use the release's internal names.
"""

# ruff: noqa: I001 (it sorts imports by whether they exist today, and some of these do not)

import hashlib
import json
import os
import pkgutil
import random
import shutil
import sys
import tarfile
from dataclasses import asdict, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from tests.commands import looped
from tests.release import stored, surface
from tests.release.many_configs import SOURCE, train_all
from tests.release.stored import MADE_IN, V1

RELEASE = "10c7746"
PACKAGES = ("pipeline", "pipeline.evaluate", "data_prep")
TINY = {
    "model.family": "qwen",
    "model.hidden_size": 16,
    "model.intermediate_size": 24,
    "model.num_attention_heads": 2,
    "model.num_key_value_heads": 1,
    "model.head_dim": 8,
    "model.vocab_size": 320,
    "train.global_batch": 8,
    "train.precision": "fp32",
    "train.compile": False,
    "train.validate_sequences": 4,
}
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
FACTS = {"cat": "fish", "hen": "corn", "cow": "grass", "fox": "eggs", "bee": "honey", "owl": "mice"}


def run(*arguments):
    assert looped(*arguments) == 0, arguments


def record(name, content):
    """One line for each entry of each section, which keeps the files short and their diffs readable."""

    def lines(value, depth):
        if not isinstance(value, dict) or not value or depth == 2:
            return json.dumps(value, ensure_ascii=False)
        entries = (f"{' ' * (depth + 1)}{json.dumps(key)}: {lines(each, depth + 1)}" for key, each in value.items())
        return "{\n" + ",\n".join(entries) + f"\n{' ' * depth}}}"

    (V1 / f"{name}.json").write_text(lines(content, 0) + "\n")


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_text_and_tasks():
    rng = random.Random(0)

    def sentence():
        animal, place = rng.choice(list(FACTS)), rng.choice(["barn", "wood", "field"])
        return f"The {rng.choice(['old', 'red', 'shy'])} {animal} eats {FACTS[animal]} in the {place}."

    write_lines(Path("text.jsonl"), ({"text": " ".join(sentence() for _ in range(5))} for _ in range(200)))
    tasks = {"sciq": [], "arc_easy": [], "piqa": []}
    for index, animal in enumerate([*FACTS] * 2):
        question, right = f"The {('old', 'shy')[index // 6]} {animal} eats?", FACTS[animal]
        wrong = rng.sample([food for food in FACTS.values() if food != right], 3)
        four, two = rng.sample([right, *wrong], 4), rng.sample([right, wrong[0]], 2)
        distractors = {f"distractor{number}": food for number, food in enumerate(wrong, 1)}
        tasks["sciq"].append({"support": "", "question": question, "correct_answer": right, **distractors})
        choices = {"text": four, "label": list("ABCD")}
        tasks["arc_easy"].append({"question": question, "choices": choices, "answerKey": "ABCD"[four.index(right)]})
        tasks["piqa"].append({"goal": question, "sol1": two[0], "sol2": two[1], "label": two.index(right)})
    for name, rows in tasks.items():
        write_lines(Path("tasks", f"{name}.jsonl"), rows)


def slim(runs, kept):
    """Drop what is large or describes this machine. Records list their pictures, so those only shrink."""
    from PIL import Image

    for path in runs.glob("*/checkpoints"):
        if path.parent != kept:
            shutil.rmtree(path)
    for path in runs.glob("*/attempts/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "node0"}, indent=2))
    for path in runs.glob("studies/*/report/*"):
        if path.suffix != ".csv":
            path.unlink()
    for path in [*runs.rglob("*.png"), *runs.rglob("*.pdf")]:
        Image.new("1", (1, 1)).save(path)
    for path in list(runs.rglob("*.lock")):
        path.unlink()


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
    client = stored.mlflow_client(runs)
    (typed_in,) = (each["id"] for each in stored.mlflow_runs(runs) if each["name"] == kept.name)
    client.set_tag(typed_in, "verdict", "keep")
    client.set_tag(typed_in, "mlflow.note.content", "The one for the paper.")
    client.update_run(typed_in, name="my favourite")
    return hashed


def pack(name, *paths):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(V1 / f"{name}.tar.xz", "w:xz", preset=9) as archive:
        for path in paths:
            archive.add(path, filter=anonymous)


def make_folders():
    import torch

    from pipeline import TextGenerator, load_model

    MADE_IN.mkdir()
    os.chdir(MADE_IN)
    os.environ["LOGNAME"] = "researcher"  # MLflow's runs carry the user's name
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
    record("run", {"name": kept.name, **outputs})
    pack("data", "text.jsonl", "tokenizer.json", "data", "tasks")
    pack("runs", "tiny.yaml", *sorted(path for path in Path("runs").iterdir() if "mlflow" not in path.name))
    pack("mlflow", "runs/mlflow.db", "runs/mlflow-artifacts", "hashed.json")
    pack("export", "export")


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
        folder = stored.unpack(Path(temporary), "data")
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
    record("golden", {"base": GOLDEN_BASE, "cases": configs, "gaps_in_tolerances": gaps, "curves": curves})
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


def describe_python():
    from pydantic import BaseModel

    names = [f"{name}:{each}" for name in PACKAGES for each in import_module(name).__all__] + DOCUMENTED.split()
    found = {}
    for name in names:
        thing = pkgutil.resolve_name(name)
        if name == "pipeline:ModelConfig":  # its defaults follow from the family, and are recorded with the keys
            found[name] = {"attributes": [field.name for field in fields(thing)]}
        elif isinstance(thing, type) and issubclass(thing, BaseModel):
            found[name] = {"attributes": list(thing.model_fields)}
        elif callable(thing):
            found[name] = {"parameters": surface.parameters(thing)}
            if is_dataclass(thing):
                found[name]["attributes"] = [field.name for field in fields(thing)]
        else:
            found[name] = {"members": list(thing)}
    return found


def record_run_folders():
    """By the resolved keys, so that a built-in config may change without this record becoming wrong."""
    from pipeline.study.arms import is_study, load_study
    from pipeline.study.lookup import load_config
    from pipeline.train.naming import run_dir

    configs, built_in = [], {}
    for path in sorted((SOURCE / "configs").glob("*/*.yaml")):
        name = f"{path.parent.name}/{path.stem}"
        if is_study(path):
            study = load_study(path)
            configs += [config for _, config in study.runs()]
            built_in[path.stem] = [arm.name for arm in study.arms]
        elif path.parent.name != "data":
            configs.append(load_config(name, {}))
            built_in[name] = []
    resolved = {}
    for config in configs:
        sections = config.model_dump(exclude={"format_version"})
        keys = {f"{section}.{key}": value for section in sections for key, value in sections[section].items()}
        resolved[run_dir(config).name] = keys
    common = resolved[run_dir(load_config("qwen/4x7", {})).name]
    changes = {name: {key: each[key] for key in each if each[key] != common[key]} for name, each in resolved.items()}
    record("run_folders", {"common": common, "folders": changes, "built_in": built_in})


def make_surface():
    from data_prep import Recipe
    from pipeline import ModelConfig
    from pipeline.analyze import AnalysisRequest
    from pipeline.evaluate import EvalRequest
    from pipeline.serve.latency import LatencyRequest
    from pipeline.serve.settings import GenerationSettings
    from pipeline.study.arms import StudySettings
    from pipeline.study.cluster.profile import Profile
    from pipeline.study.plan import Hardware
    from pipeline.train.config import RunConfig

    os.chdir(SOURCE)
    kinds = {"training": RunConfig, "study": StudySettings, "data recipe": Recipe, "cluster profile": Profile}
    kinds |= {"evaluate": EvalRequest, "analyze": AnalysisRequest, "generate": GenerationSettings}
    kinds |= {"latency": LatencyRequest, "plan": Hardware}
    settings = {name: surface.keys(kind) for name, kind in kinds.items()}
    flags = {}
    for command, described in surface.commands().items():
        word = command.removeprefix("looped ").split()[0]
        behind = settings.get({"eval": "evaluate", "data": "data recipe"}.get(word, word), {})
        for flag, each in described.items():
            # A flag that defaults to None leaves the choice to its settings, and may as well state it.
            stated = behind.get(flag.lstrip("-").replace("-", "_")) if each["default"] is None else None
            flags[f"{command} {flag}"] = each | ({} if stated in (None, surface.REQUIRED) else {"means": stated})
    models = [(family, variant) for family in ("qwen", "llama") for variant in ("standard", "loopformer", "huginn")]
    content = {
        "commands": list(surface.commands()),
        "flags": flags,
        "keys": settings,
        "model": {
            " ".join(each): asdict(ModelConfig(family=each[0], variant=each[1], layout="2x4")) for each in models
        },
        "make_targets": surface.make_targets(),
        "make_variables": {
            name: value for name, value in surface.make_variables().items() if name not in ("BIN", "INSTALLED")
        },
        "launch_variables": {
            name: value for name, value in surface.launch_variables().items() if name != "LOOPED_STOP_FILE"
        },
        "python": describe_python(),
    }
    record("surface", content)
    record_run_folders()


if __name__ == "__main__":
    from pipeline.runtime.provenance import code_state

    if not (code_state()["commit"] or "").startswith(RELEASE) or code_state()["diff"]:
        sys.exit(f"{SOURCE} is not a clean checkout of {RELEASE}; put one first on PYTHONPATH")
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    V1.mkdir(exist_ok=True)
    makers = {"folders": make_folders, "golden": make_golden, "surface": make_surface}
    for part in sys.argv[1:] or makers:
        makers[part]()
