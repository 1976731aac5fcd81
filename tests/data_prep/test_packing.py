"""The shards hold exactly the ids that `tokenizers` gives."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from data_prep import Recipe, ShardReader, prepare, read_manifest, verify
from data_prep.inputs import seeded_order
from looped_common.errors import UserError
from looped_common.settings import find_config, read_tree
from tests.data_prep.helpers import (
    EOS,
    SEQ_LEN,
    all_bytes,
    assert_holds,
    make_texts,
    oracle_ids,
    read_with_tarfile,
    write_jsonl,
)


@pytest.mark.parametrize(("encoder", "ran"), [("auto", "gigatoken"), ("tokenizers", "tokenizers")])
def test_shards_hold_every_document(recipe, bpe, texts, encoder, ran):
    made = recipe(encoder=encoder)
    manifest = prepare(made, workers=2)
    assert manifest.encoder.name == ran
    assert len(manifest.train.shards) > 2 and manifest.sequences("val") > 0
    assert_holds(made.out, bpe, texts)
    assert read_manifest(made.out) == manifest
    assert {path.name for path in made.out.iterdir()} == {"manifest.json", "tokenizer.json", "train", "val"}


@pytest.mark.parametrize("tokens", [None, 3000])
def test_folder_does_not_depend_on_workers_or_tasks(recipe, tokens):
    ways = {"a": (1, 10**9), "b": (2, 3000), "c": (3, 20_000)}
    for name, (workers, task_bytes) in ways.items():
        prepare(recipe(name, task_bytes=task_bytes, tokens=tokens), workers)
    assert all_bytes(recipe("a").out) == all_bytes(recipe("b").out) == all_bytes(recipe("c").out)


def test_fingerprint_follows_content_and_not_paths(recipe, corpus, texts, tmp_path):
    first = prepare(recipe("a")).fingerprint
    assert prepare(recipe("b", input=[shutil.copy(corpus, tmp_path / "copy.jsonl")])).fingerprint == first
    assert prepare(recipe("c", input=[write_jsonl(tmp_path / "other.jsonl", texts[::-1])])).fingerprint != first


def test_duplicates_never_straddle_the_splits(recipe, tmp_path, texts, bpe):
    files = [write_jsonl(tmp_path / "a.jsonl", texts), write_jsonl(tmp_path / "b.jsonl", texts[::-1])]
    made = recipe(input=files, val_fraction=0.3)
    manifest = prepare(made)
    sides = []
    for split in ("train", "val"):
        text = Tokenizer.from_file(str(bpe)).decode(np.ravel(read_with_tarfile(made.out, split)).tolist(), False)
        sides.append(set(text.split(EOS)[:-1]))
    assert not sides[0] & sides[1]
    assert sides[0] | sides[1] == set(texts)
    assert manifest.documents.val == 2 * len(sides[1]) == pytest.approx(120, abs=40)


def test_ids_above_65535_survive(recipe, tmp_path):
    tokenizer = Tokenizer(
        models.WordLevel({f"w{id_}": id_ for id_ in (0, 65_535, 65_536, 151_000)} | {EOS: 151_935}, "w0")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "words.json"))
    corpus = write_jsonl(tmp_path / "words.jsonl", ["w65535 w65536 w151000"] * 3)
    made = recipe(input=[corpus], tokenizer=tmp_path / "words.json", seq_len=4, val_fraction=0)
    assert prepare(made).vocab_size == 151_936
    assert read_with_tarfile(made.out, "train") == [[65_535, 65_536, 151_000, 151_935]] * 3
    assert ShardReader(made.out, "train").read([2]).tolist() == [[65_535, 65_536, 151_000, 151_935]]


def test_budget_stops_at_the_document_that_meets_it(recipe, bpe, texts):
    made = recipe(tokens=1000, val_fraction=0)
    manifest = prepare(made)
    totals = np.cumsum([len(ids) for ids in oracle_ids(bpe, texts)])
    assert_holds(made.out, bpe, texts[: int(np.argmax(totals >= 1024)) + 1])
    assert manifest.sequences("train") * SEQ_LEN >= 1000


def test_budget_leaves_later_files_unopened(recipe, tmp_path):
    names = [str(write_jsonl(tmp_path / f"crawl{n % 3}" / f"{n}.jsonl", make_texts(60, seed=n))) for n in range(9)]
    order = seeded_order(sorted(names), seed=7)
    for name in order[2:]:
        with open(name, "w") as file:  # noqa: PTH123
            file.write("{ not JSON")
    manifest = prepare(recipe(input=[f"{tmp_path}/crawl*/*.jsonl"], tokens=3500, seed=7))
    assert [file.name for file in manifest.source.files] == order[:2]


def test_seeded_order_spreads_over_crawls():
    names = [f"data/crawl-{crawl}/{file}.parquet" for crawl in range(10) for file in range(20)]
    order = seeded_order(names, 0)
    assert sorted(order) == sorted(names)
    assert len({name.split("/")[1] for name in order[:10]}) == 10
    assert order != seeded_order(names, 1)
    assert [f"/moved/{name}" for name in order] == seeded_order([f"/moved/{name}" for name in names], 0)


def test_budget_is_met_although_the_estimate_was_too_high(recipe, tmp_path, texts):
    # The first piece of each file is all text, and the rest nearly none.
    for n in range(6):
        write_jsonl(tmp_path / "thin" / f"{n}.jsonl", [*make_texts(20, seed=n), *[""] * 2000])
    manifest = prepare(recipe(input=[tmp_path / "thin"], tokens=3000, task_bytes=4000))
    assert manifest.sequences("train") * SEQ_LEN >= 3000
    assert 2 < len(manifest.source.files) < 6


def test_shortages_are_warned_of(recipe, capsys):
    manifest = prepare(recipe(tokens=10**9, val_fraction=1e-9))
    assert manifest.sequences("val") == len(ShardReader(recipe().out, "val")) == 0
    warnings = capsys.readouterr().err
    assert "short of the budget of 1,000,000,000" in warnings and "raise --val-fraction" in warnings


def test_too_little_text_is_an_error_that_leaves_nothing(recipe):
    with pytest.raises(UserError, match="too few for one sequence of 1000000"):
        prepare(recipe(seq_len=10**6))
    assert not recipe().out.exists()


def test_a_20_mb_document(recipe, bpe, tmp_path):
    sentence = " the loop reads its own state again, and again."
    repeats = 20_000_000 // len(sentence) + 1
    made = recipe(input=[write_jsonl(tmp_path / "big.jsonl", [sentence * repeats])], val_fraction=0, seq_len=2048)
    made = made.model_copy(update={"shard_bytes": 10**7})
    manifest = prepare(made)
    expected = np.tile(oracle_ids(bpe, [sentence])[0][:-1], repeats)
    assert manifest.train.tokens == len(expected) + 1
    reader = ShardReader(made.out, "train")
    assert np.array_equal(reader.read(range(len(reader))).ravel(), expected[: len(reader) * 2048])


@pytest.mark.parametrize(("family", "tokens", "eos"), [("llama", 20.15e9, "<|end_of_text|>"), ("qwen", 12e9, EOS)])
def test_built_in_recipes_cover_a_whole_run(family, tokens, eos):
    made = Recipe(**read_tree(find_config(f"data/fineweb-edu-{family}")))
    steps = np.ceil(tokens / (1280 * 2047))
    assert made.tokens >= steps * 1280 * 2048
    assert (made.eos_token, made.seq_len, str(made.out)) == (eos, 2048, f"data/fineweb-edu-{family}")


@pytest.mark.parametrize(
    ("name", "encoder", "every"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "tokenizers", 100),
        ("openai-community/gpt2", "gigatoken", 100),
        # Only this encoder is another library than the oracle, so only it could differ on a rare text.
        pytest.param("openai-community/gpt2", "gigatoken", 1, marks=pytest.mark.slow),
    ],
)
def test_real_corpus_and_tokenizers(real_data, tmp_path, name, encoder, every):
    import webdataset
    from huggingface_hub import hf_hub_download

    files = sorted((real_data / "corpus").glob("*.parquet"))
    if every > 1:  # the oracle needs half a minute for the whole corpus
        table = pq.read_table(files)
        pq.write_table(table.take(list(range(0, len(table), every))), tmp_path / "some.parquet")
        files = [tmp_path / "some.parquet"]
    manifest = prepare(Recipe(input=files, tokenizer=name, out=tmp_path / "out"))
    assert manifest.encoder.name == encoder
    texts = [text for file in files for text in pq.read_table(file)["text"].to_pylist()]
    assert_holds(tmp_path / "out", hf_hub_download(name, "tokenizer.json"), texts)
    assert verify(tmp_path / "out").manifest == manifest
    shards = webdataset.WebDataset(sorted(map(str, tmp_path.glob("out/train/*.tar"))), shardshuffle=False)
    assert [sample["npy"].tolist() for sample in shards.decode()] == read_with_tarfile(tmp_path / "out", "train")
