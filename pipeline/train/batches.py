"""The stream of training sequences. The global batch is fixed first, and then sliced by rank."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_prep import Manifest, ShardReader, local_folder, read_manifest
from looped_common.errors import UserError
from pipeline.inference.batches import MicroBatch, find_padding, read_samples
from pipeline.runtime.devices import Ranks
from pipeline.train.draws import Blend, noise_key, sequence_at
from pipeline.train.profiling import phase
from pipeline.train.settings import DataSettings, TrainSettings

_TOKENS_AT_ONCE, _STEPS_AT_ONCE = 2**15, 64


@dataclass(frozen=True)
class BatchShape:
    ranks: int
    micro_batch: int
    accumulation: int

    @classmethod
    def choices(cls, train: TrainSettings, ranks: int) -> list["BatchShape"]:
        """Every shape that `train.micro_batch` allows, the largest first."""
        share, remainder = divmod(train.global_batch, ranks)
        if remainder:
            raise UserError(
                f"train.global_batch: {train.global_batch} sequences cannot be divided among {ranks} ranks; "
                f"use a number of ranks that divides it, or a batch of {(share + 1) * ranks}"
            )
        largest = share if train.micro_batch == "auto" else min(train.micro_batch, share)
        return [cls(ranks, size, share // size) for size in range(largest, 0, -1) if share % size == 0]

    @classmethod
    def derive(cls, train: TrainSettings, ranks: int) -> "BatchShape":
        return cls.choices(train, ranks)[0]

    @property
    def per_rank(self) -> int:
        return self.micro_batch * self.accumulation


@dataclass(frozen=True)
class Source:
    location: str  # a folder or a URL
    weight: float
    manifest: Manifest
    folder: Path  # for a URL, its shards are there only once a reader has been asked for
    cache: str | None

    @property
    def name(self) -> str:
        return Path(self.location).name

    def reader(self, split: str) -> ShardReader:
        return ShardReader(local_folder(self.location, self.cache, manifest=self.manifest), split)

    def describe(self) -> dict[str, Any]:
        """The source as run.json lists it."""
        manifest = self.manifest
        return {
            "name": self.name,
            "location": self.location,
            "weight": self.weight,
            "fingerprint": manifest.fingerprint,
            "source": manifest.source.model_dump(include={"dataset", "revision"}),
            "sequences": {split: manifest.sequences(split) for split in ("train", "val")},
        }


class Stream:
    """Which sequence of which source each position holds.

    A fork's stream begins at `start`, and goes on in each source from where its parent `stopped`, by fingerprint.
    """

    def __init__(
        self, sources: list[Source], mask_documents: bool, start: int = 0, stopped: Mapping[str, int] | None = None
    ) -> None:
        self.sources, self.mask_documents = sources, mask_documents
        self._start, self._stopped = start, dict(stopped or {})
        self._blend = Blend([source.weight for source in sources])

    @classmethod
    def open(cls, data: DataSettings, order: Sequence[str] = ()) -> "Stream":
        """Sources of equal weight are ordered by name, which can change, so a run gives its fingerprints' `order`."""
        sources = []
        for location, weight in data.weights.items():
            folder = local_folder(location, data.cache, shards=False)
            sources.append(Source(location, weight, read_manifest(folder), folder, data.cache))
        if {source.manifest.fingerprint for source in sources} == set(order):
            sources.sort(key=lambda source: order.index(source.manifest.fingerprint))
        return cls(sources, data.mask_documents)

    def taken(self, position: int) -> dict[str, int]:
        """How many sequences each source has given before `position`, by fingerprint."""
        ours = {each.manifest.fingerprint: self._index(number, position) for number, each in enumerate(self.sources)}
        return self._stopped | ours

    def locate(self, position: int, seed: int) -> tuple[int, int]:
        """The source's number, and the sequence's in its training split."""
        number = self._blend.source_at(position)
        return number, sequence_at(
            self._index(number, position), self.sources[number].manifest.sequences("train"), seed
        )

    def micro_batch(self, samples: Tensor, noise_keys: Tensor, has_labels: Tensor) -> MicroBatch:
        may_be_padded = any(source.manifest.has_labels for source in self.sources)
        is_padding = find_padding(samples) & has_labels[:, None] if may_be_padded else None
        return MicroBatch(samples[0], samples[1], samples[2] if self.mask_documents else None, noise_keys, is_padding)

    def batches(self, shape: BatchShape, seed: int, ranks: Ranks, steps: range) -> Iterator[list[MicroBatch]]:
        """This rank's micro-batches for each step. The next steps' are read while these train."""
        readers = [source.reader("train") for source in self.sources]
        # Starting a read's threads costs as much as a tiny step, so small steps are read several at a time.
        at_once = min(max(_TOKENS_AT_ONCE // (shape.per_rank * self.sources[0].manifest.seq_len), 1), _STEPS_AT_ONCE)

        def read(start: int) -> list[Tensor]:
            some = range(start, min(start + at_once, steps.stop))
            firsts = (((step - 1) * shape.ranks + ranks.rank) * shape.per_rank for step in some)
            positions = [first + offset for first in firsts for offset in range(shape.per_rank)]
            numbers, indices = np.array([self.locate(position, seed) for position in positions]).T
            samples = np.empty((3, len(positions), self.sources[0].manifest.seq_len), np.int64)

            def fill(number: int) -> None:
                rows = numbers == number
                samples[:, rows] = read_samples(readers[number], indices[rows], self.mask_documents)

            with ThreadPoolExecutor(len(readers)) as pool:
                list(pool.map(fill, set(numbers.tolist())))
            keys = [noise_key(position, seed) for position in positions]
            has_labels = [self.sources[number].manifest.has_labels for number in numbers]
            return [torch.from_numpy(samples), torch.tensor(keys), torch.tensor(has_labels)]

        with ThreadPoolExecutor(1) as background:
            upcoming = background.submit(read, steps.start)
            for start in steps[::at_once]:
                with phase("waiting for data"):
                    samples, *by_row = (tensor.to(ranks.device, non_blocking=True) for tensor in upcoming.result())
                if start + at_once in steps:
                    upcoming = background.submit(read, start + at_once)
                size = shape.micro_batch
                parts = zip(samples.split(size, 1), *(each.split(size) for each in by_row), strict=True)
                while batches := list(starmap(self.micro_batch, islice(parts, shape.accumulation))):
                    yield batches

    def _index(self, number: int, position: int) -> int:
        before = self._stopped.get(self.sources[number].manifest.fingerprint, 0)
        return before + self._blend.count(number, position) - self._blend.count(number, self._start)
