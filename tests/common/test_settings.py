import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
import yaml
from pydantic import PositiveInt

from looped_common.errors import UserError
from looped_common.settings import Settings, find_config, flatten, merge, parse_overrides, read_tree, validate
from looped_common.yaml_files import dump_yaml, parse_yaml


@dataclass(frozen=True)
class Model:
    layout: str = "4x7"
    noise: float = 0.0
    scaling: dict[str, float] | None = None


class Train(Settings):
    tokens: PositiveInt = 1
    lr: float = 1.0
    compile: bool | None = None
    milestones: tuple[PositiveInt | Literal["stable"], ...] = ()


class Config(Settings):
    name: str
    out: Path | None = None
    env: dict[str, str] | None = None
    model: Model = Model()
    train: Train = Train()


TEXT = "# é\nname: naïve\ntrain:\n  tokens: 12e9  # a comment\n  lr: 1e-3\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, *overrides):
        path = tmp_path / "run.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return validate(Config, merge(read_tree(path), parse_overrides(overrides)), str(path))

    return write_and_load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(load, encoding, newline):
    config = load(TEXT.replace("\n", newline).encode(encoding))
    assert (config.name, config.train.tokens, config.train.lr) == ("naïve", 12 * 10**9, 0.001)


@pytest.mark.parametrize(
    ("key", "text", "number"),
    [
        ("tokens", "12e9", 12_000_000_000),
        ("tokens", "20.15E+9", 20_150_000_000),
        ("tokens", "20_000", 20_000),
        ("tokens", "010", 10),
        ("tokens", "'64'", 64),
        ("lr", "1e-3", 0.001),
        ("lr", "1.801e-3", 0.001801),
        ("lr", ".5", 0.5),
        ("lr", "2", 2.0),
    ],
)
def test_numbers_in_a_file_or_an_override(load, key, text, number):
    for config in (load(f"name: a\ntrain:\n  {key}: {text}"), load("name: a", f"train.{key}={text}")):
        assert getattr(config.train, key) == number
        assert type(getattr(config.train, key)) is type(number)


@pytest.mark.parametrize("text", ["0x7", "4:00:00", "no", "2026-01-15", "007", "12", "2026_01_15", "1.10", "1e-3"])
def test_text_stays_as_written(load, text):
    in_file = load(f"name: {text}\nout: {text}\nenv:\n  A: {text}\nmodel:\n  layout: {text}")
    overridden = load("name: a", *(f"{key}={text}" for key in ("name", "out", "env.A", "model.layout")))
    for config in (in_file, overridden):
        assert [config.name, str(config.out), config.env["A"], config.model.layout] == [text] * 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\n\nname: b", "line 3: duplicate key 'name' (first on line 1)"),
        ("train: {lr: 1}\ntrain: {tokens: 2}", "line 2: duplicate key 'train'"),
        ("train:\n  lr: 1\n  'lr': 2", "line 3: duplicate key 'lr'"),
        ("train.lr: 1\ntrain:\n  lr: 2", "line 3: duplicate key 'train.lr' (first on line 1)"),
        ("train:\n\tlr: 1", "indent with spaces"),
        ("train:\n  lr:\u00a01\n  tokens: 2", "line 2 has a no-break space"),
        ("name: a\ntrain: [1\n", "line 3"),
        ("", "expected lines of the form 'key: value'"),
        ("name: !!python/name:os.getcwd", "line 1: could not determine a constructor"),
        ("\nname: naïve".encode("cp1252"), "line 2: not UTF-8 text"),
        ("nmae: a", "unknown key 'nmae'; did you mean 'name'?"),
        ("train: {tokns: 1}", "unknown key 'train.tokns'; did you mean 'tokens'?"),
        ("model: {Layout: 4x7}", "unknown key 'model.Layout'; did you mean 'layout'?"),
        ("model: {lr: 1}", "unknown key 'model.lr'; did you mean 'train.lr'?"),
        ("train: {xyz: 1}", "choose from compile, lr, milestones, tokens"),
        ("train: {}", "name is missing"),
        ("name: a\ntrain: 3", "train is a section"),
        ("name: a\ntrain.tokens: 1.5", "train.tokens: input should be a valid integer"),
        ("name: a\ntrain.tokens: 20,000", "not '20,000'"),
        ("name: a\ntrain.tokens: 0", "train.tokens: input should be greater than 0"),
        ("name: a\ntrain.lr: 1e999", "train.lr: input should be a finite number"),
        ("name: a\ntrain.lr:", "train.lr: input should be a valid number"),
        ("name: a\ntrain.tokens: true", "train.tokens: takes a value, not true or false"),
        ("name: a\ntrain.milestones: [true]", "train.milestones: takes a value, not true or false"),
        ("name: a\ntrain.milestones: [1, end]", "train.milestones.1: input should be a valid integer"),
        ("name: a\nmodel.noise: true", ".yaml: model.noise: takes a value, not true or false"),
        ("extends: run.yaml", "neither a file nor a built-in config"),
        ("extends: [a, b]", "'extends' takes one file"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(load, content, message):
    with pytest.raises(UserError, match=r"^[^\n]*run\.yaml[^\n]*$") as caught:
        load(content)
    assert message in str(caught.value)


def test_extends_is_relative_to_each_file_and_overrides_come_last(load, tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/first.yaml").write_text("name: first\ntrain: {tokens: 1, lr: 0.1, compile: true}")
    (tmp_path / "bases/second.yaml").write_text("extends: first.yaml\nname: second\ntrain.tokens: 2")
    config = load("extends: bases/second\ntrain: {lr: 0.3}", "name=last")
    assert config == Config(name="last", train=Train(tokens=2, lr=0.3, compile=True))


def test_a_blank_section_keeps_what_it_inherits_and_null_clears(load, tmp_path):
    (tmp_path / "base.yaml").write_text("name: a\ntrain: {lr: 0.1}\nenv: {A: b}\nmodel: {scaling: {factor: 8}}")
    config = load("extends: base\ntrain:\n  # lr: 0.2\nenv: null\nmodel:\n  scaling: null", "train.tokens=5")
    assert (config.train.lr, config.train.tokens, config.env, config.model.scaling) == (0.1, 5, None, None)


def test_a_circle_of_extends_is_refused(load, tmp_path):
    (tmp_path / "other.yaml").write_text("extends: run")
    with pytest.raises(UserError, match="'extends' leads back"):
        load("extends: other")


def test_anchors_and_merge_keys_are_no_duplicates():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, x: 3}", "text") == {"a": {"x": 1, "y": 2}, "b": {"x": 3, "y": 2}}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, text) for text in ("runs/a #1: b", "a=b", "*.parquet", "~/data", "-", "...", "", "1+2x9+1")),
        ("[1, stable]", [1, "stable"]),
        ("{factor: 1e1}", {"factor": 10}),
        ("'true'", "true"),
        ("false", False),
        ("null", None),
    ],
)
def test_override_values(text, value):
    assert parse_overrides([f"key={text}"]) == {"key": value}


