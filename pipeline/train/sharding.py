"""Updating the part of the parameters that ZeRO gives this rank, as if all of them were here.

This is the only code that reads DeepSpeed's private tables.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipeline.model import LoopedLM
from pipeline.train.config import RunConfig
from pipeline.train.optimizers import Rule, assign_rules
from pipeline.train.profiling import phase

_BATCH_ELEMENTS = 2**25


@dataclass(frozen=True)
class ParameterSlice:
    """Elements `start` to `start + length` of a flattened parameter, which lie at `offset` in `shard`."""

    name: str
    shape: torch.Size
    shard: Tensor
    offset: int
    start: int
    length: int
    replicated: bool = False  # every rank holds all of it

    def of(self, shard_like: Tensor) -> Tensor:
        """This piece of the shard, or of its gradient or optimizer state."""
        return shard_like.detach().view(-1)[self.offset : self.offset + self.length]

    def of_whole(self, whole: Tensor) -> Tensor:
        return whole.view(-1)[self.start : self.start + self.length]

    def gather(self, shard_like: Tensor) -> Tensor | None:
        """The whole tensor on rank 0's CPU, and None elsewhere. Every rank must call it."""
        whole = shard_like.new_zeros(self.shape)
        self.of_whole(whole).copy_(self.of(shard_like))
        if not self.replicated:
            dist.reduce(whole.view(torch.int32), dst=0)  # as integers, adding zeros changes no bit
        return whole.cpu() if dist.get_rank() == 0 else None


class ShardedOptimizer(torch.optim.Optimizer):
    """ZeRO calls `step` once it has given this rank's flat shard its averaged and clipped gradient."""

    def __init__(self, model: LoopedLM, config: RunConfig) -> None:
        self._config, self._names = config, defaultdict[Rule, list[str]](list)
        for name, rule in assign_rules(model, config.optim, config.codes).items():
            self._names[rule].append(name)
        # One group, in which each rule's parameters lie together. ZeRO waits for the GPU once for every group.
        self._parameters = {name: model.get_parameter(name) for names in self._names.values() for name in names}
        super().__init__(list(self._parameters.values()), {})
        self.lr = 0.0
        self.updates = 0  # steps that were not skipped
        self.overflow = False

    def attach(self, engine: Any) -> None:
        """Learn how `engine` has cut the parameters, and allocate the state of this rank's part."""
        self._zero = engine.zero_optimization_stage() > 0
        pieces = {piece.name: piece for piece in _locate(engine, self._parameters)}
        self._parts = [
            _Part(rule, [pieces[name] for name in names], self._config) for rule, names in self._names.items()
        ]

    @torch.no_grad()
    @phase("optimizer")
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if self._zero or self._clip():
            for part in self._parts:
                part.step(self.lr, self.updates + 1)

    def weights(self) -> Iterator[tuple[str, ParameterSlice, Tensor]]:
        return ((piece.name, piece, piece.shard) for part in self._parts for piece in part.pieces)

    def moments(self) -> Iterator[tuple[str, ParameterSlice, Tensor]]:
        """The optimizer's state, under names that depend on neither the ranks nor the ZeRO stage."""
        return (moment for part in self._parts for moment in part.moments())

    def _clip(self) -> bool:
        """Without ZeRO, DeepSpeed would neither report the norm nor skip a non-finite step. It reads both from here."""
        self._global_grad_norm = nn.utils.clip_grad_norm_(
            self._parameters.values(), self._config.optim.clip or math.inf
        )
        self.overflow = not self._global_grad_norm.isfinite()
        return not self.overflow


