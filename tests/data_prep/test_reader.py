"""Reading shards, and refusing damaged ones."""

import json
import os
import random
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from data_prep import Recipe, ShardReader, prepare, read_manifest, verify
from looped_common.errors import UserError
from tests.data_prep.helpers import SEQ_LEN, read_with_tarfile, write_jsonl

SECOND = "train/train-000001.tar"


@pytest.fixture(scope="module")
def original(tmp_path_factory, texts, bpe):
    root = tmp_path_factory.mktemp("original")
    keys = {"seq_len": SEQ_LEN, "val_fraction": 0.2, "shard_bytes": 64_000}
    prepare(Recipe(input=write_jsonl(root / "corpus.jsonl", texts), tokenizer=bpe, out=root / "out", **keys), workers=1)
    return root / "out"


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "out")


def read_all(folder):
    reader = ShardReader(folder, "train")
    return reader.read(range(len(reader)))


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def test_random_access_matches_the_tar_files(folder):
    expected, reader = np.array(read_with_tarfile(folder, "train")), ShardReader(folder, "train")
    indices = np.random.default_rng(0).integers(len(expected), size=500)
    open_files = len(list(Path("/dev/fd").iterdir()))
    found = reader.read(indices)
    assert len(list(Path("/dev/fd").iterdir())) <= open_files
    assert len(reader) == len(expected) and found.dtype == np.int64
    assert np.array_equal(found, expected[indices])
    assert reader.read([]).shape == (0, SEQ_LEN)
    for outside in (-1, len(reader)):
        with pytest.raises(IndexError):
            reader.read([outside])


def test_no_read_waits_for_another(folder, monkeypatch):
    expected, all_have_begun, pread = read_all(folder), threading.Barrier(32, timeout=60), os.pread
    reader, wanted = ShardReader(folder, "train"), random.Random(0).sample(range(4, len(expected), 2), 31)
    wanted += [1, 0]  # neighbours share a read
    monkeypatch.setattr(os, "pread", lambda *arguments: (all_have_begun.wait(), pread(*arguments))[1])
    assert np.array_equal(reader.read(wanted), expected[wanted])


def test_stock_webdataset_reads_the_shards(folder):
    import webdataset

    urls = sorted(map(str, folder.glob("train/*.tar")))
    samples = list(webdataset.WebDataset(urls, shardshuffle=False).decode())
    assert {key for sample in samples for key in sample if not key.startswith("__")} == {"npy"}
    assert [int(sample["__key__"]) for sample in samples] == list(range(len(samples)))
    assert np.array_equal([sample["npy"] for sample in samples], read_all(folder))


@pytest.mark.parametrize("seq_len", [188, 189, 192, 193])
def test_lengths_that_leave_tar_little_or_no_padding(recipe, seq_len):
    made = recipe(seq_len=seq_len)
    prepare(made)
    assert read_all(made.out).tolist() == read_with_tarfile(made.out, "train")
    assert (
        subprocess.run(["tar", "tf", made.out / "train/train-000000.tar"], capture_output=True, check=True).stderr
        == b""
    )


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 5000)])
def test_missing_or_truncated_shard_is_named_on_opening(folder, damage):
    reader = ShardReader(folder, "train")
    damage(folder / SECOND)
    for attempt in (
        lambda: ShardReader(folder, "train"),
        lambda: reader.read(range(len(reader))),
        lambda: verify(folder),
    ):
        with pytest.raises(UserError, match=SECOND):
            attempt()


def test_any_flipped_bit_in_a_sample_is_caught(folder):
    path = folder / SECOND
    for offset in random.Random(0).sample(range(path.stat().st_size - 1024), 60):
        flip(path, offset)
        with pytest.raises(UserError, match=SECOND):
            read_all(folder)
        flip(path, offset)
    assert len(read_all(folder))


def test_swapped_shards_and_swapped_samples_are_caught(folder):
    first, second = folder / "train/train-000000.tar", folder / SECOND
    one, two = first.read_bytes(), second.read_bytes()
    assert len(one) == len(two)
    for content in (one, two[1024:2048] + two[:1024] + two[2048:]):
        second.write_bytes(content)
        with pytest.raises(UserError, match=SECOND):
            read_all(folder)


def test_shard_from_another_folder_is_caught(folder, recipe, tmp_path, texts):
    other = recipe("other", input=[write_jsonl(tmp_path / "other.jsonl", texts[::-1])])
    prepare(other)
    shutil.copy(other.out / SECOND, folder / SECOND)
    with pytest.raises(UserError, match=f"{SECOND}.*checksum"):
        read_all(folder)


def test_verify_shows_the_first_text(folder, texts):
    sample = verify(folder).sample
    assert any(text.startswith(sample.split("<|endoftext|>")[0]) for text in texts[:5]) and len(sample) > 20


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def move_documents(manifest):
    manifest["documents"]["train"] -= 30
    manifest["documents"]["val"] += 30


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: flip(f / SECOND, -1), f"{SECOND} does not match its SHA-256"),
        (lambda f: flip(f / "val/val-000000.tar", 700), "val-000000.tar fails its checksum at sample 0"),
        (lambda f: shutil.copy(f / SECOND, f / "val/extra.tar"), "extra.tar: not in the manifest"),
        (lambda f: edit_json(f / "tokenizer.json", lambda t: t["model"]["merges"].pop()), "not the tokenizer"),
        (lambda f: edit_json(f / "manifest.json", lambda m: m["train"]["shards"].pop()), "fingerprint"),
        (lambda f: edit_json(f / "manifest.json", lambda m: m["documents"].update(empty=1)), "do not add up"),
        (lambda f: edit_json(f / "manifest.json", move_documents), "train documents"),
        (lambda f: edit_json(f / "manifest.json", lambda m: m.pop("seq_len")), "'seq_len' is missing"),
        (lambda f: edit_json(f / "manifest.json", lambda m: m.update(format_version=99)), "upgrade"),
    ],
)
def test_verify_names_the_damage(folder, damage, message):
    damage(folder)
    with pytest.raises(UserError, match=message):
        verify(folder)


def test_absent_folder_and_unknown_split(folder, tmp_path):
    with pytest.raises(UserError, match="no such data folder"):
        read_manifest(tmp_path / "nowhere")
    with pytest.raises(UserError, match="no split 'valid'; did you mean 'val'"):
        ShardReader(folder, "valid")