def test_the_last_override_wins(load):
    assert load("name: a", "train.lr=1", "train={lr: 2}", "train.lr=3").train.lr == 3


@pytest.mark.parametrize("override", ["train.lr", "=3", "train.milestones=[1"])
def test_a_malformed_override_is_quoted(override):
    with pytest.raises(UserError, match=re.escape(override)):
        parse_overrides([override])


def test_merging_leaves_its_inputs_alone():
    base = {"a": {"b": 1, "c": [1, 2]}}
    assert flatten(merge(base, {"a.c": [3], "d": {"e.f": 4}})) == {"a.b": 1, "a.c": [3], "d.e.f": 4}
    assert base == {"a": {"b": 1, "c": [1, 2]}}


def test_a_dump_reads_back_here_and_in_stock_yaml():
    tree = {"text": ["1e-3", "20_000", "no", "0x7", "4:00:00", "null", "", "é"], "numbers": [1e-8, 1e22, 7], "no": None}
    assert parse_yaml(dump_yaml(tree), "dump") == yaml.safe_load(dump_yaml(tree)) == tree


def test_numbers_that_remember_their_spelling_are_still_numbers():
    numbers = copy.deepcopy(parse_yaml("[1e-3, 20_000]", "text"))
    assert json.dumps(numbers) == str(numbers) == "[0.001, 20000]"
    assert yaml.safe_load(dump_yaml(numbers)) == [0.001, 20_000]


def test_finding_a_config(tmp_path, monkeypatch):
    built_in = tmp_path / "built_in"
    for name in ("qwen/4x7", "llama/4x7", "studies/history"):
        (built_in / name).parent.mkdir(parents=True)
        (built_in / f"{name}.yaml").touch()
    monkeypatch.chdir(tmp_path)
    assert find_config("qwen/4x7", built_in=built_in) == built_in / "qwen/4x7.yaml"
    assert find_config("history", built_in=built_in) == built_in / "studies/history.yaml"
    with pytest.raises(UserError, match="choose from llama/4x7, qwen/4x7"):
        find_config("4x7", built_in=built_in)
    with pytest.raises(UserError, match="did you mean 'qwen/4x7'"):
        find_config("qwn/4x7", built_in=built_in)

    Path("history.yaml").touch()
    assert find_config("history", built_in=built_in) == Path("history.yaml")
    # A file may extend the built-in config of its own name.
    assert find_config("history", beside=Path("history.yaml"), built_in=built_in) == built_in / "studies/history.yaml"
