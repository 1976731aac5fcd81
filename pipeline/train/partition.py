"""Which part of each parameter this rank updates. The only code that reads DeepSpeed's private tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class Piece:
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


def locate(engine: Any, groups: Sequence[dict[str, nn.Parameter]]) -> list[list[Piece]]:
    """A piece, possibly empty, for every parameter of each of the optimizer's groups."""
    stage = engine.zero_optimization_stage()
    if stage == 0:
        return [[Piece(name, p.shape, p, 0, 0, p.numel(), True) for name, p in group.items()] for group in groups]
    find = _stage_3_pieces if stage == 3 else _stage_1_and_2_pieces
    return [find(engine.optimizer, index, group) for index, group in enumerate(groups)]


def _stage_1_and_2_pieces(zero: Any, index: int, group: dict[str, Any]) -> list[Piece]:
    """The group is flattened and then cut, so most parameters lie on one rank."""
    shard = zero.single_partition_of_fp32_groups[index]
    pieces = []
    for name, parameter in group.items():
        place = (0, 0, 0)
        if (mapping := parameter._hp_mapping) is not None:
            in_shard, in_parameter = mapping.hp_fragment_address, mapping.lp_fragment_address
            place = (in_shard.start, in_parameter.start, in_parameter.numel)
        pieces.append(Piece(name, parameter.shape, shard, *place))
    return pieces


def _stage_3_pieces(zero: Any, index: int, group: dict[str, Any]) -> list[Piece]:
    """Every parameter is cut into equal parts, the last ones padded."""
    pieces = []
    for name, parameter in group.items():
        sub_group, offset, part = zero.grad_position[zero.get_param_id(parameter)]
        start = min(dist.get_rank() * part, parameter.ds_numel)
        shard = zero.fp32_partitioned_groups_flat[sub_group]
        pieces.append(Piece(name, parameter.ds_shape, shard, offset, start, min(part, parameter.ds_numel - start)))
    return pieces
