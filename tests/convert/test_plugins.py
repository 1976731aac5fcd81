"""Models that need a plugin, or whose code has changed, in generate, latency and export."""

import json

import pytest
import torch

import pipeline.extend
from looped_common.errors import UserError
from pipeline.model import ModelError
from pipeline.model.registry import load_plugin
from tests.convert.samples import EXAMPLES, byte_model, exported, load, looped, plugin_model, save
from tests.generate.test_decoding import uncached_greedy
from tests.tiny import random_ids

COMMANDS = {"generate": ["--prompt", "a", "--json"], "latency": ["--loops", 1, "--prompt-tokens", 2, "--new-tokens", 2]}


def run(command, folder, *flags):
    return looped(command, folder, *COMMANDS.get(command, [folder.with_name("export")]), *flags)


@pytest.mark.parametrize("command", [*COMMANDS, "export"])
def test_carried_code_runs_only_when_trusted(command, tmp_path):
    model = plugin_model(tmp_path)
    with pytest.raises(ModelError, match=r"idea\.py.*--trust-code"):
        run(command, save(model, tmp_path / "model"))
    output = run(command, tmp_path / "model", "--trust-code").stdout
    if command == "generate":
        assert json.loads(output)["token_ids"][:8] == uncached_greedy(model, [ord("a") - ord("!")], 4, 8)


@pytest.mark.parametrize("command", [*COMMANDS, "export"])
def test_changed_code_stops_a_command_unless_allowed(command, tmp_path):
    folder = save(byte_model(max_position_embeddings=8), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    with pytest.raises(ModelError, match="--allow-changed-code"):
        run(command, folder)
    run(command, folder, "--allow-changed-code")


def test_an_export_keeps_its_plugins_through_save_pretrained(tmp_path):
    model, ids = plugin_model(tmp_path), random_ids()
    load(exported(model, tmp_path, trust_code=True)).save_pretrained(tmp_path / "again")
    torch.testing.assert_close(load(tmp_path / "again")(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_an_export_offers_a_plugin_every_name_and_refuses_one_that_needs_more(tmp_path):
    source = (EXAMPLES / "gated.py").read_text()
    for name, line in {
        "all": f"from pipeline.extend import {', '.join(pipeline.extend.__all__)}",
        "more": "import data_prep",
    }.items():
        (tmp_path / f"{name}.py").write_text(f"{source}\n{line}\n")
    exported(byte_model(initial="gated", plugins=[load_plugin(tmp_path / "all.py")]), tmp_path, trust_code=True)
    model = byte_model(initial="gated", plugins=[load_plugin(tmp_path / "more.py")])
    with pytest.raises(UserError, match=r"more\.py, line \d+: .*an export has no data_prep"):
        exported(model, tmp_path, "refused", trust_code=True)
    assert not (tmp_path / "refused").exists()
