"""A plugin's code: where it is carried, when it may run, and which runs it is a part of."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from looped_common.errors import UserError
from pipeline import LoopedLM, load_model
from pipeline.extend import load_plugin
from pipeline.model import ModelError
from pipeline.model.registry import LOADED
from pipeline.train.config import build_config
from pipeline.train.job import OtherRun, preflight, run_dir
from tests.commands import refusal
from tests.shards import make_data, tiny_run
from tests.tiny import random_ids, tiny_config, tiny_model

GATED = (Path(__file__).parents[2] / "examples/gated.py").read_text()
EDITED = GATED.replace("hidden + opening", "hidden - opening")
REFORMATTED = GATED.replace("A scheme", "My scheme").replace("    def forward", "    # why\n\n    def  forward")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("plugins"))


@pytest.fixture
def plugin(tmp_path):
    def write(source):
        (tmp_path / "idea.py").write_text(source)
        return str(tmp_path / "idea.py")

    return write


def test_an_edit_makes_new_runs_only_of_those_that_use_the_plugin(data, plugin):
    def folders(source, bias=0):
        layers = [tiny_run(data), {"plugins": [plugin(source)], "model.options.gate_bias": bias}]
        return [run_dir(build_config([*layers, {"model.initial": name}], "test")) for name in ("none", "gated")]

    base, gated = folders(GATED)
    assert base == run_dir(build_config([tiny_run(data)], "test"))
    assert folders(REFORMATTED) == folders(GATED.replace("\n", "\r\n")) == folders("\ufeff" + GATED) == [base, gated]
    for other in (folders(EDITED), folders(GATED, bias=1)):
        assert other[0] == base and other[1] != gated


def test_in_a_fixed_folder_changed_code_goes_on_only_when_asked(data, plugin, tmp_path):
    def check(source, **changes):
        changes |= {"plugins": [plugin(source)], "model.initial": "gated"}
        return preflight(build_config([tiny_run(data, tmp_path / "run", **changes)], "test"), 1)

    job = check(GATED)
    job.run.create(job.describe(), {})
    job.run.checkpoint(1).mkdir(parents=True)
    check(REFORMATTED)
    with pytest.raises(OtherRun, match=r"other code \(plugins: idea\.py.*run\.allow_changed_code=true"):
        check(EDITED)
    check(EDITED, run={"allow_changed_code": True})


@torch.no_grad()
def test_two_versions_load_side_by_side_from_their_own_copies(plugin, tmp_path):
    ids, logits = random_ids(), {}
    for name, source in (("old", GATED), ("new", EDITED)):
        model = tiny_model(initial="gated", plugins=[load_plugin(plugin(source))])
        model.save(tmp_path / name)
        logits[name] = model(ids).logits
    (tmp_path / "idea.py").unlink()
    old, new = (load_model(tmp_path / name, trust_code=True) for name in ("old", "new"))
    torch.testing.assert_close({"old": old(ids).logits, "new": new(ids).logits}, logits)
    assert (logits["old"] - logits["new"]).abs().max() > 0.01


def test_carried_code_never_runs_unasked_and_must_be_whole(plugin, tmp_path, monkeypatch):
    trace = tmp_path / "ran"
    code = load_plugin(plugin(f"{GATED}\nopen({str(trace)!r}, 'w').close()\n"))
    tiny_model(initial="gated", plugins=[code]).save(tmp_path / "model")
    trace.unlink()
    monkeypatch.delitem(LOADED, code)
    with pytest.raises(ModelError, match=rf"plugins/{code}/idea\.py: .*--trust-code"):
        load_model(tmp_path / "model")
    (tmp_path / f"model/plugins/{code}/idea.py").write_text(EDITED)
    with pytest.raises(ModelError, match="no longer the code"):
        load_model(tmp_path / "model", trust_code=True)
    assert not trace.exists()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = 1\ndef f(:\n", "idea.py, line 2: SyntaxError"),
        ("x = 1\n\nimport no_such_module\n", "idea.py, line 3: ModuleNotFoundError"),
        ("x = 1\n", "idea.py: registers nothing"),
        (GATED.replace('"gated"', '"dense"'), "idea.py, line 12: model.initial: the name 'dense' is taken"),
        (GATED.replace('options.get("gate_bias", 0.0)', 'options["rank"]'), "idea.py, line 16: KeyError: 'rank'"),
    ],
    ids=range(5),
)
def test_an_error_shows_the_users_file_and_line(plugin, capsys, source, expected):
    assert expected in refusal(capsys, "plan", "qwen/4x7", f"plugins=[{plugin(source)}]", "model.initial=gated")


def test_a_module_can_be_a_plugin_and_what_it_imports_from_beside_it_is_warned_of(data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_helper.py").write_text("")
    (tmp_path / "my_module.py").write_text(f"{GATED}\nimport json, my_helper\n")
    config = build_config([tiny_run(data, plugins=["my_module"], model={"initial": "gated"})], "test")
    (caution,) = config.cautions()
    assert caution.startswith("my_module.py: imports") and "my_helper.py" in caution


def test_a_model_stops_under_code_that_computes_something_else(tmp_path, monkeypatch):
    tiny_model(history="channel").save(tmp_path)
    step = LoopedLM.step
    # Nothing changes up to K loops.
    monkeypatch.setattr(
        LoopedLM, "step", lambda self, state: step(self, replace(state, earlier=()) if state.loop > 3 else state)
    )
    with pytest.raises(ModelError, match=r"at 9 loops.*--allow-changed-code"):
        load_model(tmp_path)
    assert load_model(tmp_path, allow_changed_code=True).changed_code
    (tmp_path / "checks.json").unlink()  # as a folder of the first release
    assert load_model(tmp_path).changed_code is None


@pytest.mark.parametrize("settings", [{}, {"layout": "4x12", "initial": "dense"}, {"variant": "huginn"}], ids=str)
def test_other_rounding_does_not_trip_the_probe(tmp_path, monkeypatch, settings):
    tiny_model(**settings).save(tmp_path)
    linear = torch.nn.functional.linear

    def summed_backwards(x, weight, bias=None):
        return linear(x.flip(-1), weight.flip(-1), bias)

    monkeypatch.setattr(torch.nn.functional, "linear", summed_backwards)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert load_model(tmp_path).changed_code is None


def test_the_probe_sees_the_exit_gate(tmp_path, monkeypatch):
    (model := tiny_model(variant="ouro")).save(tmp_path)
    monkeypatch.setattr(type(model.variant), "exit_logit", lambda _, hidden: hidden.mean(-1))
    assert load_model(tmp_path, allow_changed_code=True).changed_code


def test_a_model_that_runs_only_up_to_k_is_still_saved(tmp_path, monkeypatch):
    step = LoopedLM.step
    monkeypatch.setattr(LoopedLM, "step", lambda self, state: [step(self, state)][state.loop // 4])
    with pytest.warns(UserWarning, match="fails at 9 loops"):
        tiny_model().save(tmp_path)
    assert load_model(tmp_path).changed_code is None


def test_flipped_bytes_are_noticed(tmp_path):
    LoopedLM(tiny_config()).save(tmp_path)
    content = bytearray((tmp_path / "model.safetensors").read_bytes())
    content[-40] ^= 1
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ModelError, match=r"model\.safetensors: damaged"):
        load_model(tmp_path)


def test_a_run_of_the_earlier_schedule_is_not_quietly_started_again(data, tmp_path):
    def check(**changes):
        return preflight(build_config([tiny_run(data, **{"run.root": str(tmp_path)} | changes)], "test"), 1)

    job = check()
    job.run.create({key: value for key, value in job.describe().items() if key != "cost"}, {})  # as 0.1.0
    job.run.checkpoint(1).mkdir(parents=True)
    with pytest.raises(UserError, match=rf"{re.escape(job.run.path.name)}: .*optim\.final_lr=0 to go on"):
        check(**{"optim.final_lr": 0.1})
    assert check(**{"optim.final_lr": 0.1, "run.beside_earlier": True}).run.path != job.run.path


def test_a_plugin_that_is_the_first_to_import_the_built_in_parts_does_not_take_them():
    program = "from pipeline.model.registry import load_plugin; load_plugin('examples/gated.py')\n"
    program += "from pipeline.extend import OBJECTIVES, SCHEDULES; print(*OBJECTIVES, *SCHEDULES)"
    shown = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True)
    assert {"final", "wsd"} <= set(shown.split())
