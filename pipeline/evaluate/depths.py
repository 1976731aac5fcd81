"""How deep a model runs: a number of loops for all tokens, or as many as its exit gate chooses for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.model import Context, LoopedLM, ModelConfig
from pipeline.model.variants import Variant, exit_loop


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
    hidden = torch.stack(by_loop)
    with torch.autocast(hidden.device.type, enabled=False):
        logits = model.variant.exit_logit(hidden)
    for each in exits:
        loops = exit_loop(logits, each.threshold)  # type: ignore[arg-type]
        yield ReadOut(each, hidden.take_along_dim(loops[None, ..., None] - 1, 0)[0], state.hidden, loops)
