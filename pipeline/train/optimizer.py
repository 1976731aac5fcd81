"""Muon for hidden matrices and AdamW for the rest, on whatever part of the parameters ZeRO gives this rank.

DeepSpeed's own Muon is another algorithm: it clips the orthogonalised update instead of the gradient.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from pipeline.model import LoopedLM
from pipeline.model.cost import block_matrices
from pipeline.train.config import OptimSettings
from pipeline.train.muon import Orthogonaliser
from pipeline.train.partition import Piece, locate

_MOMENTS = {"muon": ("momentum",), "adamw": ("exp_avg", "exp_avg_sq")}


def parameter_groups(model: LoopedLM, optim: OptimSettings) -> dict[str, dict[str, nn.Parameter]]:
    """The parameters by name, under the name of the algorithm that trains them."""
    matrices = block_matrices(*model.blocks)
    if optim.muon_adapters:
        matrices += [matrix for adapter in model.adapters for matrix in adapter.hidden_matrices()]
    for_muon = set(matrices) if optim.name == "muon" else set()
    groups: dict[str, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        groups.setdefault("muon" if parameter in for_muon else "adamw", {})[name] = parameter
    return groups


class ShardedOptimizer(torch.optim.Optimizer):
    """ZeRO calls `step` once per group, with the group's `params` swapped for a flat, averaged and clipped shard."""

    def __init__(self, model: LoopedLM, optim: OptimSettings) -> None:
        self._settings = optim
        self._groups = parameter_groups(model, optim)
        groups = [{"params": list(group.values()), "algorithm": name} for name, group in self._groups.items()]
        super().__init__(groups, {})
        self.lr = 0.0
        self.updates = 0  # steps that were not skipped, for Adam's bias correction
        self.overflow = False

    def attach(self, engine: Any) -> None:
        """Learn how `engine` has cut the parameters, and allocate the state of this rank's part."""
        self._zero = engine.zero_optimization_stage() > 0
        self._pieces = dict(zip(self._groups, locate(engine, list(self._groups.values())), strict=True))
        self._orthogonalise = Orthogonaliser(self._pieces.get("muon", []))
        for algorithm, pieces in self._pieces.items():
            for shard in {piece.shard for piece in pieces}:
                self.state[shard] = {moment: torch.zeros_like(shard) for moment in _MOMENTS[algorithm]}

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if not self._zero and not self._clip():
            return
        for group in self.param_groups:
            if group["params"]:
                (self._muon if group["algorithm"] == "muon" else self._adamw)(group["params"])

    def weights(self) -> Iterator[tuple[str, Piece, Tensor]]:
        for pieces in self._pieces.values():
            for piece in pieces:
                yield piece.name, piece, piece.shard

    def moments(self) -> Iterator[tuple[str, Piece, Tensor]]:
        """The optimizer's state, under names that depend on neither the ranks nor the ZeRO stage."""
        for name, piece, shard in self.weights():
            for moment, values in self.state[shard].items():
                yield f"{name}/{moment}", piece, values

    def _clip(self) -> bool:
        """Without ZeRO, DeepSpeed would neither report the norm nor skip a non-finite step. It reads both from here."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self._global_grad_norm = nn.utils.clip_grad_norm_(parameters, self._settings.clip or math.inf)
        self.overflow = not self._global_grad_norm.isfinite()
        return not self.overflow

    def _muon(self, shards: list[Any]) -> None:
        beta = self._settings.momentum
        for shard in shards:
            momentum = self.state[shard]["momentum"].mul_(beta).add_(shard.grad)
            shard.grad.add_(momentum, alpha=beta)  # Nesterov; from here on the gradient's memory holds the update
        self._orthogonalise([piece.of(piece.shard.grad) for piece in self._pieces["muon"]])  # type: ignore[arg-type]
        for shard in shards:
            shard.mul_(1 - self.lr * self._settings.weight_decay).sub_(shard.grad, alpha=self.lr)

    def _adamw(self, shards: list[Any]) -> None:
        settings = self._settings
        means, squares = ([self.state[shard][moment] for shard in shards] for moment in _MOMENTS["adamw"])
        counts = [torch.full((), float(self.updates), device=shard.device) for shard in shards]
        adamw(
            shards, [shard.grad for shard in shards], means, squares, [], counts,
            lr=self.lr, beta1=settings.beta1, beta2=settings.beta2, eps=settings.eps,
            weight_decay=settings.weight_decay, fused=True, amsgrad=False, maximize=False,
        )  # fmt: skip
