"""`looped check`, on sound configs and on plugins with one fault each."""

from pathlib import Path

import pytest

from pipeline.train.check import run_checks
from pipeline.train.config import build_config
from tests.commands import looped
from tests.tiny import FIELD, RECENT, SCHEMES

EXAMPLES = Path(__file__).parents[2] / "examples"
SCHEME = """import torch
from pipeline.extend import *

@INITIAL.add("mine")
class Mine(InitialScheme):
    def __init__(self, config):
        super().__init__(config)
        self.w = torch.nn.Parameter(torch.zeros(config.hidden_size))
        {}

    def forward(self, hidden, anchor):
        {}
"""
PLAIN = "return hidden + self.w * anchor"
SCHEME_FAULTS = {
    "causality": ("", "return hidden + 1e-2 * self.w * anchor.roll(-1, 1)"),
    "causality: leak": ("", "return hidden + self.w * (anchor.mean(1, keepdim=True) if self.training else anchor)"),
    "batch": ("", "return hidden + self.w * anchor.mean(0)"),
    "padding": ("", "return hidden + self.w * anchor.cumsum(1)"),
    "cache": ("", "return hidden + self.w * torch.nn.functional.pad(anchor, (0, 0, 1, -1))"),
    "randomness": ("", "return hidden + self.w * torch.nn.functional.dropout(anchor, 0.5, self.training)"),
    "recomputation": ("self.calls = 0", "self.calls += 1; return hidden + self.w * anchor * (self.calls % 4)"),
    "gradients: no gradient can reach initial.idle": ("self.idle = torch.nn.Parameter(torch.ones(1))", PLAIN),
    "gradients: only on some data": ("", "return hidden + self.w * anchor if anchor[0, 0, 0] > 0 else hidden"),
    "shapes: initial.s is 0-d": ("self.s = torch.nn.Parameter(torch.tensor(1.0))", PLAIN + " * self.s"),
    "save and load: only parameters": ("self.mask = torch.rand(config.hidden_size)", PLAIN + " * self.mask"),
    "save and load: initial.b": ("self.register_buffer('b', torch.ones(1))", PLAIN + " * self.b"),
    "compilation: mine.py, line 12: a graph break": ("", "print(end=''); " + PLAIN),
    "runs: mine.py, line 12: NameError": ("", "return hiden"),
}
OTHER_FAULTS = {
    "loop counts: mine.py, line 5: IndexError": (
        "model.variant",
        "@VARIANTS.add('mine')\nclass Mine(Variant):\n    def loop(self, x, state, core):\n"
        "        return core(x) * [1, 2, 3, 4][state.loop]",
    ),
    "compilation: no longer compute": (
        "model.variant",
        "@VARIANTS.add('mine')\nclass Mine(Variant):\n    def initialise(self, model, config):\n"
        "        model.core[0].mlp.register_forward_hook(lambda module, x, y: y.relu())",
    ),
    "batch: batch.mean": (
        "train.objective",
        "@OBJECTIVES.add('mine')\nclass Mine(Objective):\n    def __call__(self, batch):\n"
        "        logits = batch.model.lm_head(batch.model.read_out(batch.last_state())).flatten(0, 1)\n"
        "        return {'loss': __import__('torch').nn.functional.cross_entropy(logits, batch.labels.flatten())}",
    ),
    "updates: not elementwise": (
        "optim.name",
        "@OPTIMIZERS.add('mine')\nclass Mine(Optimizer):\n    def direction(self, gradient, state, count):\n"
        "        return gradient / gradient.norm()",
    ),
    "updates: negative": (
        "optim.schedule",
        "@SCHEDULES.add('mine')\nclass Mine(Schedule):\n    def shape(self, step):\n        return 1 - step",
    ),
}


def findings(*layers):
    config = build_config([{"model": {"family": "qwen", "layout": "1x4"}}, *layers], "test")
    return {finding.name: finding for finding in run_checks(config)}


def assert_found(fault, key, source, folder):
    (folder / "mine.py").write_text(source)
    name, _, detail = fault.partition(": ")
    finding = findings({"plugins": [str(folder / "mine.py")], key: "mine"})[name]
    assert finding.verdict == "FAIL" and detail in finding.detail, finding


@pytest.mark.parametrize("fault", SCHEME_FAULTS)
def test_a_schemes_fault_is_found(fault, tmp_path):
    assert_found(fault, "model.initial", SCHEME.format(*SCHEME_FAULTS[fault]), tmp_path)


@pytest.mark.parametrize("fault", OTHER_FAULTS)
def test_another_parts_fault_is_found(fault, tmp_path):
    key, source = OTHER_FAULTS[fault]
    assert_found(fault, key, "from pipeline.extend import *\n" + source, tmp_path)


@pytest.mark.parametrize("name", [*FIELD, *RECENT, "i-h-adaln", "noise", "loopformer", "huginn"])
def test_built_in_settings_pass(name):
    objective = "exit_gate" if name.startswith("ouro") else "final"
    found = findings({"model": (SCHEMES | FIELD | RECENT)[name], "train.objective": objective})
    assert [each for each in found.values() if each.verdict == "FAIL"] == []
    assert found["start"].detail.startswith("It starts as") == (name in ("i-h-adaln", "window"))


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_each_example_is_short_and_passes_the_command_in_its_docstring(path, monkeypatch, capsys):
    monkeypatch.chdir(EXAMPLES.parent)
    lines = path.read_text().splitlines()
    assert len(lines) < 40 and looped(*lines[2].split()[1:], "model.layout=1x3") == 0
    assert ("It starts as BaseLoop" in capsys.readouterr().out) == (path.stem != "depth_attention")


def test_a_fault_fails_the_command(capsys):
    assert looped("check", "qwen/4x7", "model.layout=1x2", "model.variant=ouro") == 1
    assert "no gradient can reach variant.exit_gate.weight" in capsys.readouterr().out
