"""The data folder of a generated task: its tokenizer, its shards and its held-out items."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import xxhash

from data_prep.generators import Item
from data_prep.manifest import (
    FORMAT_VERSION,
    IGNORE,
    TASK,
    DocumentCounts,
    EncoderRecord,
    Manifest,
    Source,
    Split,
    TaskRecord,
    TokenizerRecord,
    read_manifest,
)
from data_prep.recipe import Recipe
from data_prep.shards import RecordFormat, lay_out_shards, pad_examples, write_shard
from looped_common.errors import UserError
from looped_common.files import read_json, sha256_file, write_text
from looped_common.progress import Progress

_TEST_SHARE = 0.1  # of all possible items, by their hash
_MOST_MISSES = 1000  # consecutive useless draws before giving up

Ids = tuple[list[int], list[int]]  # an item's inputs and labels


class Level(NamedTuple):
    """The held-out items of one difficulty. An item is solved if every labelled position predicts its label."""

    name: str  # such as chain/steps_12
    difficulty: int
    chance: float
    is_trained: bool
    inputs: np.ndarray  # int64 of shape (items, length), padded on the right
    labels: np.ndarray  # what each position must predict, or IGNORE


def read_task(folder: str | Path) -> list[Level]:
    """The held-out task of a generated folder, from the easiest level up. Other folders have none."""
    manifest, path = read_manifest(folder), Path(folder).expanduser() / TASK
    if manifest.task is None:
        return []
    if not manifest.has_its_task(path.parent):
        raise UserError(f"{path}: is missing or altered; run the same `looped data prepare` again")
    return [
        Level(**level | {key: np.array(level[key], np.int64) for key in ("inputs", "labels")})
        for level in read_json(path, FORMAT_VERSION)["levels"]
    ]


def generate(recipe: Recipe, tokenizer: TokenizerRecord) -> Manifest:
    """Write the held-out task, the shards and the manifest. Each sequence holds one item."""
    items = _Items(recipe, tokenizer.eos_id)
    levels = [items.level(difficulty) for difficulty in items.generator.tested()]
    held_out: list[Ids] = []
    train = _write_split(recipe, tokenizer, "train", items.for_training(held_out), items.generator.items)
    val = _write_split(recipe, tokenizer, "val", iter(held_out), len(held_out))
    write_text(recipe.out / TASK, json.dumps({"format_version": FORMAT_VERSION, "levels": levels}) + "\n")
    count = train.sequences + val.sequences
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        fingerprint="",
        seq_len=recipe.seq_len,
        settings=recipe.defining_settings(),
        tokenizer=tokenizer,
        encoder=EncoderRecord(name="tokenizers", reason="the items are generated"),
        documents=DocumentCounts(read=count, kept=count, train=train.sequences, val=val.sequences),
        source=Source(),
        train=train,
        val=val,
        has_labels=True,
        task=TaskRecord(name=items.name, sha256=sha256_file(recipe.out / TASK)),
    )
    manifest.write(recipe.out)
    return manifest


class _Items:
    """A hash of an item's input assigns it to test, validation or training, so no item is in two splits."""

    def __init__(self, recipe: Recipe, padding: int) -> None:
        self._recipe, self._padding = recipe, padding
        self.generator, self.name = recipe.build_generator(), str((recipe.generator or {})["name"])
        self._ids: dict[str | None, int] = {word: id_ for id_, word in enumerate(self.generator.vocabulary())}

    def for_training(self, held_out: list[Ids]) -> Iterator[Ids]:
        """An endless stream of training items. Items that hash to validation are appended to `held_out`."""
        rng, misses = Random(f"{self.generator.seed} training"), 0
        while misses < _MOST_MISSES:
            item = self._as_ids(self.generator.training_item(rng))
            if len(item[0]) > self._recipe.seq_len:
                raise self._error(f"made an item of {len(item[0])} words; raise seq_len from {self._recipe.seq_len}")
            split = self._split_of(item)
            misses = 0 if split == "train" else misses + 1
            if split == "train":
                yield item
            elif split == "val":
                held_out.append(item)
        raise self._error("makes too few different items to hold some out")

    def level(self, difficulty: int) -> dict[str, Any]:
        """One level of the held-out task, with `test_items` different items, or as many as there are."""
        rng, misses = Random(f"{self.generator.seed} test {difficulty}"), 0
        found: dict[str, Ids] = {}
        while len(found) < self.generator.test_items and misses < _MOST_MISSES:
            item = self._as_ids(self.generator.item(rng, difficulty))
            misses += 1
            if self._split_of(item) == "test" and str(item) not in found:
                found[str(item)], misses = item, 0
        if not found:
            raise self._error(f"makes too few different items of difficulty {difficulty} to hold any out")
        length = max(len(inputs) for inputs, _ in found.values())
        return {
            "name": f"{self.name}/{self.generator.unit}_{difficulty}",
            "difficulty": difficulty,
            "chance": self.generator.chance(difficulty),
            "is_trained": difficulty <= max(self.generator.trained()),
            "inputs": [inputs + [self._padding] * (length - len(inputs)) for inputs, _ in found.values()],
            "labels": [labels + [IGNORE] * (length - len(labels)) for _, labels in found.values()],
        }

    def _split_of(self, item: Ids) -> str:
        # Only what fits a sequence counts, so a harder test item does not begin with a training item either.
        place = xxhash.xxh3_64_intdigest(str(item[0][: self._recipe.seq_len]).encode()) / 2**64
        if place < _TEST_SHARE:
            return "test"
        return "val" if (1 - place) / (1 - _TEST_SHARE) < self._recipe.val_fraction else "train"

    def _as_ids(self, item: Item) -> Ids:
        words, labels = item
        if len(words) != len(labels) or all(label is None for label in labels):
            raise self._error(f"must give each word a label or None, and at least one label, unlike in {item!r:.200}")
        try:
            inputs = [self._ids[word] for word in words]
            return inputs, [IGNORE if label is None else self._ids[label] for label in labels]
        except KeyError as error:
            raise self._error(f"made the word {error}, which is not in its vocabulary") from error

    def _error(self, problem: str) -> UserError:
        return UserError(f"the generator {self.name} {problem}")


def _write_split(recipe: Recipe, tokenizer: TokenizerRecord, split: str, items: Iterator[Ids], count: int) -> Split:
    record, shards, tokens = RecordFormat(recipe.seq_len, tokenizer.dtype, has_labels=True), [], 0
    slots = lay_out_shards(split, count, record, recipe.shard_bytes)
    with Progress(f"generating {split} shards", len(slots)) as progress:
        for slot in slots:
            inputs, labels = zip(*islice(items, slot.stop - slot.start), strict=True)
            lengths = np.array(list(map(len, inputs)))
            is_first = np.isin(np.arange(lengths.sum()), np.cumsum(lengths) - lengths)
            rows = np.stack([np.concatenate(inputs), np.concatenate(labels), is_first], axis=1)
            samples = pad_examples(rows, lengths, recipe.seq_len, tokenizer.eos_id)
            shards.append(write_shard(recipe.out, slot.name, record, slot.start, partial(iter, [samples])))
            tokens += len(rows)
            progress.advance()
    (recipe.out / split).mkdir(exist_ok=True)
    return Split(tokens=tokens, sequences=count, dropped_tokens=0, shards=shards)
