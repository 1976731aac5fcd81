"""Makes v2/ with the released code. The point of v2/ is that it never changes: do not remake it to pass a test.

    git clone . /tmp/looped-v2 && git -C /tmp/looped-v2 checkout 68cbd5e
    git -C /tmp/looped-v2 sparse-checkout set --no-cone '/*' '!/tests'  # or its tests would hide ours
    PYTHONPATH=/tmp/looped-v2:$PWD python -P -m tests.release.make_v2 [folders] [golden] [surface]

Unlike the tests, this file may use the release's internal names.
"""

# ruff: noqa: I001 (it sorts imports by whether they exist today, and some of these may not)

import json
import os
import re
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from tests.release import stored
from tests.release.make_v1 import DOCUMENTED as DOCUMENTED_IN_V1, GOLDEN_BASE
from tests.release.making import FACTS, TINY, describe_python, make, pack, record, record_surface, run, slim
from tests.release.making import type_into_store, write_lines, write_text_and_tasks
from tests.release.many_configs import SOURCE, train_all
from tests.release.stored import MADE_IN, V2

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PACKING = {"tokenizer": "tokenizer/tokenizer.json", "seq_len": 48, "val_fraction": 0.1}
RECIPES = {
    "web": PACKING | {"input": "text.jsonl"},
    "answers": PACKING | {"input": "answers.jsonl", "prompt_column": "question", "text_column": "answer"},
    "chat": PACKING | {"input": "chats.jsonl", "messages_column": "messages"},
    "chain": {"generator": {"name": "chain", "items": 200, "test_items": 4, "steps": 5, "test_steps": 7}},
    "parity": {"plugins": ["parity.py"], "generator": {"name": "parity", "bits": 10, "items": 100, "test_items": 4}},
}
BASE = TINY | {
    "model.layout": "2x4",
    "data.mix": {"data/web": 0.75, "data/answers": 0.25},
    "train.steps": 16,
    "train.validate_every": 8,
    "train.allow_repeats": True,
    "optim.lr": 0.02,
}
GATED = {"model.initial": "gated", "model.options.strength": 0.5}
EVALUATE = {"tasks": "knowledge", "task_data": "tasks", "loops": "2,4,8", "sequences": 12}
CONFIGS = {
    "tuned": {
        "plugins": ["idea.py"],
        "base": BASE,
        "arms": [{"name": "BaseLoop"}, {"name": "Gated", **GATED}],
        "tune": {"optim.lr": [0.005, 0.02]},
        "seeds": [42, 1],
        "evaluate": EVALUATE | {"precision": "fp32"},
        "analyze": {"loops": 7, "sequences": 4},
    },
    # It shares a run with the tuned study, and scores it as a GPU does by default.
    "rounded": {
        "base": BASE,
        "arms": [{"name": "BaseLoop"}],
        "evaluate": EVALUATE | {"precision": "bf16"},
        "analyze": {"loops": 7, "sequences": 4, "precision": "bf16"},
    },
    "plugin": BASE | GATED | {"plugins": ["idea.py", "examples/settle.py"], "train.objective": "settle"},
    "retrofit": {key: BASE[key] for key in BASE if key.startswith(("train.", "optim."))}
    | {"train.init_from": "models/imported", "train.steps": 4, "model.initial": "dense", "data.path": "data/answers"},
}
PROMPT = "The old cat"


