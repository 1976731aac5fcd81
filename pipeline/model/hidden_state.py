"""Finding a plugin that keeps state between calls. Sweeps and diagnostics interleave passes, and would mix it up."""

import random
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from .looped_lm import LoopedLM
from .probe import outputs_of
from .state import Context, LoopState

T = TypeVar("T")
ADVICE = (
    "return the state from `loop` as (hidden, carry) and read it as state.carry, without changing it in place; "
    "report values with add_loss or log_value (docs/plugins.md)"
)
_TOKENS, _MOST_LOOPS = 8, 8


def _seeded(function: Callable[..., T], *arguments: object) -> T:
    """Every call draws the same numbers, so that dropout does not pass for state."""
    torch.default_generator.manual_seed(0)
    random.seed(0)
    return function(*arguments)


def find_hidden_state(model: LoopedLM) -> str | None:
    """An error message if a pass depends on other passes. The model must be on a CPU."""
    python_state = random.getstate()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            symptom = _symptom(model)
    finally:
        random.setstate(python_state)
    return symptom and f"the model keeps state between calls, on a module or in a global: {symptom}; {ADVICE}"


def _symptom(model: LoopedLM) -> str | None:
    loops = model.layout.loops
    ours, other = ((factor * torch.arange(1, _TOKENS + 1)[None]) % model.config.vocab_size for factor in (7919, 31))

    def start(ids: Tensor) -> LoopState:
        return _seeded(model.embed, ids, loops, Context(noise_keys=ids[:, 0]))

    def step(state: LoopState) -> LoopState:
        return _seeded(model.step, state)

    def read(state: LoopState) -> Tensor:
        return _seeded(outputs_of, model, state)

    def differs(state: LoopState) -> bool:
        wanted = expected[state.loop - 1]
        return bool((read(state) - wanted).abs().max() > 1e-6 * wanted.abs().max())

    states, expected = [start(ours)], []
    for _ in range(min(loops, _MOST_LOOPS)):
        states.append(step(states[-1]))
        expected.append(read(states[-1]))
    if any(differs(step(state)) or differs(state) for state in states[-2:0:-1]) or differs(step(states[0])):
        return "going on from an earlier loop gives another result than it first did"
    mine, theirs = start(ours), start(other)
    for _ in expected:
        mine, theirs = step(mine), step(theirs)
        read(theirs)
        if differs(mine):
            return "a pass over one input changes the result for another"
    return None
