"""The global batch is fixed first, and then sliced by rank."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_prep import ShardReader
from looped_common.errors import UserError
from pipeline.train.config import TrainSettings
from pipeline.train.draws import noise_key, sequence_at


@dataclass(frozen=True)
class BatchShape:
    ranks: int
    micro_batch: int
    accumulation: int

    @classmethod
    def derive(cls, train: TrainSettings, ranks: int) -> "BatchShape":
        share, remainder = divmod(train.global_batch, ranks)
        if remainder:
            raise UserError(
                f"train.global_batch: {train.global_batch} sequences cannot be divided among {ranks} ranks; "
                f"use a number of ranks that divides it, or a batch of {(share + 1) * ranks}"
            )
        micro_batch = max(size for size in range(1, min(train.micro_batch, share) + 1) if share % size == 0)
        return cls(ranks, micro_batch, share // micro_batch)

    @property
    def per_rank(self) -> int:
        return self.micro_batch * self.accumulation


class MicroBatch(NamedTuple):
    sequences: Tensor
    noise_keys: Tensor


def prefetched_batches(
    reader: ShardReader, shape: BatchShape, seed: int, rank: int, steps: range, device: torch.device
) -> Iterator[tuple[int, list[MicroBatch]]]:
    """Each step with this rank's micro-batches. The next step's are read while this one trains."""

    def read(step: int) -> list[Tensor]:
        first = ((step - 1) * shape.ranks + rank) * shape.per_rank
        positions = range(first, first + shape.per_rank)
        sequences = reader.read(np.array([sequence_at(position, len(reader), seed) for position in positions]))
        return [torch.from_numpy(sequences), torch.tensor([noise_key(position, seed) for position in positions])]

    with ThreadPoolExecutor(1) as background:
        upcoming = background.submit(read, steps.start)
        for step in steps:
            tensors = upcoming.result()
            if step + 1 in steps:
                upcoming = background.submit(read, step + 1)
            pieces = (tensor.to(device, non_blocking=True).split(shape.micro_batch) for tensor in tensors)
            yield step, [MicroBatch(*pair) for pair in zip(*pieces, strict=True)]
