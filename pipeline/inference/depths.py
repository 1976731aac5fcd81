"""How deep a model runs: a number of loops for all tokens, or as many as each token chooses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.model import MAX_LOOPS, Context, Layout, LoopedLM
from pipeline.model.looped_lm import Watch
from pipeline.model.variants import exit_loop


@dataclass(frozen=True)
class Exit:
    """A token is read out at the first loop by which its exit probabilities add up to `threshold`, or else at the last.

    As in Ouro, every token still runs all the loops, so each loop has its own keys and values.
    """

    threshold: float
    loops: int | None = None  # by default K


@dataclass(frozen=True)
class Stepwise:
    """A saving that changes what later tokens attend to. Only a `Decoder` that feeds one token at a time can see it."""

    loops: int  # with a threshold, the most
    kv_budget: int | None = None  # loop ℓ reads and overwrites the cache's slot ℓ mod this
    threshold: float | None = None  # a token stops looping once KL(p_ℓ ‖ p_{ℓ−1}) is below it
    min_loops: int = 2


Depth = int | Exit | Stepwise


def counts_loops(depth: Depth) -> bool:
    """Whether tokens differ in their loops, so that results say how many each took."""
    return isinstance(depth, Exit) or (isinstance(depth, Stepwise) and depth.threshold is not None)


def within_budget(loops: int, kv_budget: int | None) -> int | Stepwise:
    """With a slot for every loop, the model is the plain one."""
    return loops if kv_budget is None or loops <= kv_budget else Stepwise(loops, kv_budget)


def in_passes(depths: Sequence[Depth]) -> list[list[Depth]]:
    """The depths that one pass can serve together. Each `Stepwise` one needs its own."""
    together: list[Depth] = [depth for depth in depths if not isinstance(depth, Stepwise)]
    return [*filter(None, [together]), *([depth] for depth in depths if depth not in together)]


class ReadOut(NamedTuple):
    depth: Depth
    hidden: Tensor  # for `lm_head`, [batch, length, width]
    state: Tensor  # after the last loop that ran
    loops: Tensor | None = None  # where `counts_loops`: the loop at which each token exited, [batch, length]


def default_loop_counts(layout: Layout) -> range:
    """1 to 3K, as in the paper. A NonLoop model runs once."""
    return range(1, 2 if layout.loops == 1 else min(3 * layout.loops, MAX_LOOPS) + 1)


def read_outs(
    model: LoopedLM,
    input_ids: Tensor,
    depths: Sequence[Depth],
    context: Context | None = None,
    watch: Watch | None = None,
) -> Iterator[ReadOut]:
    """The loop counts in rising order, and then the exits, which must all have the same `loops`."""
    for state in model.sweep(input_ids, [depth for depth in depths if isinstance(depth, int)], context, watch):
        yield ReadOut(state.loop, model.read_out(state), state.hidden)
    if exits := [depth for depth in depths if isinstance(depth, Exit)]:
        yield from _at_exits(model, input_ids, exits, context)


def _at_exits(model: LoopedLM, input_ids: Tensor, exits: Sequence[Exit], context: Context | None) -> Iterator[ReadOut]:
    by_loop: list[Tensor] = []
    start = model.embed(input_ids, exits[0].loops, context)
    state = model.unroll(start, watch=lambda each: by_loop.append(model.read_out(each)))
    hidden = torch.stack(by_loop)
    with torch.autocast(hidden.device.type, enabled=False):
        logits = model.variant.exit_logit(hidden)
    for each in exits:
        loops = exit_loop(logits, each.threshold)  # type: ignore[arg-type]
        yield ReadOut(each, hidden.take_along_dim(loops[None, ..., None] - 1, 0)[0], state.hidden, loops)
