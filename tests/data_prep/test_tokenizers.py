"""Loading tokenizers, and when the fast one may be trusted."""

import json
import random

import gigatoken
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from data_prep import finish, load_tokenizer, prepare, prepare_part, tokenizer_hash
from data_prep.encoders import reference_ids
from looped_common.errors import UserError
from tests.data_prep.helpers import EOS, assert_holds, make_texts, shard_bytes, write_jsonl

LLAMA = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def styled(bpe, style):
    """The small BPE with the pipeline of a real family, or a model of another kind."""
    tokenizer = Tokenizer.from_file(str(bpe))
    if style in ("llama", "qwen"):
        split = pre_tokenizers.Split(Regex(LLAMA if style == "llama" else LLAMA.replace("{1,3}", "")), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        tokenizer.model.ignore_merges = style == "llama"
    if style == "qwen":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_special_tokens(["<|im_end|>"])
        tokenizer.add_tokens(["<think>"])
    if style == "prefix":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    if style == "sentencepiece":  # a prefix, and no pre-tokenizer, so that merges cross spaces
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>", EOS], show_progress=False)
        tokenizer.train_from_iterator(make_texts(100), trainer)
    return tokenizer


def save(tokenizer, folder):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def test_truncation_padding_and_bos_are_switched_off(recipe, bpe, texts, tmp_path):
    tokenizer = Tokenizer.from_file(str(bpe))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=500)
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{EOS} $A", special_tokens=[(EOS, 0)])
    tokenizer.model.dropout = 0.5
    path = save(tokenizer, tmp_path / "dressed")
    made = recipe(tokenizer=path.parent)
    manifest = prepare(made)
    assert_holds(made.out, bpe, texts)
    assert manifest.tokenizer_hash == tokenizer_hash(bpe) == tokenizer_hash(path) == tokenizer_hash(made.out)
    plain = Tokenizer.from_file(str(bpe)).encode(texts[0]).ids
    assert load_tokenizer(path).encode(texts[0]).ids == plain
    assert Tokenizer.from_file(str(made.out / "tokenizer.json")).encode(texts[0]).ids == plain
    assert manifest.eos_id not in load_tokenizer(path).encode(f"a{EOS}b").ids


def test_hash_follows_meaning(bpe, tmp_path):
    content, path = json.loads(bpe.read_text()), tmp_path / "tokenizer.json"
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    path.write_text(json.dumps(content, sort_keys=True, indent=3), encoding="utf-16")
    assert tokenizer_hash(path) == tokenizer_hash(bpe)
    content["model"]["merges"].pop()
    path.write_text(json.dumps(content))
    assert tokenizer_hash(path) != tokenizer_hash(bpe)


