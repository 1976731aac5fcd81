"""How deep a model runs: a number of loops for all tokens, or as many as its exit gate chooses for each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.model import Context, LoopedLM, ModelConfig
from pipeline.model.variants import Variant


@dataclass(frozen=True)
class Exit:
    """A token is read out at the first loop by which its exit probabilities add up to `threshold`, or else at K.

    As in Ouro, every token still runs all K loops, so each loop has its own keys and values.
    """

    threshold: float


Depth = int | Exit


class ReadOut(NamedTuple):
    depth: Depth
    hidden: Tensor  # for `lm_head`, [batch, length, width]
    state: Tensor  # after the last loop that ran
    loops: Tensor | None = None  # under an `Exit`: where each token left, [batch, length]


def has_exit_gate(config: ModelConfig) -> bool:
    return config.shape.loops > 1 and config.part("variant").exit_logit is not Variant.exit_logit


def read_outs(
    model: LoopedLM, input_ids: Tensor, depths: Sequence[Depth], context: Context | None = None
) -> Iterator[ReadOut]:
    for state in model.sweep(input_ids, [depth for depth in depths if isinstance(depth, int)], context):
        yield ReadOut(state.loop, model.read_out(state), state.hidden)
    if exits := [depth for depth in depths if isinstance(depth, Exit)]:
        yield from _at_exits(model, input_ids, exits, context)


def _at_exits(model: LoopedLM, input_ids: Tensor, exits: Sequence[Exit], context: Context | None) -> Iterator[ReadOut]:
    state, by_loop = model.embed(input_ids, context=context), []
    for _ in state.path:
        state = model.step(state)
        by_loop.append(model.read_out(state))
    logits = torch.stack([model.variant.exit_logit(hidden) for hidden in by_loop[:-1]])  # type: ignore[misc]
    # The chance of still being there, as a logarithm: a sum of probabilities would round up to a threshold of 1.
    stayed, hidden = F.logsigmoid(-logits.float()).cumsum(0), torch.stack(by_loop)
    for each in exits:
        passed = (stayed > (math.log1p(-each.threshold) if each.threshold < 1 else -math.inf)).sum(0)
        yield ReadOut(each, hidden.take_along_dim(passed[None, ..., None], 0)[0], state.hidden, passed + 1)
