"""Absurd input gets one short line. benchmarks/growth.py times these refusals."""

import pytest

from looped_common import limits
from looped_common.errors import UserError
from looped_common.settings import parse_numbers
from looped_common.yaml_files import parse_yaml
from pipeline.model.config import _LARGEST
from pipeline.runtime.provenance import SOURCE
from tests.commands import refusal


def doubling(template):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {template.replace('@', f'*a{n}')}\n" for n in range(40))


ABSURD_FILES = {
    "aliases in lists": (doubling("[@, @, @]"), "200,000 values"),
    "aliases in sections": (doubling("{x: @, y: @, z: @}"), "200,000 values"),
    "merged aliases": (doubling("{<<: [@, @, @]}"), "200,000 values"),
    "an alias inside itself": ("train: &a {seed: *a}", "inside the value that it names"),
    "nested lists": ("train: " + "[" * 5000 + "]" * 5000, "50 levels"),
    "nested sections": ("".join(" " * depth + "a:\n" for depth in range(1500)), "50 levels"),
    "nested aliases": ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(5000)), "50 levels"),
    "a dotted key": ("? " + "a." * 5000 + "a\n: 1", "limit of 50"),
    "digits": ("train: {seed: " + "9" * 5000 + "}", "100 digits"),
    "bytes": ("#" * 3_000_000, "limit of 2,000,000"),
}


@pytest.mark.parametrize("case", ABSURD_FILES)
def test_an_absurd_file(capsys, tmp_path, case):
    text, expected = ABSURD_FILES[case]
    (tmp_path / "run.yaml").write_text(text)
    line = refusal(capsys, "train", tmp_path / "run.yaml")
    assert expected in line and len(line) < 300


@pytest.mark.parametrize("argument", ["train.seed=" + "9" * 5000, "train=" + "[" * 5000, "--nproc=5000"], ids=len)
def test_an_absurd_argument(capsys, argument):
    line = refusal(capsys, "train", "qwen/4x7", argument)
    assert "over the limit" in line and len(line) < 300


@pytest.mark.parametrize(
    ("setting", "limit"),
    [
        ("train.global_batch=1e12", "10000000"),
        ("train.timeout_minutes=1e20", "1000000"),
        ("train.steps=1e15", "1000000000000"),
        ("train.flops=1e60", "1000000000000"),
        *((f"model.{key}=1e20", "") for key in ("hidden_size", "vocab_size")),
        *((f"model.{key}={10**20}", str(most)) for key, most in _LARGEST.items()),
    ],
)
def test_an_absurd_setting(capsys, setting, limit):
    line = refusal(capsys, "plan", "qwen/4x7", setting)
    assert setting.partition("=")[0] in line and limit in line.replace(",", "") and len(line) < 300


def test_a_long_chain_of_extends(capsys, tmp_path):
    for number in range(60):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    assert "limit of 50" in refusal(capsys, "train", tmp_path / "0.yaml")


def test_a_long_list_of_numbers():
    with pytest.raises(UserError, match="limit of 100,000"):
        parse_numbers(",".join(["1-99999"] * 10_000), "--loops")


def test_ordinary_aliases_work():
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: [*a]}", "") == {"a": {"x": 1}, "b": {"x": 1, "y": [{"x": 1}]}}


def test_the_docs_list_every_limit():
    page = (SOURCE / "docs/limits.md").read_text()
    every = {name: value for name, value in vars(limits).items() if name.isupper()} | _LARGEST
    assert [name for name, value in every.items() if f"| {value:,} |" not in page] == []
