import json

import pytest

from looped_common.settings import CONFIGS
from tests.commands import looped, refusal

SHIPPED = sorted(path for path in CONFIGS.rglob("*.yaml") if path.parent.name != "data")


def plan(capsys, *arguments):
    assert looped("plan", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_shipped_config_plans_without_a_warning_and_fits_a_gpu(capsys, path):
    found = plan(capsys, path)
    assert found["warnings"] == []
    assert all(0 < arm["memory_bytes"] < 72e9 and arm["steps"] for arm in found.get("arms", [found]))


def test_qwen_4x7_worked_by_hand(capsys):
    found = plan(capsys, "qwen/4x7", "model.history=channel", "model.time=loop_gate", "--mfu=0.5")
    matrices = 1024 * 2048 * 2 + 1024 * 1024 * 2 + 3 * 1024 * 3072
    flops = 6 * (28 * (matrices + 2048 * 2048) + 1024 * 151_936)
    assert (found["parameters"], found["adapter_parameters"]) == (218_507_264 + 2056, 2056)
    assert (found["physical_depth"], found["executed_depth"], found["steps"]) == (4, 28, 4578)
    assert found["muon_parameters"] == 4 * matrices == found["parameters"] - found["adamw_parameters"]
    assert found["flops_per_token"] == pytest.approx(flops, rel=1e-4)
    assert found["gpu_hours"] == pytest.approx(12e9 * flops / (0.5 * 989e12) / 3600, rel=1e-3)
    assert found["checkpoint_bytes"] == 8 * found["muon_parameters"] + 12 * found["adamw_parameters"]
    assert found["data_bytes"] == 4578 * 1280 * (4 * 2048 + 2 * 512)  # a tar header, and a block for NumPy's


@pytest.mark.parametrize(("gpu", "tflops"), [("b200", 2250), ("GB200", 2500)])
def test_a_newer_gpu_takes_fewer_hours(capsys, gpu, tflops):
    found, usual = plan(capsys, "qwen/4x7", f"--gpu={gpu}"), plan(capsys, "qwen/4x7")
    assert found["gpu_hours"] == pytest.approx(usual["gpu_hours"] * 989 / tflops) and found["memory_gb"] >= 180
    assert "choose from GB200, B200" in refusal(capsys, "plan", "qwen/4x7", "--gpu=B2000")


def test_the_plan_counts_nccls_buffers_and_zero_3s_gathers(capsys):
    changes = ("--gpus=1", "optim.name=adamw", "optim.name=muon", "train.zero_stage=3")
    alone, adamw, muon, sharded = (plan(capsys, "qwen/4x7", change)["memory"] for change in changes)
    assert 1.1e9 <= alone["outside_torch"] < adamw["outside_torch"]
    assert muon["outside_torch"] - adamw["outside_torch"] == pytest.approx(4.3e9 - 1.1e9, rel=0.01)  # as reported
    assert muon["gathers"] == 0 and sharded["gathers"] > 4 * 218_507_264


def test_a_window_without_history_is_warned_of(capsys):
    assert "no effect" in plan(capsys, "qwen/4x7", "model.history_window=4")["warnings"][0]


def test_unequal_arms_are_warned_of(tmp_path, capsys):
    arms = [{}, {"model.layout": "4x5"}, {"train.tokens": 6e9}]
    (tmp_path / "unfair.yaml").write_text(json.dumps({"base": "qwen/4x7", "arms": arms}))
    assert looped("plan", tmp_path / "unfair.yaml") == 0
    shown = capsys.readouterr()
    assert "qwen-4x5" in shown.out
    assert "differ in tokens" in shown.err
    assert "20 in qwen-4x5" in shown.err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["qwen/4x8"], "did you mean 'qwen/4x7'"),
        (["data/fineweb-edu-qwen"], "looped data prepare"),
        (["history", "evaluate.lops=3"], "did you mean 'loops'"),
        (["history", "analyze.sequences=0"], "sequences"),
        (["history", "evaluate.out=here"], "follows from each run"),
        (["history", "data.recipe.seq_length=512"], "did you mean 'seq_len'"),
        (["qwen/4x7", "--mfu=40"], "--mfu"),
        (["qwen/4x7", "--gpus=7"], "train.global_batch"),
        (["qwen/4x7", "model.history=dense", "model.history_window=6"], "model.history_window"),
        (["qwen/4x7-h-lg", "model.layout=14x2", "train.loop_sampling=uniform"], "3 loops reach only 1 lags"),
        (["qwen/4x7", "model.history_window=0"], "model.history_window"),
        (["qwen/4x7", "model.layout=4x100000"], "model.layout"),
    ],
)
def test_bad_input(capsys, arguments, expected):
    assert expected in refusal(capsys, "plan", *arguments)
