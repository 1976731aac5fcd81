"""`p+sxK+c`: p prelude layers, s core layers run K times, c coda layers."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from .errors import ModelError

MAX_LOOPS = 1024
MAX_LAYERS = 1024
T = TypeVar("T")

_PATTERN = re.compile(r"(?:(\d+)\+)?(\d+)[x×](\d+)(?:\+(\d+))?", re.ASCII | re.IGNORECASE)


def check_loops(loops: int, key: str = "loops") -> int:
    if isinstance(loops, bool) or not hasattr(loops, "__index__") or not 1 <= loops <= MAX_LOOPS:
        raise ModelError(f"{key}: a loop count is a whole number from 1 to {MAX_LOOPS}, not {loops!r}")
    return operator.index(loops)


def check_path(loops: int | Sequence[int]) -> tuple[int, ...]:
    """The relative size of each loop's time step, given those sizes or a number of even steps."""
    if not isinstance(loops, list | tuple):
        return (1,) * check_loops(loops)  # type: ignore[arg-type]
    check_loops(len(loops))
    if not all(hasattr(size, "__index__") and size >= 1 for size in loops):
        raise ModelError(f"loops: the sizes of time steps are whole numbers of at least 1, not {loops!r}")
    return tuple(loops)


def continued(values: Sequence[T], index: int) -> T:
    """`values[index]`. Beyond their end, the cycle that their second half shows goes on, or else the last value."""
    if index < len(values):
        return values[index]
    half = values[len(values) // 2 :]
    period = next((size for size in range(1, len(half) // 2 + 1) if half[size:] == half[:-size]), 1)
    return values[(index - len(values)) % period - period]


@dataclass(frozen=True)
class Layout:
    prelude: int
    core: int
    loops: int
    coda: int
    # The core layers that each loop runs, in order, where that is not each of them once. `cost.as_run` finds them.
    passes: tuple[tuple[int, ...], ...] = field(default=(), compare=False)

    @classmethod
    def parse(cls, text: str, key: str = "model.layout") -> "Layout":
        match = _PATTERN.fullmatch(re.sub(r"\s*([+xX×])\s*", r"\1", str(text).strip()))
        if not match or (match[1] is None) != (match[4] is None):
            raise ModelError(f"{key}: {text!r} is malformed; write p+sxK+c, such as 1+2x9+1, or sxK, such as 4x7")
        layout = cls(*(int(number or 0) for number in match.groups()))  # type: ignore[arg-type]
        if layout.core < 1 or layout.physical_depth > MAX_LAYERS:
            raise ModelError(f"{key}: {text!r} must have at least one core layer, and at most {MAX_LAYERS} layers")
        check_loops(layout.loops, key)
        return layout

    @property
    def physical_depth(self) -> int:
        return self.prelude + self.core + self.coda

    def executed_depth(self, loops: int | None = None) -> int:
        """Blocks run at `loops` loops, by default the training count."""
        loops = self.loops if loops is None else loops
        in_loops = sum(len(self.layers_of(loop)) for loop in range(loops)) if self.passes else self.core * loops
        return self.prelude + in_loops + self.coda

    def cached_depth(self, loops: int, kv_budget: int | None = None) -> int:
        """The layers of keys and values that a token leaves, if loops share `kv_budget` slots."""
        passes = ((loop % (kv_budget or loops), list(self.layers_of(loop))) for loop in range(loops))
        slots = {(slot, layer, layers[:at].count(layer)) for slot, layers in passes for at, layer in enumerate(layers)}
        return self.prelude + len(slots) + self.coda

    def executed_layers(self, loops: int) -> list[int]:
        """The physical layer of each executed block."""
        core = [self.prelude + layer for loop in range(loops) for layer in self.layers_of(loop)]
        return [*range(self.prelude), *core, *range(self.prelude + self.core, self.physical_depth)]

    def with_passes(self, passes: Sequence[Sequence[int]]) -> "Layout":
        return replace(self, passes=tuple(map(tuple, passes)))

    def layers_of(self, loop: int) -> Sequence[int]:
        """The core layers that run in this loop, counted from 0."""
        return continued(self.passes, loop) if self.passes else range(self.core)

    def regime(self, loops: int) -> str:
        return "under-unrolling" if loops < self.loops else "horizon" if loops == self.loops else "extrapolation"

    def __str__(self) -> str:
        return f"{self.prelude}+{self.core}x{self.loops}+{self.coda}"
