"""What a researcher keeps in a working folder, and what they do to it."""

import json
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from pipeline import load_model
from pipeline.runtime.study_folder import StudyFolder
from pipeline.train.reference import read_split
from tests.commands import looped
from tests.shards import tiny_run

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"model.layout": "1x2", "train.steps": 4, "train.validate_sequences": 1000, "train.validate_loops": [2]}


def write_study(data, changes=None, **content):
    base = tiny_run(data, **SMALL | (changes or {}))
    study = {"base": base, "arms": [{"name": "base"}], "evaluate": {"tasks": "none", "loops": 2}, "analyze": False}
    Path("mine.yaml").write_text(json.dumps(study | content))


def study(*changes, root="runs", code=0):
    assert looped("study", "mine.yaml", f"run.root={root}", *changes) == code
    return StudyFolder.open(Path(root, "studies/mine"))


def train(data, name, *arguments, code=0, **changes):
    """`looped train`, into runs/NAME."""
    Path(f"{name}.yaml").write_text(json.dumps(tiny_run(data, Path("runs", name), **SMALL | changes)))
    assert looped("train", f"{name}.yaml", *arguments) == code
    return Path("runs", name)


def table(folder, name="all_scores"):
    path = folder.report / f"{name}.csv"
    return pd.read_csv(path, keep_default_na=False) if path.is_file() else pd.DataFrame()


def write_task(source, items):
    """A task called `next`, with its rows in items.jsonl, which it reads from `source`."""
    rows = [{"q": f"w{n} w{n + 1}", "choices": [f"w{n + 2}", f"w{n + 40}"], "label": 0} for n in range(items)]
    Path("items.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {"task": "next", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": source}}}
    task |= {"output_type": "multiple_choice", "test_split": "test", "doc_to_text": "q", "doc_to_choice": "choices"}
    Path("next.yaml").write_text(json.dumps(task | {"doc_to_target": "label", "metric_list": [{"metric": "acc"}]}))


def change_weights(run):
    """On purpose, and as the error about a wrong checksum advises."""
    weights = {name: 0.5 * tensor for name, tensor in load_file(run.model / "model.safetensors").items()}
    save_file(weights, run.model / "model.safetensors")
    (run.model / "checks.json").unlink()
    return (run.model / "model.safetensors").read_bytes()


@torch.no_grad()
def plain_loss(run, data, separator=None, rows=slice(None)):
    """With a `separator`, each document goes through the model by itself."""
    model, losses = load_model(run), []
    for row in read_split(Path(data), "val")[rows]:
        if row.ndim == 2:
            inputs, labels, _ = row
            losses.append(F.cross_entropy(model(inputs[None]).logits[0], labels, reduction="none")[labels >= 0])
            continue
        for ids in row.tensor_split(((row == separator).nonzero()[:, 0] + 1).tolist()) if separator else [row]:
            if len(ids) > 1:
                losses.append(F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none"))
    return torch.cat(losses).mean().item()
