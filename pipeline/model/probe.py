"""A few numbers that a model computed when it was saved, to tell whether today's code still computes them."""

import hashlib
import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .config import ModelConfig
from .exact import ExactProducts, cpu_rounds_products
from .layout import MAX_LOOPS
from .state import Context, Site

# Takes token ids, a loop count and a context, and returns the read-out.
Run = Callable[[Tensor, int, Context], Tensor]
Probe = dict[str, Any]

_TOKENS, _CHANNELS = 8, 8
_TOLERANCE = 1e-4  # of the values' size. Processors and versions of torch differ by about 1e-6
_JITTER, _MARGIN = 1e-6, 30


def take_probe(run: Run, config: ModelConfig) -> Probe:
    """At K loops and beyond. A model that amplifies rounding gets a tolerance to match."""
    horizon = config.shape.loops
    points = []
    for loops in sorted({horizon, min(2 * horizon + 1, MAX_LOOPS)}):
        try:
            values, other = _measure(run, config, loops), _measure(run, config, loops, _jitter)
        except Exception as error:  # a plugin that runs only at K, or only on a GPU, must not lose its weights
            warnings.warn(
                f"on a CPU the model fails at {loops} loops ({error!r}), so no probe guards that", stacklevel=1
            )
            continue
        tolerance = float(_TOLERANCE * values.abs().max() + _MARGIN * (values - other).abs().max())
        if math.isfinite(tolerance):
            points.append({"loops": loops, "tolerance": tolerance, "values": [round(x, 7) for x in values.tolist()]})
    return {"source": source_hash(), "points": points}


def find_change(run: Run, config: ModelConfig, probe: Probe) -> tuple[int, str] | None:
    """The first loop count at which the code now computes something else, and a hash of what it computes."""
    found = [_measure(run, config, point["loops"]) for point in probe["points"]]
    for point, values in zip(probe["points"], found, strict=True):
        if not (values - torch.tensor(point["values"])).abs().max() <= point["tolerance"] + 1e-7:
            rounded = [f"{value:.3g}" for each in found for value in each.tolist()]
            return point["loops"], hashlib.sha256(repr([source_hash(), rounded]).encode()).hexdigest()[:16]
    return None


@cache
def source_hash() -> str:
    """Of this package's files. While it stands, a probe cannot have changed."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


@torch.no_grad()
def _measure(run: Run, config: ModelConfig, loops: int, tap: Any = None) -> Tensor:
    places = torch.arange(_TOKENS, device="cpu")[None]
    # Positions far apart, so that the slow rotary pairs show too.
    context = Context(positions=places**3, tap=tap)
    with torch.autocast("cpu", enabled=False), ExactProducts() if cpu_rounds_products() else nullcontext():
        read_out = run((7919 * places + 1) % config.vocab_size, loops, context)
    # Each value sums a stretch of channels, so that none goes unseen.
    return torch.cat([part.mean(-1)[0] for part in read_out.tensor_split(_CHANNELS, -1) if part.numel()])


def _jitter(site: Site, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
    pattern = torch.arange(site.depth, site.depth + x.numel(), device=x.device).square().float().sin()
    return block(x) * (1 + _JITTER * pattern.view_as(x))
