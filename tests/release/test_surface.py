"""Every name that a release gave its users is still there, with its default. Additions are free."""

import json
import pkgutil
from functools import cache

import pytest
import torch

from pipeline import LoopedLM, ModelConfig, TextGenerator
from pipeline.study.lookup import load_config
from pipeline.train.job import run_dir
from tests.commands import looped
from tests.release import surface
from tests.release.stored import RELEASES, each_release

RELEASED = {release: release.recorded("surface") for release in RELEASES}
FOLDERS = {release: release.recorded("run_folders") for release in RELEASES}
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.version)
# CHANGELOG.md gives the upgrade step.
MOVED = {f"pipeline.model.{name}": "pipeline.extend" for name in ("initial", "history", "timing")}
# Plugins read its attributes. No release's docs or examples make one.
ONLY_RECEIVED = {"pipeline.extend:LoopState"}
commands = cache(surface.commands)


def assert_has(found, expected):
    assert {key: found.get(key, "<missing>") for key in expected} == expected


@pytest.mark.parametrize(("release", "command"), each_release(lambda release: RELEASED[release]["commands"]))
def test_a_command_keeps_its_arguments_and_flags(release, command):
    found = commands()[command]
    flags = {
        key.split()[-1]: each for key, each in RELEASED[release]["flags"].items() if key.rpartition(" ")[0] == command
    }
    for flag, old in flags.items():
        assert found[flag]["takes"] == old["takes"], flag
        if old["default"] != surface.REQUIRED:
            assert found[flag]["default"] in (old["default"], old.get("means", old["default"])), flag
    assert not [flag for flag in found.keys() - flags if found[flag]["default"] == surface.REQUIRED]


@pytest.mark.parametrize(("release", "kind"), each_release(lambda release: RELEASED[release]["keys"]))
def test_keys_keep_their_defaults(release, kind):
    expected = RELEASED[release]["keys"][kind]
    found = surface.settings_like(expected)
    required = {key for key in expected if expected[key] == surface.REQUIRED}
    assert_has(found, {key: expected[key] for key in expected.keys() - required})
    assert {key for key in found if found[key] == surface.REQUIRED} <= required <= found.keys()


@pytest.mark.parametrize(("release", "name"), each_release(lambda release: RELEASED[release]["model"]))
def test_model_keys_keep_their_defaults(release, name):
    family, variant = name.split()
    config = ModelConfig(family=family, layout="2x4", **({} if variant == "standard" else {"variant": variant}))
    assert_has(json.loads(json.dumps(vars(config))), RELEASED[release]["model"][name])


@every_release
def test_make_keeps_its_targets_and_variables(release):
    assert set(RELEASED[release]["make_targets"]) <= set(surface.make_targets())
    found, expected = surface.make_variables(), dict(RELEASED[release]["make_variables"])
    assert set(expected.pop("BENCHMARKS").split()) <= set(found["BENCHMARKS"].split())
    assert_has(found, expected)


@every_release
def test_the_launch_script_keeps_its_variables(release):
    assert_has(surface.launch_variables(), RELEASED[release]["launch_variables"])


@pytest.mark.parametrize(("release", "name"), each_release(lambda release: RELEASED[release]["python"]))
def test_a_python_name_is_there_and_takes_the_same_calls(release, name):
    module, _, member = name.partition(":")
    thing = pkgutil.resolve_name(f"{MOVED.get(module, module)}:{member}")
    expected = RELEASED[release]["python"][name]
    assert [each for each in expected.get("members", []) if each not in thing] == []
    if "attributes" in expected:
        assert set(expected["attributes"]) <= surface.attributes(thing)
    if "parameters" not in expected or name in ONLY_RECEIVED:
        return
    found = surface.parameters(thing)
    positional = [each[:2] for each in expected["parameters"] if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert [each[:2] for each in found[: len(positional)]] == positional
    defaults, released = ({name: default for name, _, default in each} for each in (found, expected["parameters"]))
    assert released.keys() <= defaults.keys()
    assert_has(defaults, {key: value for key, value in released.items() if value != surface.REQUIRED})
    for key, kind, default in found:
        assert key in released or default != surface.REQUIRED or kind.startswith("VAR_"), key


def test_returned_objects_keep_their_documented_attributes(run):
    generator = TextGenerator(run, device="cpu")
    *_, piece = generator.stream("The old cat", max_new_tokens=2)
    model = LoopedLM(ModelConfig(family="qwen", layout="1x3", initial="scalar", hidden_size=8, vocab_size=10))
    ids = torch.arange(4)[None]
    documented = [
        (piece, "index text completion"),
        (piece.completion, "prompt text token_ids loops finish seed drafted accepted"),
        (model, "lm_head initial"),
        (model(ids), "logits"),
        (model.step(model.embed(ids, loops=(1, 3))), "hidden anchor loop"),
    ]
    assert [name for thing, names in documented for name in names.split() if not hasattr(thing, name)] == []


def plan(capsys, name):
    assert looped("plan", name, "--json") == 0
    return json.loads(capsys.readouterr().out)


@every_release
def test_released_experiments_keep_their_folders(release, tmp_path, monkeypatch):
    """Otherwise a study that is run again would train every arm again."""
    monkeypatch.chdir(tmp_path)
    for folder, changes in FOLDERS[release]["folders"].items():
        keys = FOLDERS[release]["common"] | changes
        (tmp_path / "config.yaml").write_text(json.dumps(keys))
        assert str(run_dir(load_config("config.yaml", {}))) == f"{keys['run.root']}/{folder}"


@pytest.mark.parametrize(("release", "name"), each_release(lambda release: FOLDERS[release]["built_in"]))
def test_built_in_configs_and_studies_keep_their_names(release, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert set(FOLDERS[release]["built_in"][name]) <= {arm["name"] for arm in plan(capsys, name).get("arms", [])}
