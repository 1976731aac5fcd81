"""Random access to the sequences of a data folder."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_prep.manifest import Shard, read_manifest
from data_prep.shards import RecordFormat, size_problem
from looped_common.errors import UserError

REMEDY = "restore it, or delete it and run the same `looped data prepare` again"


class ShardReader:
    """The sequences of one split, in packing order. It holds no file open, so threads and processes can share it."""

    def __init__(self, folder: str | Path, split: str) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = read_manifest(folder)
        self._shards = self.manifest.split(split).shards
        self._record = RecordFormat(self.manifest.seq_len, self.manifest.tokenizer.dtype)
        self._starts = np.cumsum([0, *(shard.sequences for shard in self._shards)])
        problems = [f"{shard.path} {found}" for shard in self._shards if (found := size_problem(self.folder, shard))]
        if problems:
            others = f" (and {len(problems) - 3} more)" if len(problems) > 3 else ""
            raise UserError(f"{folder}: the shard {', '.join(problems[:3])}{others}; {REMEDY}")

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """The sequences at `indices`, as int64 of shape (len(indices), seq_len). Each is checked as it is read."""
        wanted = np.asarray(indices, dtype=np.int64).reshape(-1)
        outside = wanted[(wanted < 0) | (wanted >= len(self))]
        if len(outside):
            raise IndexError(f"sequence {outside[0]} is outside a split of {len(self)}")
        sequences = np.empty((len(wanted), self._record.seq_len), np.int64)
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        for owner in np.unique(owners):
            rows = np.flatnonzero(owners == owner)
            sequences[rows] = self._read_shard(self._shards[owner], (wanted[rows] - self._starts[owner]).tolist())
        return sequences

    def _read_shard(self, shard: Shard, positions: list[int]) -> list[np.ndarray]:
        path, size = self.folder / shard.path, self._record.size
        try:
            with path.open("rb", buffering=0) as file:
                records = [os.pread(file.fileno(), size, position * size) for position in positions]
        except OSError as error:
            raise UserError(f"{path}: cannot be read ({error.strerror}); {REMEDY}") from error
        sequences = []
        for position, record in zip(positions, records, strict=True):
            tokens = self._record.unpack(record, shard.seal, position)
            if tokens is None:
                raise UserError(f"{path}: sample {position} fails its checksum, so the shard was altered; {REMEDY}")
            sequences.append(tokens)
        return sequences
