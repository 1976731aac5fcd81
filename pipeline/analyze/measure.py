"""Running the model: how its state moves, and how later blocks respond when one is skipped. One row a sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from looped_common.progress import Progress
from pipeline.inference.batches import MicroBatch
from pipeline.inference.heldout import HeldOut, sequence_losses
from pipeline.model import LoopedLM, LoopState, Site
from pipeline.model.cost import as_run
from pipeline.runtime.devices import Precision, Ranks, autocast

# The first axis is the sequence. `response` is [sequence, source, target]; the others run over loops or blocks.
Measurements = dict[str, np.ndarray]

TOKENS_AT_ONCE = 2048


@dataclass
class CleanPass:
    """A pass with nothing skipped, kept so that no intervention repeats what came before its block."""

    model: LoopedLM
    batch: MicroBatch
    loops: int
    states: list[LoopState] = field(init=False, default_factory=list)  # h₀ … h_r, each with its history
    inputs: list[Tensor] = field(init=False, default_factory=list)  # by executed block
    outputs: list[Tensor] = field(init=False, default_factory=list)  # most are the next block's input
    updates: list[Tensor] = field(init=False, default_factory=list)
    sites: list[Site] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        context = self.batch.context()
        state = self.model.embed(self.batch.inputs, self.loops, replace(context, tap=self._record))
        for _ in range(self.loops):
            # Drop the tap: its reference cycle would keep all these tensors until the next garbage collection.
            self.states.append(replace(state, context=context))
            state = self.model.step(state)
        self.states.append(replace(state, context=context))
        self.model.read_out(state)

    def _record(self, site: Site, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        output = run(x)
        self.sites.append(site)
        self.inputs.append(x)
        self.outputs.append(output)
        self.updates.append(output - x)
        return output

    def norms(self) -> dict[str, Tensor]:
        """Each sequence's mean norm of each block's input and of its update, [batch, blocks]."""
        kinds = {"input_norm": self.inputs, "update_norm": self.updates}
        return {
            name: torch.stack([self._mean_norm(each) for each in tensors], dim=1) for name, tensors in kinds.items()
        }

    def responses(self, source: int) -> Tensor:
        """Each sequence's mean ‖u_j with `source` skipped − u_j‖, [batch, blocks]; 0 for j ≤ source."""
        responses = self.updates[0].new_zeros(len(self.batch.inputs), len(self.sites))

        def skip(site: Site, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
            if site.depth <= source:
                return self.inputs[source] if site.depth == source else self.outputs[site.depth]
            output = run(x)
            responses[:, site.depth] = self._mean_norm((output - x).sub_(self.updates[site.depth]))
            return output

        # The model's own loop does the rest, so injection, the history buffer and the gates see the changed states.
        site, context = self.sites[source], replace(self.states[0].context, tap=skip)
        if site.part == "prelude":
            state = self.model.embed(self.batch.inputs, self.loops, context)
        else:
            state = replace(self.states[site.loop], context=context)
        self.model.read_out(self.model.unroll(state))
        return responses

    def _mean_norm(self, vectors: Tensor) -> Tensor:
        return self.batch.mean_over_tokens(torch.linalg.vector_norm(vectors, dim=-1))


def measure(model: LoopedLM, heldout: HeldOut, loops: int, precision: Precision, ranks: Ranks) -> Measurements:
    """The sequences are shared out over the ranks. Every rank returns them all, in order."""
    mine = ranks.share(range(len(heldout)))
    batch_size = max(TOKENS_AT_ONCE // heldout.seq_len, 1)
    blocks = as_run(model.config).executed_depth(loops)
    label = "Block pairs" if ranks.size == 1 else f"Block pairs on rank 0 of {ranks.size}"
    rows: Measurements = {}
    with Progress(label, len(mine) * blocks * (blocks - 1) // 2, quiet=not ranks.is_main) as progress:
        for start in range(0, len(mine), batch_size):
            batch = heldout.batch(mine[start : start + batch_size], ranks.device)
            for name, values in measure_batch(model, batch, loops, precision, progress.advance).items():
                # Allocate once: small arrays kept from each batch would fragment a CPU's memory.
                if name not in rows:
                    rows[name] = np.empty((len(mine), *values.shape[1:]), values.dtype)
                rows[name][start : start + len(values)] = values
    shares = ranks.gather((mine, rows))
    order = np.argsort([index for indices, _ in shares for index in indices])
    parts = [part for _, part in shares if part]
    measured = {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
    if heldout.mixture or not heldout.is_plain:
        measured |= {"target_weight": heldout.target_weights, "token_weight": heldout.token_weights}
    return measured


@torch.inference_mode()
def measure_batch(
    model: LoopedLM, batch: MicroBatch, loops: int, precision: Precision, on_pairs: Callable[[int], None]
) -> Measurements:
    with autocast(precision, batch.inputs.device):
        losses = [loss for _, loss in sequence_losses(model, batch, range(1, loops + 1))]
        clean = CleanPass(model, batch, loops)
        states = [state.hidden for state in clean.states]
        measured = measure_geometry(batch, states, _state_at_horizon(model, batch, states))
        measured["loss"] = torch.stack(losses, dim=1)
        measured |= clean.norms()
        measured["response"] = measure_responses(clean, on_pairs)
    return {name: values.cpu().numpy() for name, values in measured.items()}


def measure_responses(clean: CleanPass, on_pairs: Callable[[int], None]) -> Tensor:
    """[batch, source, target]."""
    batch, blocks = len(clean.batch.inputs), len(clean.sites)
    responses = clean.updates[0].new_zeros(batch, blocks, blocks)
    for source in range(blocks - 1):
        responses[:, source] = clean.responses(source)
        on_pairs(batch * (blocks - 1 - source))
    return responses


def _state_at_horizon(model: LoopedLM, batch: MicroBatch, states: Sequence[Tensor]) -> Tensor:
    """h_K of this pass or, if this pass stops short of K, of a separate pass of K loops."""
    horizon = model.layout.loops
    if horizon < len(states):
        return states[horizon]
    return model.unroll(model.embed(batch.inputs, None, batch.context())).hidden


def measure_geometry(batch: MicroBatch, states: Sequence[Tensor], at_horizon: Tensor) -> dict[str, Tensor]:
    """Each sequence's mean over its tokens, [batch, loops], given h₀ … h_r and h_K."""
    horizon_variance = _variance(at_horizon)
    loops = []
    for before, after in pairwise(states):
        before, after = before.double(), after.double()
        variance = _variance(after)
        per_token = {
            "angle": _angle(before, after),
            "relative_update": _ratio((after - before).norm(dim=-1), before.norm(dim=-1)),
            "variance": variance,
            "horizon_variance": horizon_variance,
            "variance_ratio": _ratio(variance, horizon_variance),
        }
        loops.append({name: batch.mean_over_tokens(values) for name, values in per_token.items()})
    return {name: torch.stack([loop[name] for loop in loops], dim=1) for name in loops[0]}


def _angle(first: Tensor, second: Tensor) -> Tensor:
    """arccos of the cosine, in a form that stays accurate as the state converges and the cosine rounds to 1."""
    first, second = F.normalize(first, dim=-1), F.normalize(second, dim=-1)
    return 2 * torch.atan2((first - second).norm(dim=-1), (first + second).norm(dim=-1))


def _variance(hidden: Tensor) -> Tensor:
    return hidden.double().var(-1, correction=0)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 0, numerator / denominator)