class _Part:
    """The parameters under one rule. Elementwise work runs on their whole contiguous range of each shard at once."""

    def __init__(self, rule: Rule, pieces: list[ParameterSlice], config: RunConfig) -> None:
        self._rule, self.pieces, self._optimizer = rule, pieces, rule.optimizer(config.optim, config.model)
        self._spans: dict[Tensor, slice] = {}
        for shard in dict.fromkeys(piece.shard for piece in pieces):
            held = [piece for piece in pieces if piece.shard is shard and piece.length]
            self._spans[shard] = slice(held[0].offset, held[-1].offset + held[-1].length) if held else slice(0, 0)
        self._state = {
            shard: {name: shard.new_zeros(span.stop - span.start) for name in rule.optimizer.moments}
            for shard, span in self._spans.items()
        }
        self._whole = WholeMatrices(pieces, self._optimizer.transform) if rule.optimizer.matrices_only else None

    def step(self, lr: float, count: int) -> None:
        lr *= self._rule.lr_scale
        gradients: dict[Tensor, Any] = {shard: shard.grad for shard in self._spans}
        for shard, span in self._spans.items():
            # From here on, the gradient's memory holds the direction.
            gradient = gradients[shard].view(-1)[span]
            gradient.copy_(self._optimizer.direction(gradient, self._state[shard], count))
        if self._whole:
            self._whole([piece.of(gradients[piece.shard]) for piece in self.pieces])
        for shard, span in self._spans.items():
            weights = shard.view(-1)[span].mul_(1 - lr * self._rule.weight_decay)
            weights.sub_(gradients[shard].view(-1)[span], alpha=lr)

    def moments(self) -> Iterator[tuple[str, ParameterSlice, Tensor]]:
        for piece in self.pieces:
            within = replace(piece, offset=max(piece.offset - self._spans[piece.shard].start, 0))
            yield from ((f"{piece.name}/{name}", within, values) for name, values in self._state[piece.shard].items())


def _locate(engine: Any, parameters: dict[str, nn.Parameter]) -> list[ParameterSlice]:
    """A piece, possibly empty, for every parameter."""
    stage = engine.zero_optimization_stage()
    if stage == 0:
        return [ParameterSlice(name, p.shape, p, 0, 0, p.numel(), True) for name, p in parameters.items()]
    find = _stage_3_piece if stage == 3 else _stage_1_and_2_piece
    return [find(engine.optimizer, name, parameter) for name, parameter in parameters.items()]


def _stage_1_and_2_piece(zero: Any, name: str, parameter: Any) -> ParameterSlice:
    """All parameters are flattened together and then cut, so most lie on one rank."""
    place = (0, 0, 0)
    if (mapping := parameter._hp_mapping) is not None:
        in_shard, in_parameter = mapping.hp_fragment_address, mapping.lp_fragment_address
        place = (in_shard.start, in_parameter.start, in_parameter.numel)
    return ParameterSlice(name, parameter.shape, zero.single_partition_of_fp32_groups[0], *place)


def _stage_3_piece(zero: Any, name: str, parameter: Any) -> ParameterSlice:
    """Every parameter is cut into equal parts, the last ones padded."""
    sub_group, offset, part = zero.grad_position[zero.get_param_id(parameter)]
    start = min(dist.get_rank() * part, parameter.ds_numel)
    shard = zero.fp32_partitioned_groups_flat[sub_group]
    return ParameterSlice(name, parameter.ds_shape, shard, offset, start, min(part, parameter.ds_numel - start))


class WholeMatrices:
    """Each sharded matrix has one owner rank, which receives its pieces, transforms it whole, and sends them back."""

    def __init__(self, pieces: Sequence[ParameterSlice], transform: Callable[[Tensor], Tensor]) -> None:
        self._pieces, self._transform = pieces, transform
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
        if any(self._owned_by):
            # NCCL allocates its buffers at the first exchange. After a step, torch's cache may have left no room.
            dist.all_to_all_single(*pieces[0].shard.new_zeros(2, ranks))

    def __call__(self, directions: Sequence[Tensor]) -> None:
        """Turn this rank's piece of each matrix into its piece of the transformed one, in place."""
        local = [directions[index].view(self._pieces[index].shape) for index in self._whole]
        if not any(self._owned_by):
            self._transform_each(local)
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
        self._transform_each(local + joined)
        for matrix, own in zip(joined, parts, strict=True):
            _scatter(matrix.view(-1), own)

        dist.all_to_all_single(sent, received, sent_sizes, received_sizes)
        _scatter(sent, outgoing)

    def _transform_each(self, matrices: Sequence[Tensor]) -> None:
        by_shape = defaultdict(list)
        for matrix in (each for stack in matrices for each in stack.view(-1, *stack.shape[-2:])):  # such as experts'
            by_shape[matrix.shape].append(matrix)
        for shape, alike in by_shape.items():
            size = max(_BATCH_ELEMENTS // shape.numel(), 1)
            for batch in (alike[start : start + size] for start in range(0, len(alike), size)):
                for matrix, transformed in zip(batch, self._transform(torch.stack(batch)), strict=True):
                    matrix.copy_(transformed)


def _scatter(flat: Tensor, destinations: Sequence[Tensor]) -> None:
    for destination, part in zip(destinations, flat.split([len(each) for each in destinations]), strict=True):
        destination.copy_(part)
