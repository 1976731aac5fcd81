"""A study that imports its models, scores their untouched parent, and compares each arm with a control."""

import shutil

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from pipeline import load_model
from pipeline.report.arms import PARENT, read_arms
from pipeline.report.chapters import chapters
from pipeline.report.contents import leaves, sections
from pipeline.report.figures import Picture
from pipeline.runtime.study_folder import StudyFolder
from pipeline.study.arms import load_study
from pipeline.study.plan import Hardware, plan_study
from pipeline.study.report import read_answers
from pipeline.train.reference import read_split
from tests.commands import looped, refusal
from tests.convert.test_import import pretrained
from tests.shards import EOS


@torch.no_grad()
def loss_of(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).item()


def test_each_arm_is_set_against_its_control_and_the_untouched_parent(tmp_path, write_study, trained, capsys):
    recipe = {"input": "text.jsonl", "tokenizer": "tokenizer.json", "seq_len": 16, "val_fraction": 0.1}
    imports = [
        {"source": "hf", "out": "parent", "eos_token": EOS},
        {"source": "hf", "out": "lossless", "eos_token": EOS, "layout": "1+2x3+1", "lossless": True},
    ]
    base = {
        "data": {"path": "shards", "recipe": recipe},
        "train": {"init_from": "lossless", "steps": 2, "global_batch": 4, "trainable": ["core.*", "loop_mix.*"]},
    }
    control = {"name": "Control", "model.layout": "1+2x1+1", "train.trainable": ["core.*"]}
    write_study(imports=imports, parent="parent", base=base, arms=[control, {"name": "Looped"}], seeds=[1, 2])
    original = pretrained(tmp_path / "hf", num_hidden_layers=4)
    shutil.copy("tokenizer.json", "hf")
    assert looped("study", "mine.yaml") == 0

    study, ids = StudyFolder.open(tmp_path / "runs/studies/mine"), read_split(tmp_path / "shards", "val")
    parent, losses = loss_of(original(ids).logits, ids), {"Control": 0, "Looped": 0}
    for member in study.members:
        losses[member.arm] += loss_of(load_model(member.run.path)(ids).logits, ids) / 2
    against = pd.read_csv(study.report / "validation_loss_against_parent.csv").set_index("arm")
    assert dict(against.difference) == pytest.approx({arm: loss - parent for arm, loss in losses.items()}, abs=1e-5)
    assert against.seeds_low.notna().all()
    differences = pd.read_csv(study.report / "all_differences.csv").set_index("loops")
    assert list(differences.index) == [*range(1, 10)]
    assert differences.difference[3] == pytest.approx(losses["Looped"] - losses["Control"], abs=1e-5)
    assert "Looped or Control" in read_answers(study)[0]

    (chapter,) = chapters(study, read_arms(study))
    figures = {each.name: each.draw() for each in leaves(sections(study, chapter)) if isinstance(each, Picture)}
    for name in ("validation_loss", "flops"):
        assert PARENT in [style.label for style in figures[name].legend]
        assert [row["value"] for row in figures[name].numbers if row["arm"] == PARENT] == pytest.approx(
            [parent], abs=1e-5
        )
    marks = [
        mark.place["x"] for mark in figures["validation_loss_differences"].panels[0].marks if mark.style.label == PARENT
    ]
    assert pytest.approx(parent - losses["Control"], abs=1e-5) in marks

    scored_at = (study.parent_evaluation / "scores.csv").stat().st_mtime_ns
    assert looped("study", "mine.yaml") == 0
    assert len(trained) == 4 and (study.parent_evaluation / "scores.csv").stat().st_mtime_ns == scored_at
    assert "mine.yaml: parent: nowhere" in refusal(capsys, "study", "mine.yaml", "parent=nowhere")
    changed = f"imports=[{{source: hf, out: lossless, eos_token: '{EOS}', layout: 2+1x3+1, lossless: true}}]"
    assert "lossless was made with another layout" in refusal(capsys, "study", "mine.yaml", changed)


@pytest.mark.parametrize("name", ["retrofit", "retrofit-small"])
def test_the_built_in_studies_give_each_arm_a_control_with_its_layers_and_flops(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = plan_study(study := load_study(name), Hardware(gpus=1))
    assert not plan["warnings"]
    arms, flops = {arm.name: arm for arm in study.arms}, {arm["name"]: arm["flops"] for arm in plan["arms"]}
    for arm in (arm for arm in study.arms if arm.config.model.shape.loops > 1):
        control = arms[arm.baseline].config
        assert control.model.shape.executed_depth() == 30 and flops[arm.name] == pytest.approx(
            flops[arm.baseline], 0.01
        )
        assert {*(arm.config.train.trainable or ())} - {"loop_mix.*"} == {*(control.train.trainable or ())}
