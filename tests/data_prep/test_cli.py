import subprocess
import sys

import pytest
from tokenizers import Tokenizer
from typer.testing import CliRunner

from data_prep import read_manifest
from looped_common.errors import UserError
from pipeline.cli.data import app
from tests.data_prep.helpers import assert_holds


def run(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False).stdout


def test_whole_command_never_imports_torch(corpus, bpe, texts, tmp_path):
    # Fails on any attempt, in the workers too.
    code = "import sys; sys.modules['torch'] = None; from pipeline.cli.main import main; main()"
    options = ["--input", corpus, "--tokenizer", bpe, "--out", tmp_path / "my data", "--seq-len", "16"]
    done = subprocess.run([sys.executable, "-c", code, "data", "prepare", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "tokens/s" in done.stderr and "left" in done.stderr and "200 kept" in done.stdout
    assert_holds(tmp_path / "my data", bpe, texts)


def test_recipe_file_with_overrides_in_slurm_steps(corpus, bpe, tmp_path):
    recipe, out = tmp_path / "recipe.yaml", tmp_path / "out"
    recipe.write_text(f"extends: data/fineweb-edu-qwen\ntokenizer: {bpe}\nseq_len: 64\n", encoding="utf-8-sig")
    words = [recipe, "tokens=2e3", "task_bytes=4_000", "--input", corpus, "--out", out, "--seq-len", 16]
    run("fetch", *words)
    for part in ("1/2", "0/2"):
        run("prepare", *words, "--part", part, "--workers", 1)
    run("prepare", *words, "--finish")
    manifest = read_manifest(out)
    assert manifest.seq_len == 16 and 2000 <= manifest.sequences("train") * 16 < 2300
    report = run("verify", out)
    assert manifest.fingerprint in report and "Note 0.0" in report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--part", "2/2"], "parts count from 0"),
        (["--part", "first"], "takes I/N"),
        (["--part", "0/2", "--finish"], "separate steps"),
        (["seq_length=8"], "did you mean 'seq_len'"),
        (["--val-fraction", "1.5"], "val_fraction"),
        (["--seq-len", "0"], "seq_len"),
        (["dataset=lab/web"], "not both"),
        (["CORPUS"], "quote the glob"),
    ],
)
def test_bad_arguments(corpus, bpe, tmp_path, words, message):
    words = [corpus if word == "CORPUS" else word for word in words]
    with pytest.raises(UserError, match=message):
        run("prepare", "--input", corpus, "--tokenizer", bpe, "--out", tmp_path / "out", *words)
    assert not (tmp_path / "out").exists()


def test_a_small_tokenizer_packs_any_text_and_is_never_overwritten(corpus, texts, tmp_path):
    path = tmp_path / "new" / "tokenizer.json"
    run("tokenizer", "--input", corpus, "--vocab-size", 300, "--out", path)
    tokenizer, unseen = Tokenizer.from_file(str(path)), "日本語 🇳🇴"
    assert tokenizer.get_vocab_size() == 300 and tokenizer.decode(tokenizer.encode(unseen).ids) == unseen
    run("prepare", "--input", corpus, "--tokenizer", path, "--out", tmp_path / "out", "--seq-len", 16)
    assert_holds(tmp_path / "out", path, texts)
    with pytest.raises(UserError, match="exists"):
        run("tokenizer", "--input", corpus, "--out", path)


def test_missing_options_are_listed(corpus):
    with pytest.raises(UserError, match="--tokenizer and --out"):
        run("prepare", "--input", corpus)
