"""Random access to the sequences of a data folder, and checking every byte of it against its manifest."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.manifest import IGNORE, MANIFEST, SPLITS, TASK, TOKENIZER, Manifest, Shard, read_manifest
from data_prep.shards import RecordFormat, size_problem
from data_prep.tokenizer import load_tokenizer, tokenizer_hash
from data_prep.workers import default_workers, in_workers
from looped_common.errors import UserError
from looped_common.progress import Progress, format_bytes

REMEDY = "restore it, or delete it and run the same `looped data prepare` again"
_SAMPLE_TOKENS = 128
_READ_BYTES = 2**24
_READS_AT_ONCE = 64  # a busy parallel file system takes tens of milliseconds for each read, however small


class Samples(NamedTuple):
    """Arrays of int64, each of shape (sequences, seq_len)."""

    inputs: np.ndarray
    labels: np.ndarray  # what each position must predict, or IGNORE
    documents: np.ndarray  # numbered from 0 in each sequence; padding counts as one more


def _record_format(manifest: Manifest) -> RecordFormat:
    return RecordFormat(manifest.seq_len, manifest.tokenizer.dtype, manifest.has_labels)


class ShardReader:
    """The sequences of one split, in packing order. It holds no file open, so threads and processes can share it."""

    def __init__(self, folder: str | Path, split: str) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = read_manifest(folder)
        self._shards = self.manifest.split(split).shards
        self._record = _record_format(self.manifest)
        self._starts = np.cumsum([0, *(shard.sequences for shard in self._shards)])
        problems = [f"{shard.path} {found}" for shard in self._shards if (found := size_problem(self.folder, shard))]
        if problems:
            others = f" (and {len(problems) - 3} more)" if len(problems) > 3 else ""
            raise UserError(f"{folder}: the shard {', '.join(problems[:3])}{others}; {REMEDY}")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """The sequences at `indices`, as int64 of shape (len(indices), seq_len). Each is checked as it is read."""
        stored = self._stored(indices)
        return stored[:, 0] if self.manifest.has_labels else stored

    def samples(self, indices: Sequence[int] | np.ndarray) -> Samples:
        """The sequences at `indices` with their labels and documents, for every kind of folder."""
        stored = self._stored(indices)
        if self.manifest.has_labels:
            return Samples(*np.ascontiguousarray(stored.swapaxes(0, 1)))
        labels, documents = np.full_like(stored, IGNORE), np.zeros_like(stored)
        labels[:, :-1] = stored[:, 1:]
        documents[:, 1:] = np.cumsum(stored[:, :-1] == self.manifest.eos_id, axis=1)
        return Samples(stored, labels, documents)

    def _stored(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        wanted = np.asarray(indices, dtype=np.int64).reshape(-1)
        outside = wanted[(wanted < 0) | (wanted >= len(self))]
        if len(outside):
            raise IndexError(f"sequence {outside[0]} is outside a split of {len(self)}")
        sequences = np.empty((len(wanted), *self._record.shape), np.int64)
        owners = np.searchsorted(self._starts, wanted, side="right") - 1

        def read(rows: np.ndarray) -> None:
            for owner in np.unique(owners[rows]):
                own = rows[owners[rows] == owner]
                sequences[own] = self._read_shard(self._shards[owner], (wanted[own] - self._starts[owner]).tolist())

        order = np.argsort(wanted)
        gaps = 1 + np.flatnonzero(np.diff(wanted[order]) != 1)  # neighbours come in one read
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            list(pool.map(read, np.array_split(order, gaps if len(gaps) < _READS_AT_ONCE else _READS_AT_ONCE)))
        return sequences

    def _read_shard(self, shard: Shard, positions: list[int]) -> list[np.ndarray]:
        path, size = self.folder / shard.path, self._record.size
        count, records = _READ_BYTES // size or 1, []
        count = count if positions == [*range(positions[0], positions[0] + len(positions))] else 1
        try:
            with path.open("rb", buffering=0) as file:
                for some in (positions[at : at + count] for at in range(0, len(positions), count)):
                    content = os.pread(file.fileno(), size * len(some), some[0] * size)
                    records += [content[at * size : (at + 1) * size] for at in range(len(some))]
        except OSError as error:
            raise UserError(f"{path}: cannot be read ({error.strerror}); {REMEDY}") from error
        sequences = []
        for position, record in zip(positions, records, strict=True):
            tokens = self._record.unpack(record, shard.seal, position)
            if tokens is None:
                raise UserError(f"{path}: sample {position} fails its checksum, so the shard was altered; {REMEDY}")
            sequences.append(tokens)
        return sequences


class Verified(NamedTuple):
    manifest: Manifest
    sample: str  # the start of the first training sequence, decoded


def verify(folder: str | Path, workers: int | None = None) -> Verified:
    """Check every byte of a data folder. Raises UserError naming what is wrong."""
    folder = Path(folder).expanduser()
    manifest = read_manifest(folder)
    _check_counts(folder, manifest)
    if not (folder / TOKENIZER).exists() or tokenizer_hash(folder / TOKENIZER) != manifest.tokenizer_hash:
        raise UserError(f"{folder / TOKENIZER}: missing, or not the tokenizer that made the shards; {REMEDY}")
    if not manifest.has_its_task(folder):
        raise UserError(f"{folder / TASK}: is missing or altered; {REMEDY}")
    shards = manifest.shards
    listed = {folder / shard.path for shard in shards}
    if strays := sorted(path for split in SPLITS for path in folder.glob(f"{split}/*.tar") if path not in listed):
        raise UserError(f"{strays[0]}: not in the manifest, yet a reader of *.tar would take it; move it away")

    problems, endings, size = [], dict.fromkeys(SPLITS, 0), 0
    with (
        in_workers(partial(_check_shard, folder, manifest), shards, workers or default_workers()) as results,
        Progress("verifying", len(shards)) as progress,
    ):
        for shard, (problem, count) in results:
            problems += [f"{shard.path} {problem}"] if problem else []
            endings[Path(shard.path).parent.name] += count
            size += shard.bytes
            progress.advance(1, f"{format_bytes(size / progress.elapsed)}/s")
    if problems:
        others = f" (and {len(problems) - 10} more)" if len(problems) > 10 else ""
        raise UserError(f"{folder}: the shard {', '.join(sorted(problems)[:10])}{others}; {REMEDY}")

    tokenizer = load_tokenizer(folder / TOKENIZER)
    # A separator that is also a plain word of the vocabulary, or stands for unknown text, can occur inside documents.
    only_separates = (
        "ids_column" not in manifest.settings
        and manifest.eos_id in tokenizer.get_added_tokens_decoder()
        and manifest.eos_id not in tokenizer.encode(manifest.eos_token).ids
        and manifest.eos_token != getattr(tokenizer.model, "unk_token", None)
    )
    for split, found in endings.items():
        documents, dropped = getattr(manifest.documents, split), manifest.split(split).dropped_tokens
        if found < documents - dropped or (
            (only_separates or manifest.has_labels) and found > documents - bool(dropped)
        ):
            raise UserError(f"{folder / MANIFEST}: counts {documents:,} {split} documents, but {found:,} end in shards")
    ids = ShardReader(folder, "train").read([0])[0, :_SAMPLE_TOKENS].tolist()
    return Verified(manifest, tokenizer.decode(ids, skip_special_tokens=False))


def _check_counts(folder: Path, manifest: Manifest) -> None:
    documents = manifest.documents
    sums = {
        "documents read": documents.read == documents.kept + documents.empty + documents.too_long,
        "documents kept": documents.kept == documents.train + documents.val,
        "documents repaired": 0 <= documents.repaired <= documents.kept,
    }
    for name in SPLITS:
        split = manifest.split(name)
        sums[f"{name} sequences"] = split.sequences == sum(shard.sequences for shard in split.shards)
        padding = split.sequences * manifest.seq_len + split.dropped_tokens - split.tokens
        sums[f"{name} tokens"] = padding >= 0 if manifest.has_labels else padding == 0
    for name, holds in sums.items():
        if not holds:
            raise UserError(f"{folder / MANIFEST}: the {name} do not add up; restore it or prepare the data again")


def _check_shard(folder: Path, manifest: Manifest, shard: Shard) -> tuple[str | None, int]:
    """What is wrong with a shard, and how many documents end in it."""
    if problem := size_problem(folder, shard):
        return problem, 0
    record, digest, endings = _record_format(manifest), hashlib.sha256(), 0
    with (folder / shard.path).open("rb", buffering=1 << 20) as file:
        for position in range(shard.sequences):
            content = file.read(record.size)
            digest.update(content)
            tokens = record.unpack(content, shard.seal, position)
            if tokens is None:
                return f"fails its checksum at sample {position}", 0
            if (tokens[:2] if manifest.has_labels else tokens).max() >= manifest.vocab_size:
                return f"has an id beyond the vocabulary in sample {position}", 0
            if manifest.has_labels:  # padding has no label, and every example has one
                endings += len(np.unique(tokens[2, tokens[1] != IGNORE]))
            else:
                endings += int(np.count_nonzero(tokens == manifest.eos_id))
        digest.update(file.read())
    return None if digest.hexdigest() == shard.sha256 else "does not match its SHA-256", endings
