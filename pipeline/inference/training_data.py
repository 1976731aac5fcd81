"""What a model was trained on, and so what is held out from it.

A hash of a document's text sends it to validation if it falls below `val_fraction`. So any folder with the same or a
smaller fraction is held out from a model, whatever their texts share. A folder with a larger fraction is held out only
if its text is different. To tell, a model's lineage keeps short hashes of its data's files and first documents.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from data_prep import Manifest, ShardReader, read_task

TrainedOn = dict[str, Any]  # one data folder, as the lineage's `trained_on` lists it

_KEPT_FILES, _KEPT_DOCUMENTS = 64, 512
_SHORTEST_DOCUMENT = 8  # tokens; shorter texts recur by chance
_SEQUENCES_AT_ONCE, _MOST_SEQUENCES = 256, 16_384
# These keys decide what one document is, and so what is hashed.
_UNIT_KEYS = ("text_unit", "prompt_column", "messages_column", "ids_column")


def describe_training_data(name: str, manifest: Manifest, reader: ShardReader | None) -> TrainedOn:
    """`reader` reads the training split, if the shards are still available."""
    documents = islice(_documents(reader), _KEPT_DOCUMENTS) if reader else ()
    described = {"name": name, "fingerprint": manifest.fingerprint, "val_fraction": manifest.settings["val_fraction"]}
    described |= {"unit": _unit(manifest), "hashes": " ".join([*sorted(_origins(manifest))[:_KEPT_FILES], *documents])}
    if manifest.task and reader:
        trained = (level.difficulty for level in read_task(reader.folder) if level.is_trained)
        described |= {"task": manifest.task.name, "hardest": max(trained, default=None)}
    return described


def find_overlap(trained_on: Sequence[TrainedOn], validation: ShardReader) -> str | None:
    """Why the validation split is not held out from a model with this lineage, if it is not."""
    manifest = validation.manifest
    fraction, unit = manifest.settings["val_fraction"], _unit(manifest)
    others = [each for each in trained_on if each["fingerprint"] != manifest.fingerprint]
    if not (suspects := [each for each in others if each["val_fraction"] < fraction or each["unit"] != unit]):
        return None
    hashes = {*_origins(manifest), *_documents(validation), short_hash(str(validation.folder.resolve()))}
    for each in (each for each in suspects if hashes.intersection(each["hashes"].split())):
        remedy = f"val_fraction={each['val_fraction']:g} or less" if each["unit"] == unit else "the same settings"
        return (
            "its validation split comes from the text that the model, or a parent of it, trains on as "
            f"'{each['name']}'; prepare it with {remedy}, or use other text"
        )
    return None


def hardest_trained(trained_on: Sequence[Mapping[str, Any]], task: str) -> int | None:
    """The hardest difficulty of a generated task that the model, or a parent of it, is known to have trained on."""
    return max((each["hardest"] for each in trained_on if each.get("task") == task and each["hardest"]), default=None)


def short_hash(content: str | bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content.encode() if isinstance(content, str) else content)[:12]


def _unit(manifest: Manifest) -> str:
    unit = " ".join(str(manifest.settings.get(key)) for key in _UNIT_KEYS)
    # Release 0.3.0 hashes more of a conversation's row, and no padding of ids.
    return unit if manifest.rules == 1 or manifest.is_plain_text else f"{unit} {manifest.rules}"


def _origins(manifest: Manifest) -> set[str]:
    """Hashes that two folders share if they were made from one Hub split, generator, file or path."""
    settings, source = manifest.settings, manifest.source
    origins = [part for file in source.files for part in (file.name, file.sha256)]
    if source.dataset or manifest.task:
        origins = [f"{source.dataset} {settings.get('split')} {settings.get('generator')}"]
    return {short_hash(f"{origin} {settings['text_column']}") for origin in origins}


def _documents(reader: ShardReader) -> Iterator[str]:
    """A hash of each whole document's tokens, from the start of the split."""
    count, separator = min(len(reader), _MOST_SEQUENCES), reader.manifest.eos_id
    for start in range(0, count, _SEQUENCES_AT_ONCE):
        tokens = reader.samples(range(start, min(start + _SEQUENCES_AT_ONCE, count))).inputs.ravel()
        ends = np.flatnonzero(tokens == separator)
        for at in np.flatnonzero(np.diff(ends) > _SHORTEST_DOCUMENT):
            yield short_hash(tokens[ends[at] + 1 : ends[at + 1]].tobytes())
