"""Finding a plugin that keeps state between calls. Sweeps and diagnostics interleave passes, and would mix it up."""

import random
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from .looped_lm import LoopedLM
from .probe import outputs_of
from .state import Context, LoopState, Site

T = TypeVar("T")
ADVICE = (
    "return the state from `loop` as (hidden, carry) and read it as state.carry or, in a block, inputs.carry; "
    "never change it in place, and report values with add_loss or log_value (docs/plugins.md)"
)
_TOKENS, _MOST_LOOPS = 8, 8


def _seeded(function: Callable[..., T], *arguments: object) -> T:
    """Every call draws the same numbers, so that dropout does not pass for state."""
    torch.default_generator.manual_seed(0)
    random.seed(0)
    return function(*arguments)


def find_hidden_state(model: LoopedLM, recomputes: bool = False) -> str | None:
    """An error message if a pass depends on other passes. The model must be on a CPU.

    If blocks are recomputed, it must not matter either when one runs.
    """
    python_state = random.getstate()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            symptom = _symptom(model, recomputes)
    finally:
        random.setstate(python_state)
    return symptom and f"the model keeps state between calls, on a module or in a global: {symptom}; {ADVICE}"


def _differs(found: Tensor, expected: Tensor) -> bool:
    return found.shape != expected.shape or bool((found - expected).abs().max() > 1e-6 * expected.abs().max())


def _symptom(model: LoopedLM, recomputes: bool) -> str | None:
    ours, other = ((factor * torch.arange(1, _TOKENS + 1)[None]) % model.config.vocab_size for factor in (7919, 31))
    blocks: list[tuple[Callable[[Tensor], Tensor], Tensor, Tensor]] = []

    def record(_: Site, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        blocks.append((run, x, _seeded(run, x)))
        return blocks[-1][2]

    def start(ids: Tensor) -> LoopState:
        return _seeded(model.embed, ids, model.layout.loops, Context(noise_keys=ids[:, 0], tap=record))

    def step(state: LoopState) -> LoopState:
        return _seeded(model.step, state)

    def read(state: LoopState) -> Tensor:
        return _seeded(outputs_of, model, state)

    states, expected = [start(ours)], []
    for _ in range(min(model.layout.loops, _MOST_LOOPS)):
        states.append(step(states[-1]))
        expected.append(read(states[-1]))
    try:
        if recomputes and any(_differs(_seeded(run, x), first) for run, x, first in blocks[:]):
            return "a block gives another result when it is run again later, as train.recompute does"
        for before, after, first in reversed([*zip(states, states[1:], expected, strict=False)]):
            if _differs(read(after), first) or _differs(read(step(before)), first):
                return "going on from an earlier loop gives another result than it first did"
        mine, theirs = start(ours), start(other)
        for first in expected:
            mine, theirs = step(mine), step(theirs)
            read(theirs)
            if _differs(read(mine), first):
                return "a pass over one input changes the result for another"
    except Exception as error:  # the same calls worked a moment ago
        return f"running a loop again fails ({error!r})"
    return None
