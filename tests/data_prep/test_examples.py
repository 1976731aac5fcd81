"""Answers only, and ready-made ids."""

import csv
import json

import numpy as np
import pytest

from data_prep import IGNORE, ShardReader, finish, prepare, prepare_part, verify
from looped_common.errors import UserError
from tests.data_prep.helpers import EOS, all_bytes, make_texts, oracle_ids, parquet_bytes, shard_bytes

PAIRS = [(q[:30], a[:50]) for q, a in zip(make_texts(150, 1), make_texts(150, 2), strict=True)]
PAIRS += [("", "no prompt"), (f"spelled {EOS}", f"{EOS} too"), ("no answer", ""), ("long " * 99, "yes")]
ANSWERS = {"prompt_column": "q", "text_column": "a", "seq_len": 128, "task_bytes": 2000, "shard_bytes": 20_000}


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def pairs(tmp_path):
    return write_records(tmp_path / "pairs.jsonl", [{"a": a, "q": q} for q, a in PAIRS])


def examples_in(folder, split):
    """(inputs, labels) of each example, and nothing of the padding."""
    reader, found = ShardReader(folder, split), []
    for inputs, labels, documents in zip(*reader.samples(range(len(reader))), strict=True):
        assert documents[0] == 0 and set(np.diff(documents)) <= {0, 1}
        for own in (documents == number for number in range(documents[-1] + 1)):
            if (labels[own] != IGNORE).any():
                found.append((inputs[own].tolist(), labels[own].tolist()))
            else:
                assert own[-1] and (inputs[own] == reader.manifest.eos_id).all()
    return found


def test_only_answers_are_targets_and_examples_stay_whole(recipe, bpe, pairs, capsys):
    made = recipe(input=pairs, **ANSWERS)
    manifest = prepare(made, workers=1)
    expected = []
    for question, answer in PAIRS[:-2]:
        prompt, reply = oracle_ids(bpe, [question])[0][:-1] if question else [], oracle_ids(bpe, [answer])[0]
        expected.append((prompt + reply, ([IGNORE] * len(prompt) + reply + [IGNORE])[1:]))
    train, val = examples_in(made.out, "train"), examples_in(made.out, "val")
    assert val and [each for each in expected if each not in val] == train and len(train + val) == len(expected)
    assert (manifest.documents.too_long, manifest.documents.empty, manifest.format_version) == (1, 1, 2)
    assert "1 of 154 examples are left out" in capsys.readouterr().err
    assert manifest.train.tokens == sum(len(inputs) for inputs, _ in train) > 0.7 * 128 * manifest.train.sequences
    assert sum(shard.targets for shard in manifest.train.shards) == sum(x != IGNORE for _, y in train for x in y)
    assert verify(made.out, workers=1).manifest == manifest and manifest.has_labels
    with pytest.raises(UserError, match=r"different recipe.*prompt_column q"):
        prepare(made.model_copy(update={"prompt_column": None}))


def test_stock_webdataset_reads_samples_with_labels(recipe, pairs):
    import webdataset

    made = recipe(input=pairs, **ANSWERS)
    prepare(made, workers=1)
    urls, reader = sorted(map(str, made.out.glob("train/*.tar"))), ShardReader(made.out, "train")
    stock = np.array([sample["npy"] for sample in webdataset.WebDataset(urls, shardshuffle=False).decode()])
    assert len(urls) > 1 and np.array_equal(stock.swapaxes(0, 1), reader.samples(range(len(reader))))
    assert np.array_equal(stock[:, 0], reader.read(range(len(reader))))


@pytest.mark.parametrize("tokens", [None, 3000])
def test_examples_do_not_depend_on_tasks_parts_or_format(recipe, pairs, tmp_path, tokens):
    keys = ANSWERS | {"tokens": tokens}
    whole = recipe("whole", input=pairs, **keys | {"task_bytes": 10**8, "encoder": "tokenizers"})
    assert (prepare(whole, workers=1).train.tokens < 3200) == bool(tokens)
    questions, answers = zip(*PAIRS, strict=True)
    (tmp_path / "a.parquet").write_bytes(parquet_bytes({"a": answers, "q": questions}, row_group_size=20))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Q", "A"), *PAIRS])
    for name in ("a.parquet", "a.csv"):
        made = recipe(f"from {name}", input=tmp_path / name, **keys)
        for part in range(2):
            prepare_part(made, part, 2, workers=1)
        finish(made, workers=1)
        assert shard_bytes(made.out) == shard_bytes(whole.out)


def test_plain_samples_predict_the_next_token(recipe):
    manifest = prepare(recipe(), workers=1)
    reader = ShardReader(recipe().out, "train")
    for inputs, labels, documents in zip(*(each.tolist() for each in reader.samples(range(40))), strict=True):
        assert labels == [*inputs[1:], IGNORE]
        assert documents == [inputs[:at].count(manifest.eos_id) for at in range(len(inputs))]
    assert manifest.format_version == 1 and b"has_labels" not in all_bytes(recipe().out)["manifest.json"]


