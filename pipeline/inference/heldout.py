"""The held-out loss, as training's validation, evaluation and analysis all compute it.

A sequence's loss is its mean over its targets. A source's loss is the mean over all its targets, and a mixture's is the
mean of its sources' losses, weighted as in training.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_prep import IGNORE, ShardReader
from looped_common.files import sha256_json
from pipeline.inference.batches import MicroBatch, find_padding, read_samples
from pipeline.inference.depths import Depth, ReadOut, read_outs
from pipeline.model import LoopedLM
from pipeline.model.looped_lm import Watch
from pipeline.runtime.devices import chunk_rows
from pipeline.runtime.requests import count_scored

_GPU_SHARE_OF_ROWS = 8  # these logits are fp32, and must not need more memory than a training step's
_COUNTED_AT_ONCE = 256


def log_probabilities(model: LoopedLM, hidden: Tensor) -> Tensor:
    """Of every token, in nats, from a read-out. Tasks are scored with it too."""
    return model.lm_head(hidden).log_softmax(-1)


def sequence_losses(
    model: LoopedLM, batch: MicroBatch, depths: Sequence[Depth], watch: Watch | None = None
) -> Iterator[tuple[ReadOut, Tensor]]:
    """At each depth, the read-out and each sequence's loss."""
    for read_out in read_outs(model, batch.inputs, depths, batch.context(), watch):
        yield read_out, losses_of(model, read_out.hidden, batch)


def losses_of(model: LoopedLM, read_out: Tensor, batch: MicroBatch) -> Tensor:
    """Each sequence's loss in nats. The logits are computed in chunks."""
    rows = chunk_rows(model.config.vocab_size, batch.inputs.device)
    rows //= _GPU_SHARE_OF_ROWS if batch.inputs.is_cuda else 1
    chunks = zip(read_out.flatten(0, 1).split(rows), batch.labels.clamp(min=0).flatten().split(rows), strict=True)
    logprobs = [log_probabilities(model, hidden).gather(-1, wanted[:, None]) for hidden, wanted in chunks]
    return -batch.mean_over_targets(torch.cat(logprobs).view(batch.labels.shape))


@dataclass(frozen=True)
class HeldOutSource:
    """The first `count` sequences of one data folder's validation split."""

    name: str
    weight: float
    reader: ShardReader
    count: int


class HeldOut:
    """The sequences that are scored, numbered through one source after another."""

    def __init__(self, sources: Sequence[HeldOutSource], mask_documents: bool) -> None:
        self.sources, self.mask_documents = [source for source in sources if source.count], mask_documents
        counts = [source.count for source in self.sources]
        self.source_of = np.repeat(np.arange(len(counts)), counts)
        self.index_of = np.array([index for count in counts for index in range(count)], int)

    @classmethod
    def open(
        cls, folders: Mapping[Path, float], mask_documents: bool, most: int | None = None, share: float = 1
    ) -> "HeldOut":
        sources = []
        for folder, weight in folders.items():
            reader = ShardReader(folder, "val")
            sources.append(HeldOutSource(folder.name, weight, reader, count_scored(len(reader), most, share)))
        return cls(sources, mask_documents)

    def __len__(self) -> int:
        return len(self.source_of)

    @property
    def seq_len(self) -> int:
        return self.sources[0].reader.manifest.seq_len

    @property
    def is_plain(self) -> bool:
        """Whether every position but a sequence's last is a target, and sees all the positions before it."""
        return not self.mask_documents and not any(source.reader.manifest.has_labels for source in self.sources)

    @property
    def shares(self) -> np.ndarray:
        weights = np.array([source.weight for source in self.sources])
        return weights / weights.sum()

    @property
    def mixture(self) -> dict[str, dict[str, str | float]]:
        """Each source's fingerprint and share, by its name. Empty for a single source."""
        pairs = zip(self.sources, self.shares.tolist(), strict=True) if len(self.sources) > 1 else ()
        return {each.name: {"fingerprint": each.reader.manifest.fingerprint, "share": share} for each, share in pairs}

    @property
    def fingerprint(self) -> str:
        parts = [(each["fingerprint"], f"{each['share']:.9g}") for each in self.mixture.values()]
        return sha256_json(parts) if parts else self.sources[0].reader.manifest.fingerprint

    def batch(self, sequences: Sequence[int], device: torch.device | None = None) -> MicroBatch:
        owners, indices = self.source_of[sequences], self.index_of[sequences]
        samples, may_be_padded = np.empty((3, len(owners), self.seq_len), np.int64), np.zeros(len(owners), bool)
        for owner in np.unique(owners):
            reader, rows = self.sources[owner].reader, owners == owner
            samples[:, rows] = read_samples(reader, indices[rows], self.mask_documents)
            may_be_padded[rows] = reader.manifest.has_labels
        is_padding = find_padding(torch.from_numpy(samples)) & torch.from_numpy(may_be_padded)[:, None]
        inputs, labels, documents = torch.from_numpy(samples).to(device)
        padding = is_padding.to(device) if is_padding.any() else None
        return MicroBatch(inputs, labels, documents if self.mask_documents else None, is_padding=padding)

    @cached_property
    def counts(self) -> np.ndarray:
        """Each sequence's targets and tokens."""
        counts = np.tile([[self.seq_len - 1], [self.seq_len]], len(self))
        if not self.is_plain:
            for start in range(0, len(self), _COUNTED_AT_ONCE):
                batch = self.batch(rows := range(start, min(start + _COUNTED_AT_ONCE, len(self))))
                counts[0, rows] = (batch.labels != IGNORE).sum(1).numpy()
                counts[1, rows] -= 0 if batch.is_padding is None else batch.is_padding.sum(1).numpy()
        return counts

    @property
    def targets(self) -> np.ndarray:
        return self.counts[0]

    @cached_property
    def target_weights(self) -> np.ndarray:
        """Each sequence's weight in a mean over targets, such as the loss. The weights add up to 1."""
        return self._weights(self.counts[0])

    @cached_property
    def token_weights(self) -> np.ndarray:
        """Each sequence's weight in a mean over all tokens but padding."""
        return self._weights(self.counts[1])

    def _weights(self, counts: np.ndarray) -> np.ndarray:
        return counts * (self.shares / np.bincount(self.source_of, counts).clip(min=1))[self.source_of]

    def loss(self, losses: np.ndarray) -> float:
        """The held-out loss, from each sequence's loss."""
        return float(self.target_weights @ losses)

    def source_losses(self, losses: np.ndarray) -> np.ndarray:
        return np.bincount(self.source_of, self.target_weights * losses) / self.shares
