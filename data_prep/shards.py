"""The shard format: a tar file whose members all have one size, so that any sample is one read away.

A record is a tar header, a `.npy` file and tar's padding. The last 8 bytes of the padding, which tar readers skip,
hold a checksum of the rest. The checksum is keyed by the shard's seal and the record's position, so an intact record in
the wrong place fails too.
"""

import hashlib
import math
import struct
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from data_prep.manifest import IGNORE, Shard
from looped_common.files import atomic_file, is_visible

_BLOCK = tarfile.BLOCKSIZE
_END_OF_ARCHIVE = bytes(2 * _BLOCK)
_CHECKSUM_BYTES = 8
_KEY_DIGITS = 12
_HEADER_SUM = slice(148, 154)  # six octal digits: the sum of a tar header's bytes


class Slot(NamedTuple):
    """A planned shard: sequences `start` to `stop` of a split."""

    name: str
    split: str
    start: int
    stop: int


class RecordFormat:
    """A plain sample is `seq_len` ids. A sample with labels is three such rows: inputs, labels and documents."""

    def __init__(self, seq_len: int, dtype: str, has_labels: bool = False) -> None:
        self.has_labels = has_labels
        self.shape: tuple[int, ...] = (3, seq_len) if has_labels else (seq_len,)
        self.dtype: np.dtype = np.dtype("<i4" if has_labels else dtype)
        token_bytes = math.prod(self.shape) * self.dtype.itemsize
        npy_header = _npy_header(self.shape, self.dtype.str, 128)
        if -(len(npy_header) + token_bytes) % _BLOCK < _CHECKSUM_BYTES:
            npy_header = _npy_header(self.shape, self.dtype.str, 192)  # spills into another block, which leaves padding
        member = tarfile.TarInfo("0" * _KEY_DIGITS + ".npy")
        member.size = len(npy_header) + token_bytes
        self._head = np.frombuffer(member.tobuf(tarfile.USTAR_FORMAT) + npy_header, np.uint8)
        self._tokens = slice(len(self._head), len(self._head) + token_bytes)
        self.size = _BLOCK + -(-member.size // _BLOCK) * _BLOCK

    def pack(self, sequences: np.ndarray, first_key: int, seal: str, first_position: int) -> np.ndarray:
        """One row of bytes for each sequence. `tarfile` would take longer over the headers than tokenizing does."""
        records = np.zeros((len(sequences), self.size), np.uint8)
        records[:, : len(self._head)] = self._head
        records[:, self._tokens] = sequences.reshape(len(sequences), -1).view(np.uint8)
        key_digits = _digits(first_key + np.arange(len(sequences)), 10, _KEY_DIGITS)
        records[:, :_KEY_DIGITS] = key_digits + ord("0")
        header_sums = int(self._head[_HEADER_SUM].tobytes(), 8) + key_digits.sum(axis=1)
        records[:, _HEADER_SUM] = _digits(header_sums, 8, 6) + ord("0")
        checksums = b"".join(_checksum(row.data, seal, at) for at, row in enumerate(records, first_position))
        records[:, -_CHECKSUM_BYTES:] = np.frombuffer(checksums, np.uint8).reshape(-1, _CHECKSUM_BYTES)
        return records

    def unpack(self, record: bytes, seal: str, position: int) -> np.ndarray | None:
        """The record's tokens, or None if it is not what was written there."""
        if len(record) != self.size or record[-_CHECKSUM_BYTES:] != _checksum(memoryview(record), seal, position):
            return None
        return np.ndarray(self.shape, self.dtype, record, self._tokens.start)


def lay_out_shards(split: str, sequences: int, record: RecordFormat, shard_bytes: int) -> list[Slot]:
    per_shard = max(shard_bytes // record.size, 1)
    starts = enumerate(range(0, sequences, per_shard))
    return [
        Slot(f"{split}/{split}-{number:06}.tar", split, at, min(at + per_shard, sequences)) for number, at in starts
    ]


def pad_examples(tokens: np.ndarray, lengths: np.ndarray, seq_len: int, padding: int) -> np.ndarray:
    """Padded samples from `tokens`, whose rows are (input, label, starts an example). Sample i takes `lengths[i]`."""
    positions = np.arange(seq_len)
    samples = np.empty((len(lengths), seq_len, 3), "<i4")
    samples[..., 0], samples[..., 1], samples[..., 2] = padding, IGNORE, positions == lengths[:, None]
    samples[positions < lengths[:, None]] = tokens
    samples[..., 2] = np.cumsum(samples[..., 2], axis=1) - 1
    return np.ascontiguousarray(samples.swapaxes(1, 2))


def write_shard(
    folder: Path, name: str, record: RecordFormat, first_key: int, blocks: Callable[[], Iterator[np.ndarray]]
) -> Shard:
    """Write the sequences that `blocks()` yields. `blocks` is called twice, as the seal must be known first."""
    content, targets = xxhash.xxh3_64(name.encode()), 0
    for block in blocks():
        content.update(block.data)
        targets += int(np.count_nonzero(block[:, 1] != IGNORE)) if record.has_labels else 0
    seal, digest, written = content.hexdigest(), hashlib.sha256(), 0
    with atomic_file(folder / name) as temporary, temporary.open("wb") as file:
        for block in blocks():
            records = record.pack(block, first_key + written, seal, written)
            file.write(records.data)
            digest.update(records.data)
            written += len(block)
        file.write(_END_OF_ARCHIVE)
        digest.update(_END_OF_ARCHIVE)
        size = file.tell()
    return Shard(
        path=name, sequences=written, bytes=size, sha256=digest.hexdigest(), seal=seal, targets=targets or None
    )


def size_problem(folder: Path, shard: Shard) -> str | None:
    """What `stat` alone shows to be wrong with a shard."""
    path = folder / shard.path
    if not (is_visible(path) and path.exists()):
        return "is missing"
    size = path.stat().st_size
    return None if size == shard.bytes else f"has {size:,} bytes, not {shard.bytes:,}"


def _checksum(record: memoryview, seal: str, position: int) -> bytes:
    return xxhash.xxh3_64_digest(record[:-_CHECKSUM_BYTES], seed=int(seal, 16) ^ position)


def _digits(numbers: np.ndarray, base: int, width: int) -> np.ndarray:
    return numbers[:, None] // base ** np.arange(width - 1, -1, -1) % base


def _npy_header(shape: tuple[int, ...], dtype: str, size: int) -> bytes:
    """Written by hand, so that a NumPy release which pads differently cannot change the shards."""
    description = f"{{'descr': '{dtype}', 'fortran_order': False, 'shape': {shape}, }}"
    return (b"\x93NUMPY\x01\x00" + struct.pack("<H", size - 10) + description.encode()).ljust(size - 1) + b"\n"
