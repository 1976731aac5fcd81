"""Muon's orthogonalisation, of matrices whose elements ZeRO has spread over the ranks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.train.partition import Piece

_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_BATCH_ELEMENTS = 2**25


def newton_schulz(matrices: Tensor) -> Tensor:
    """Push the singular values of each of [count, rows, columns] towards 1."""
    a, b, c = _COEFFICIENTS
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    x = (x.mT if tall else x).to(torch.bfloat16 if x.is_cuda else x.dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _muon_updates(matrices: Sequence[Tensor]) -> None:
    """Replace each momentum matrix with its update, scaled so that Muon shares AdamW's learning rate."""
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    for shape, alike in by_shape.items():
        size = max(_BATCH_ELEMENTS // shape.numel(), 1)
        for batch in (alike[start : start + size] for start in range(0, len(alike), size)):
            for matrix, update in zip(batch, newton_schulz(torch.stack(batch)), strict=True):
                matrix.copy_(update).mul_(0.2 * math.sqrt(max(shape)))


class Orthogonaliser:
    """Each matrix that is cut has one owner, which receives its pieces, works on it whole, and sends them back."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        rank, ranks = dist.get_rank(), dist.get_world_size()
        lengths: list[Any] = [None] * ranks
        dist.all_gather_object(lengths, [piece.length for piece in pieces])
        self._whole: list[int] = []
        self._owned_by: list[list[int]] = [[] for _ in range(ranks)]
        for index, piece in enumerate(pieces):
            holders = [holder for holder in range(ranks) if lengths[holder][index]]
            if piece.replicated or holders == [rank]:
                self._whole.append(index)
            elif len(holders) > 1:
                self._owned_by[min(holders, key=lambda holder: len(self._owned_by[holder]))].append(index)
        self._owned = self._owned_by[rank]
        # [rank][matrix]: how many elements of each matrix that we own come from each rank
        self._incoming = [[held[index] for index in self._owned] for held in lengths]

    def __call__(self, directions: Sequence[Tensor]) -> None:
        """Turn this rank's piece of each momentum matrix into its piece of the update, in place."""
        local = [directions[index].view(self._pieces[index].shape) for index in self._whole]
        if not any(self._owned_by):
            _muon_updates(local)
            return
        outgoing = [directions[index] for owned in self._owned_by for index in owned]
        sent_sizes = [sum(self._pieces[index].length for index in owned) for owned in self._owned_by]
        received_sizes = [sum(lengths) for lengths in self._incoming]
        sent = torch.cat(outgoing)
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes)

        # Ranks hold a matrix's elements in order, so joining what each sent restores it.
        by_rank = [
            part.split(sizes) for part, sizes in zip(received.split(received_sizes), self._incoming, strict=True)
        ]
        parts = list(zip(*by_rank, strict=True))
        joined = [torch.cat(own).view(self._pieces[index].shape) for index, own in zip(self._owned, parts, strict=True)]
        _muon_updates(local + joined)
        for matrix, own in zip(joined, parts, strict=True):
            _scatter(matrix.view(-1), own)

        dist.all_to_all_single(sent, received, sent_sizes, received_sizes)
        _scatter(sent, outgoing)


def _scatter(flat: Tensor, destinations: Sequence[Tensor]) -> None:
    for destination, part in zip(destinations, flat.split([len(each) for each in destinations]), strict=True):
        destination.copy_(part)
