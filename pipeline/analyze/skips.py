"""Skipping each executed block in turn, and measuring how the updates of all later ones change."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pipeline.model import Context, LoopedLM, LoopState, Site


@dataclass
class CleanPass:
    """A pass with nothing skipped, kept so that no intervention repeats what came before its block."""

    model: LoopedLM
    input_ids: Tensor
    loops: int
    states: list[LoopState] = field(init=False, default_factory=list)  # h₀ … h_r, each with its history
    inputs: list[Tensor] = field(init=False, default_factory=list)  # by executed block
    updates: list[Tensor] = field(init=False, default_factory=list)
    sites: list[Site] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        state = self.model.embed(self.input_ids, self.loops, Context(tap=self._record))
        for _ in range(self.loops):
            # Without the tap, which would make a cycle and keep all these tensors until the next garbage collection.
            self.states.append(replace(state, context=Context()))
            state = self.model.step(state)
        self.states.append(replace(state, context=Context()))
        self.model.read_out(state)

    def _record(self, site: Site, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        output = run(x)
        self.sites.append(site)
        self.inputs.append(x)
        self.updates.append(output - x)
        return output

    def norms(self) -> dict[str, Tensor]:
        """Each sequence's mean norm of each block's input and of its update, [batch, blocks]."""
        kinds = {"input_norm": self.inputs, "update_norm": self.updates}
        return {name: torch.stack([_mean_norm(each) for each in tensors], dim=1) for name, tensors in kinds.items()}

    def responses(self, source: int) -> Tensor:
        """Each sequence's mean ‖u_j with `source` skipped − u_j‖, [batch, blocks]; 0 for j ≤ source."""
        responses = self.updates[0].new_zeros(len(self.input_ids), len(self.sites))

        def skip(site: Site, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
            if site.depth <= source:
                return self.inputs[source]  # what the earlier blocks of this loop gave, passed on unchanged
            output = run(x)
            responses[:, site.depth] = _mean_norm((output - x).sub_(self.updates[site.depth]))
            return output

        # The model's own loop does the rest, so injection, the history buffer and the gates see the changed states.
        site, context = self.sites[source], Context(tap=skip)
        if site.part == "prelude":
            state = self.model.embed(self.input_ids, self.loops, context)
        else:
            state = replace(self.states[site.loop], context=context)
        self.model.read_out(self.model.unroll(state))
        return responses


def _mean_norm(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1).mean(-1)