def write_inputs():
    write_text_and_tasks()
    pairs = [
        (f"What does the {kind} {animal} number {number} eat?", f" It eats {food}" + " all day" * (number % 3))
        for number in range(10)
        for kind in ("old", "shy")
        for animal, food in FACTS.items()
    ]
    write_lines(Path("answers.jsonl"), ({"question": question, "answer": answer} for question, answer in pairs))
    turns = ([{"role": "user", "content": q[9:22]}, {"role": "assistant", "content": a[1:13]}] for q, a in pairs)
    write_lines(Path("chats.jsonl"), ({"messages": each} for each in turns))
    run("data", "tokenizer", "--input", "text.jsonl", "--vocab-size", 320, "--out", PACKING["tokenizer"])
    settings = {"eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
    Path("tokenizer/tokenizer_config.json").write_text(json.dumps(settings))
    # The programs that the release's docs and examples show, as they show them.
    for page in ("plugins", "data"):
        (code, name), *_ = re.findall(r"(?s)```python\n(# (\w+\.py)\n.*?)```", (SOURCE / f"docs/{page}.md").read_text())
        Path(name).write_text(code)
    shutil.copytree(SOURCE / "examples", "examples")
    for name, content in (CONFIGS | {name: each | {"out": f"data/{name}"} for name, each in RECIPES.items()}).items():
        Path(f"{name}.yaml").write_text(json.dumps(content, indent=2))


def write_pretrained():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    widths = {key.removeprefix("model."): TINY[key] for key in TINY if key.startswith("model.") and "family" not in key}
    ends = {"bos_token_id": None, "eos_token_id": [0, 5]}
    config = LlamaConfig(**widths, **ends, num_hidden_layers=4, initializer_range=0.2, max_position_embeddings=64)
    LlamaForCausalLM(config).save_pretrained("pretrained")
    shutil.copytree("tokenizer", "pretrained", dirs_exist_ok=True)


def outputs(folder):
    import torch

    from pipeline import TextGenerator, load_model

    completion = TextGenerator(folder, trust_code=True).generate(PROMPT, loops=6, max_new_tokens=12, ignore_eos=True)
    with torch.no_grad():
        logits = load_model(folder, trust_code=True)(torch.tensor([completion.token_ids]), loops=6).logits
    return {"text": completion.text, "token_ids": completion.token_ids, "logits": logits[0, -1, ::8].tolist()}


def make_folders():
    import pipeline.extend  # noqa: F401 (if a plugin imports it first, the release takes its built-ins for the plugin's)

    MADE_IN.mkdir()
    os.chdir(MADE_IN)
    write_inputs()
    for name in RECIPES:
        run("data", "prepare", f"{name}.yaml", "--workers", 1)
    for name in ("tuned", "rounded"):
        run("study", f"{name}.yaml", "--nproc", 1)
    write_pretrained()
    run("import", "pretrained", "models/imported", "--layout", "1+1x2+1")
    run("eval", "models/imported", "--data", "data/answers", "--loops", "1,2", "--out", "runs/evals/imported")
    run("train", "retrofit.yaml", "run.dir=runs/retrofit")
    run("train", "plugin.yaml", "run.dir=runs/uncut")
    cut = stored.golden_command(MADE_IN / "runs", MADE_IN, "cut", CONFIGS["plugin"] | {"train.checkpoint_every": 4})
    cut[0].write_text(re.sub(r'"([\w/]+\.py)"', rf'"{MADE_IN}/\1"', cut[0].read_text()))
    train_all([cut], worker=__spec__.name)
    cut[0].unlink()
    run("export", "runs/uncut", "export", "--trust-code")

    runs = MADE_IN / "runs"
    shutil.rmtree(runs / "cut/checkpoints/step-0000004")
    slim(runs, runs / "cut")
    shutil.rmtree(runs / "mlflow-artifacts")
    (runs / "mlflow.db").unlink()
    run("sync")
    type_into_store(runs, lambda each: each["name"] == "Gated, seed 1")
    slim(runs, runs / "cut")

    record(V2, "models", {folder: outputs(folder) for folder in ("runs/uncut", "models/imported", "runs/retrofit")})
    inputs = [*Path().glob("*.jsonl"), *Path().glob("*.py"), *(f"{name}.yaml" for name in RECIPES)]
    pack(V2, "data", *sorted(map(str, inputs)), "examples", "tokenizer", "data", "tasks", "models")
    results = sorted(path for path in Path("runs").iterdir() if "mlflow" not in path.name)
    pack(V2, "runs", *(f"{name}.yaml" for name in CONFIGS), *results)
    pack(V2, "mlflow", "runs/mlflow.db", "runs/mlflow-artifacts")
    pack(V2, "export", "export", "pretrained")


def train_until_killed():
    """As a rank: it dies without a word once it has logged step 10, two steps after a checkpoint."""
    from pipeline.runs.run_folder import RunFolder
    from pipeline.train.worker import main

    append = RunFolder.append_metrics

    def append_and_die(folder, row):
        append(folder, row)
        if row["step"] == 10:
            os._exit(0)

    with patch.object(RunFolder, "append_metrics", append_and_die):
        sys.exit(main())


GROUPS = [{"match": "history.*", "lr_scale": 3, "weight_decay": 0}, {"match": "core.0.mlp.*", "optimizer": "adamw"}]
# What this release added to training. v1/ has the rest.
GOLDEN = {
    "mixture": {"data.mix": {"web": 2, "answers": 1, "chat": 1}, "train.allow_repeats": True},
    "masked": {"data.mask_documents": True},
    "every_loop": {"train.objective": "every_loop", "train.loop_weights": "linear", "train.loop_ramp": 0.5},
    "ouro": {"model.variant": "ouro", "train.objective": "exit_gate", "train.entropy_weight": 0.3},
    "parcae": {"model.initial": "parcae"},
    "dense_random": {"model.initial": "dense_random"},
    "scaled": {"model.loop_norm": True, "model.residual_scale": "inverse_k"},
    "cosine": {"optim.schedule": "cosine", "optim.final_lr": 0.1},
    "groups": {"model.history": "channel", "optim.groups": GROUPS},
}


def make_golden():
    base = GOLDEN_BASE | {"data.mix": {"web": 3, "answers": 1}}
    with TemporaryDirectory() as temporary:
        folder = V2.unpack(Path(temporary), "data")
        train_all(stored.golden_command(folder, folder / "data", name, base | case) for name, case in GOLDEN.items())
        curves = {name: stored.curves(folder / name) for name in GOLDEN}
    record(V2, "golden", {"base": base, "cases": GOLDEN, "curves": curves})


PACKAGES = ("pipeline", "pipeline.evaluate", "pipeline.extend", "data_prep")
METHODS = {
    "InitialScheme": "forward hidden_matrices macs_per_token",
    "HistoryScheme": "lag_shape map",
    "TimeScheme": "forward",
    "Variant": "loop first_state exit_logit hidden_matrices macs_per_token",
    "Block": "forward",
    "Objective": "__call__",
    "Batch": "states cross_entropy mean",
    "Schedule": "shape",
    "Optimizer": "direction transform",
    "DataGenerator": "vocabulary trained tested item chance",
}
# The docs no longer show the modules under pipeline.model: pipeline.extend has their names.
DOCUMENTED = " ".join(
    [
        *(name for name in DOCUMENTED_IN_V1.split() if not name.startswith("pipeline.model.")),
        *(f"pipeline.extend:{kind}.{name}" for kind, names in METHODS.items() for name in names.split()),
        "data_prep:ShardReader.samples",
    ]
)


def make_surface():
    from data_prep import Recipe
    from pipeline.analyze import AnalysisRequest
    from pipeline.evaluate import EvalRequest
    from pipeline.execute.profile import Profile
    from pipeline.generate.decoding import GenerationSettings
    from pipeline.generate.latency import LatencyRequest
    from pipeline.study.arms import StudySettings
    from pipeline.study.plan import Hardware
    from pipeline.train.config import RunConfig

    kinds = {"training": RunConfig, "study": StudySettings, "data recipe": Recipe, "cluster profile": Profile}
    kinds |= {"evaluate": EvalRequest, "analyze": AnalysisRequest, "generate": GenerationSettings}
    kinds |= {"latency": LatencyRequest, "plan": Hardware}
    record_surface(V2, kinds, ("standard", "loopformer", "huginn", "ouro"), describe_python(PACKAGES, DOCUMENTED))


if __name__ == "__main__":
    from pipeline.runs.provenance import code_state

    if "RANK" in os.environ:
        train_until_killed()
    make(V2, code_state(), {"folders": make_folders, "golden": make_golden, "surface": make_surface})