def test_ready_made_ids_pack_like_their_text(recipe, bpe, texts, tmp_path):
    prepare(recipe("text", val_fraction=0), workers=1)
    ids = [each[: len(each) - at % 2] for at, each in enumerate(oracle_ids(bpe, texts))]  # with a separator, or without
    (tmp_path / "ids.parquet").write_bytes(parquet_bytes({"input_ids": [*ids, [], None]}))
    made = recipe(input=tmp_path / "ids.parquet", ids_column="input_ids", val_fraction=0)
    assert prepare(made, workers=1).documents.empty == 2
    assert shard_bytes(made.out) == shard_bytes(recipe("text").out)
    verify(made.out, workers=1)


def test_ids_take_no_loss_where_their_labels_or_masks_say_so(recipe, tmp_path):
    rows = [
        {
            "input_ids": [5, 6, 7, 0, 0, 0],
            "labels": [-100, -100, 7, 0, -100, -100],
            "attention_mask": [1, 1, 1, 1, 0, 0],
        },
        {"input_ids": [9, 9, 5, 6], "labels": [9, 9, 5, 6], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": [5, 6, 7, 8, 0, 0], "labels": [-100, 6, -100, 8, 0, -100], "attention_mask": None},
        {"input_ids": [5] * 8, "labels": [-100] * 7 + [5], "attention_mask": None},
        {"input_ids": [5, 6], "labels": [-100, -100], "attention_mask": [1, 1]},
    ]
    (tmp_path / "ids.parquet").write_bytes(parquet_bytes({key: [row[key] for row in rows] for key in rows[0]}))
    for source in (tmp_path / "ids.parquet", write_records(tmp_path / "ids.jsonl", rows)):
        made = recipe(source.suffix, input=source, ids_column="input_ids", seq_len=8, val_fraction=0)
        assert prepare(made, workers=1).documents.empty == 1
        assert examples_in(made.out, "train") == [
            ([5, 6, 7, 0], [IGNORE, 7, 0, IGNORE]),
            ([5, 6, 0], [6, IGNORE, IGNORE]),
            ([5, 6, 7, 8, 0], [6, IGNORE, 8, 0, IGNORE]),
            ([5] * 8, [IGNORE] * 6 + [5, IGNORE]),
        ]
        verify(made.out, workers=1)


def test_ids_with_only_padding_to_leave_out_pack_as_plain_text(recipe, tmp_path):
    row = {"ids": [9, 5, 6, 7, 9], "attention_mask": [0, 1, 1, 1, 0], "labels": [-100, 5, 6, 7, -100]}
    made = recipe(input=write_records(tmp_path / "ids.jsonl", [row] * 2), ids_column="ids", seq_len=8, val_fraction=0)
    assert not prepare(made, workers=1).has_labels
    assert ShardReader(made.out, "train").read([0]).tolist() == [[5, 6, 7, 0] * 2]


def test_labels_that_begin_late_in_the_input_are_not_lost(recipe, tmp_path):
    rows = [{"ids": [5, 6, 7], "labels": [5, 6, 7]}] * 5000 + [{"ids": [5, 6, 7], "labels": [5, -100, 7]}]
    keys = {"input": write_records(tmp_path / "ids.jsonl", rows), "ids_column": "ids", "val_fraction": 0}
    with pytest.raises(UserError, match="set labels_column"):
        prepare(recipe("refused", **keys), workers=1)
    prepare(made := recipe(labels_column="labels", **keys), workers=1)
    assert examples_in(made.out, "train")[-1] == ([5, 6, 7, 0], [IGNORE, 7, IGNORE, IGNORE])


@pytest.mark.parametrize(
    ("keys", "record", "message"),
    [
        ({"prompt_column": "q"}, {"text": "a"}, "line 1: no column 'q'.*prompt_column=NAME"),
        ({"prompt_column": "q"}, {"q": ["a"], "text": "b"}, "line 1: 'q' holds .*not a list of"),
        ({"prompt_column": "q"}, {"q": "a " * 99, "text": "b"}, "no training example: 1 are longer than 32"),
        ({"ids_column": "ids"}, {"ids": [1, 2.5]}, "line 1: .*not a list of token ids"),
        ({"ids_column": "ids"}, {"ids": [1, 70_000]}, "odd.jsonl: .* the id 70000, and the tokenizer's are 0 to 449"),
        ({"ids_column": "ids"}, {"ids": [1, -100]}, "the id -100"),
        ({"ids_column": "ids"}, {"ids": [1, 2], "labels": [2, -100]}, "line 1: .*do not shift them"),
        ({"ids_column": "ids"}, {"ids": [1, 2], "attention_mask": [1]}, "line 1: 'attention_mask' has 1 entries"),
    ],
)
def test_bad_records(recipe, tmp_path, keys, record, message):
    with pytest.raises(UserError, match=message):
        prepare(recipe(input=write_records(tmp_path / "odd.jsonl", [record]), **keys), workers=1)
