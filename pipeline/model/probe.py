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
import torch.nn.functional as F
from torch import Tensor

from .exact import ExactProducts, cpu_rounds_products
from .layout import MAX_LOOPS
from .state import Context, LoopState, Site

Model = Any  # a LoopedLM, whose module imports this one
Probe = dict[str, Any]

_TOKENS, _CHANNELS = 8, 8
_TOLERANCE = 1e-4  # of the values' size. Processors and versions of torch differ by about 1e-6
_JITTER, _MARGIN = 1e-6, 30


def take_probe(model: Model) -> Probe:
    """Record the model's outputs at K loops and beyond. A model that amplifies rounding gets a tolerance to match."""
    horizon = model.layout.loops
    points = []
    for loops in sorted({horizon, min(2 * horizon + 1, MAX_LOOPS)}):
        try:
            (values, head), (other, _) = _measure(model, loops), _measure(model, loops, _jitter)
        except Exception as error:  # a model whose plugin runs only at K, or only on a GPU, must still be saved
            warnings.warn(
                f"on a CPU the model fails at {loops} loops ({error!r}), so no probe guards that", stacklevel=1
            )
            continue
        tolerance = float(_TOLERANCE * values.abs().max() + _MARGIN * (values - other).abs().max())
        if math.isfinite(tolerance):
            rounded = {
                name: [round(x, 7) for x in each.tolist()] for name, each in (("values", values), ("head", head))
            }
            points.append({"loops": loops, "tolerance": tolerance, **rounded})
    return {"source": source_hash(), "points": points}


def find_change(model: Model, probe: Probe) -> tuple[int, str] | None:
    """The first loop count at which the code now computes something else, and a hash of what it computes."""
    found = [_measure(model, point["loops"]) for point in probe["points"]]
    for point, (values, head) in zip(probe["points"], found, strict=True):
        is_same = (values - torch.tensor(point["values"])).abs().max() <= point["tolerance"] + 1e-7
        if not (is_same and (head - torch.tensor(point.get("head", 0))).abs().max() <= _TOLERANCE):
            rounded = [f"{value:.3g}" for each in found for value in torch.cat(each).tolist()]
            return point["loops"], hashlib.sha256(repr([source_hash(), rounded]).encode()).hexdigest()[:16]
    return None


def outputs_of(model: Model, state: LoopState) -> Tensor:
    """The read-out and, as one more channel, any exit gate's logit."""
    gate = model.variant.exit_logit(hidden := model.read_out(state))
    return hidden if gate is None else torch.cat((hidden, gate[..., None]), -1)


@cache
def source_hash() -> str:
    """A hash of this package's files. While it is unchanged, a probe cannot have changed."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


@torch.no_grad()
def _measure(model: Model, loops: int, tap: Any = None) -> tuple[Tensor, Tensor]:
    """The model's outputs in brief, and how far its head is from a plain product, which is 0 unless it was edited."""
    places = torch.arange(_TOKENS, device="cpu")[None]
    # Positions far apart, so that the slow rotary pairs show too.
    context = Context(positions=places**3, tap=tap)
    with torch.autocast("cpu", enabled=False), ExactProducts() if cpu_rounds_products() else nullcontext():
        outputs = outputs_of(
            model, model.unroll(model.embed((7919 * places + 1) % model.config.vocab_size, loops, context))
        )
        fixed = torch.arange(model.config.hidden_size, device="cpu").square().float().sin()[None]
        plain = F.linear(fixed, model.head_matrix())
        scale = 10 / plain.abs().max().clamp(min=1e-30)  # logits as large as a trained model's, so that a cap shows
        head = (model.lm_head(scale * fixed) - scale * plain).abs().amax(-1) / 10
    # Each value averages a range of channels, so that every channel counts.
    return torch.cat([part.mean(-1)[0] for part in outputs.tensor_split(_CHANNELS, -1) if part.numel()]), head


def _jitter(site: Site, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
    pattern = torch.arange(site.depth, site.depth + x.numel(), device=x.device).square().float().sin()
    return block(x) * (1 + _JITTER * pattern.view_as(x))