def test_separator_is_inferred_only_when_unambiguous(recipe, bpe, tmp_path):
    tokenizer = Tokenizer.from_file(str(bpe))
    tokenizer.add_special_tokens(["</s>"])
    path = save(tokenizer, tmp_path / "two")
    with pytest.raises(UserError, match=r"cannot tell.*--eos-token.*</s>"):
        prepare(recipe(tokenizer=path))
    with pytest.raises(UserError, match="has no token '<eod>'"):
        prepare(recipe(tokenizer=path, eos_token="<eod>"))
    path.with_name("tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    assert prepare(recipe(tokenizer=path)).eos_id == tokenizer.token_to_id("</s>")
    assert prepare(recipe("named", tokenizer=path, eos_token=EOS)).eos_id == tokenizer.token_to_id(EOS)


def test_separator_stays_text_even_if_not_marked_special(recipe, bpe, tmp_path):
    tokenizer = Tokenizer.from_file(str(bpe))
    tokenizer.add_tokens(["<eod>"])
    corpus = write_jsonl(tmp_path / "one.jsonl", ["before<eod>after"])
    made = recipe(
        input=[corpus], tokenizer=save(tokenizer, tmp_path / "t"), eos_token="<eod>", seq_len=2, val_fraction=0
    )
    assert prepare(made).train.tokens == len(Tokenizer.from_file(str(bpe)).encode("before<eod>after").ids) + 1


@pytest.mark.parametrize(("name", "message"), [("missing.json", "no such file"), ("corpus.jsonl", "not a tokenizer")])
def test_bad_tokenizer(recipe, tmp_path, name, message):
    with pytest.raises(UserError, match=f"{name}: {message}"):
        prepare(recipe(tokenizer=tmp_path / name))


@pytest.mark.parametrize("style", ["gpt2", "llama", "qwen"])
def test_fast_path_on_awkward_text(recipe, bpe, tmp_path, style):
    rng = random.Random(0)
    # On the last four, which are recent in Unicode, gigatoken and tokenizers disagree.
    parts = [*" \n\r\t\xa0\u2028aZé1٣'.日🙂\u0323\0", "'s", "'LL", "e\u0301", EOS, "<|im_end|>", "<think>", "again"]
    rare = [*"\u088f\U00010940\u0897\u1ac1"]
    texts = ["".join(rng.choices(parts, k=30)) for _ in range(300)] + [f"a{c}'s {c}\u0323" for c in rare]
    path = save(styled(bpe, style), tmp_path / style)
    made = recipe(
        input=[write_jsonl(tmp_path / "awkward.jsonl", [*texts, "end " * 40])], tokenizer=path, val_fraction=0
    )
    assert prepare(made).encoder.name == "gigatoken"
    assert_holds(made.out, path, [*texts, "end " * 40])


@pytest.mark.parametrize("style", ["prefix", "sentencepiece"])
def test_empty_document_gets_no_prefix(recipe, bpe, tmp_path, texts, style):
    path, texts = save(styled(bpe, style), tmp_path / style), [*texts[:9], "", None, *texts[9:]]
    made = recipe(input=[write_jsonl(tmp_path / "gaps.jsonl", texts)], tokenizer=path)
    prepare(made)
    assert_holds(made.out, path, texts)


def test_refused_tokenizer_falls_back_and_says_why(recipe, bpe, tmp_path, texts, capsys):
    tokenizer = Tokenizer.from_file(str(bpe))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    made = recipe(tokenizer=save(tokenizer, tmp_path / "digits"))
    encoder = prepare(made).encoder
    assert encoder.name == "tokenizers" and "gigatoken" in encoder.reason and encoder.reason in capsys.readouterr().err
    assert_holds(made.out, made.tokenizer, texts)


def make_gigatoken_err(monkeypatch, is_affected):
    encode = gigatoken.Tokenizer.encode

    def faulty(self, text):
        content = text.encode() if isinstance(text, str) else text
        return encode(self, text)[1:] if is_affected(content) else encode(self, text)

    monkeypatch.setattr(gigatoken.Tokenizer, "encode", faulty)


def test_disagreement_on_a_probe_falls_back(recipe, bpe, texts, monkeypatch):
    make_gigatoken_err(monkeypatch, lambda content: "日本語".encode() in content)
    assert "on the probe" in prepare(recipe()).encoder.reason
    assert_holds(recipe().out, bpe, texts)


@pytest.mark.parametrize("in_parts", [False, True])
def test_late_disagreement_redoes_the_earlier_tasks(recipe, tmp_path, monkeypatch, capsys, in_parts):
    # One wrong document hides among many in the first file; the second file is wrong throughout.
    files = [
        write_jsonl(tmp_path / "a.jsonl", [*make_texts(99), "Note 1.x"]),
        write_jsonl(tmp_path / "b.jsonl", make_texts(50, 1)),
    ]
    right, made = recipe("right", input=files), recipe(input=files)
    prepare(right)
    make_gigatoken_err(monkeypatch, lambda content: content.startswith(b"Note 1."))
    if in_parts:
        prepare_part(made, 0, 1, workers=1)
    manifest = (finish if in_parts else prepare)(made, workers=1)
    assert manifest.encoder.name == "tokenizers" and "on the document" in manifest.encoder.reason
    assert manifest.encoder.reason in capsys.readouterr().err
    assert shard_bytes(made.out) == shard_bytes(right.out)


@pytest.mark.parametrize("style", ["gpt2", "llama", "qwen", "prefix", "sentencepiece"])
def test_long_document_in_stretches_equals_the_whole(bpe, monkeypatch, style):
    monkeypatch.setattr("data_prep.encoders._CHUNK_CHARACTERS", 700)
    monkeypatch.setattr("data_prep.encoders._CONTEXT", 200)
    rng = random.Random(1)
    fillers = [" ", "  ", "\n\n ", ".\n", "'s ", "7" * 1501, " " * 900, "a" * 1000, "日本語。" * 200, "e\u0301" * 400]
    text = "".join(text + rng.choice(fillers) for text in make_texts(80))
    tokenizer = styled(bpe, style)
    assert reference_ids(tokenizer, text).tolist() == tokenizer.encode(text).ids
