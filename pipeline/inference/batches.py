"""Sequences as the model takes them, in training and after it: inputs, labels, and any mask between documents."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_prep import IGNORE, ShardReader
from pipeline.model import Context
from pipeline.model.block import Mask, attend_with


def read_samples(reader: ShardReader, indices: Sequence[int] | np.ndarray, mask_documents: bool) -> np.ndarray:
    """Inputs, labels and documents, [3, sequences, length]."""
    _, labels, documents = samples = np.stack(reader.samples(np.array(indices)))
    if mask_documents and not reader.manifest.has_labels:
        labels[:, :-1][documents[:, 1:] != documents[:, :-1]] = IGNORE  # no document predicts the next one
    return samples


class MicroBatch(NamedTuple):
    inputs: Tensor  # [batch, length]
    labels: Tensor  # what each position must predict, or IGNORE
    documents: Tensor | None = None  # each position's document, if attention is to stay inside it
    noise_keys: Tensor | None = None
    is_padding: Tensor | None = None  # for means over positions

    @classmethod
    def of_text(cls, input_ids: Tensor) -> "MicroBatch":
        """Each position predicts the next token."""
        return cls(input_ids, torch.cat((input_ids[:, 1:], torch.full_like(input_ids[:, :1], IGNORE)), 1))

    def mean_over_targets(self, values: Tensor) -> Tensor:
        """Each sequence's mean of `values`, [batch, length], over the positions that predict something."""
        return _mean_where(values.double(), self.labels != IGNORE)

    def mean_over_tokens(self, values: Tensor) -> Tensor:
        """Each sequence's mean of `values`, [batch, length], over the positions that are not padding."""
        return values.mean(1) if self.is_padding is None else _mean_where(values, ~self.is_padding)

    def context(self, sparse: bool = False, windows: Collection[int | None] = (None,)) -> Context:
        """`sparse` asks for a kernel that skips the masked blocks, which only compiled code on a GPU has."""
        windows = {size if size and size < self.inputs.shape[1] else None for size in windows}
        if self.documents is None and not (sparse and any(windows)):
            return Context(noise_keys=self.noise_keys)
        documents = torch.zeros_like(self.inputs) if self.documents is None else self.documents.contiguous()
        places = torch.arange(documents.shape[1], device=documents.device)
        positions = places - torch.searchsorted(documents, documents)
        return Context(positions, _within(documents, sparse, windows), noise_keys=self.noise_keys)


def find_padding(samples: Tensor) -> Tensor:
    """In `read_samples`' samples with labels, padding is one more document, and the only one without a target."""
    is_last = samples[2] == samples[2, :, -1:]
    return is_last & ~(is_last & (samples[1] != IGNORE)).any(1, keepdim=True)


def _mean_where(values: Tensor, counts: Tensor) -> Tensor:
    return values.where(counts, 0).sum(1) / counts.sum(1).clamp(min=1)


def _within(documents: Tensor, sparse: bool, windows: Collection[int | None]) -> Mask:
    if not torch.is_grad_enabled():
        return partial(_attend_in_strips, documents)
    if not sparse:
        return (documents[:, :, None] == documents[:, None, :]).tril()[:, None]
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def mask_for(window: int | None) -> object:
        def may_look(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_earlier = query >= key if window is None else (query >= key) & (query - key < window)
            return is_earlier & (documents[row, query] == documents[row, key])

        return create_block_mask(may_look, len(documents), None, length, length, documents.device)

    def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Any:
        return flex_attention(
            q, k, v, block_mask=masks[window if window and window < k.shape[2] else None], enable_gqa=True
        )

    length = documents.shape[1]
    masks: dict[int | None, Any] = {window: mask_for(window) for window in windows}
    return attend


def _attend_in_strips(documents: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    """A strip of queries at a time, so that no mask is larger than the queries, however long the sequences are."""
    rows, strips = max(q.shape[1] * q.shape[3] // 4, 1), []
    for start in range(0, q.shape[2], rows):
        end = start + rows
        mask = (documents[:, start:end, None] == documents[:, None, :end]).tril_(start)[:, None]
        mask = mask if window is None else mask.triu_(start - window + 1)
        strips.append(attend_with(q[:, :, start:end], k[:, :, :end], v[:, :, :end], mask))
    return torch.cat(strips, 2)
