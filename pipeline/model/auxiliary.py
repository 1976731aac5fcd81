"""Auxiliary losses and logged values, which any part of a model may report while it trains.

Each value is averaged over its sequence's tokens first. A step's mean over sequences is then the same however they are
split among micro-batches and ranks.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .errors import ModelError

T = TypeVar("T")


class Note(NamedTuple):
    name: str
    means: Tensor  # [batch, ...]
    weight: float | None  # None if it is only logged
    combine: Callable[[Tensor], Tensor] | None
    place: str = ""  # such as loop3


class _Open(threading.local):
    """Each thread has its own, since a checkpoint's probe runs a model while training goes on."""

    def __init__(self) -> None:
        # Compiled code would not notice a change of these if they began as attributes of the class.
        self.notes: list[Note] | None = None
        self.is_padding: Tensor | None = None


_open = _Open()
# Reentrant checkpointing reduces a shared weight's gradient once per use, which ZeRO-2 cannot take.
_recomputed: Callable[..., Any] = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def _called(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)  # the compiler cannot trace operator.call


def add_loss(name: str, values: Tensor, weight: float, combine: Callable[[Tensor], Tensor] | None = None) -> None:
    """Add `weight` times the mean of `values`, [batch, length], to the objective, and log that mean as `name`.

    All calls with one name are averaged. With `combine`, `values` may have more axes, and `combine` turns their mean
    over tokens and calls, [batch, ...], into each sequence's loss.
    """
    if _open.notes is not None:
        _open.notes.append(Note(name, _sequence_means(name, values), weight, combine))


def log_value(name: str, values: Tensor) -> None:
    """Log the mean of `values`, [batch, length] or [batch, length, n], for each loop."""
    if _open.notes is not None:
        _open.notes.append(Note(name, _sequence_means(name, values.detach()), None, None))


def _sequence_means(name: str, values: Tensor) -> Tensor:
    if values.ndim < 2:
        raise ModelError(f"{name}: give a value for each token, as [batch, length], not {list(values.shape)}")
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if _open.is_padding is None or values.shape[:2] != _open.is_padding[:, -values.shape[1] :].shape:
        return values.mean(1)
    is_real = ~_open.is_padding[:, -values.shape[1] :].reshape(*values.shape[:2], *[1] * (values.ndim - 2))
    return values.where(is_real, 0).sum(1) / is_real.sum(1).clamp(min=1)


def collect(is_padding: Tensor | None, function: Callable[..., T], *arguments: Any) -> tuple[T, list[Note]]:
    """The function's result, and all that was reported during it."""
    outer, notes = (_open.notes, _open.is_padding), list[Note]()
    _open.notes, _open.is_padding = notes, is_padding
    try:
        return function(*arguments), notes
    finally:
        _open.notes, _open.is_padding = outer


def call(function: Callable[..., T], *arguments: Any, recompute: bool, place: str = "") -> T:
    """Call a part of the model. With `recompute`, the backward pass calls it again, and its reports count once."""
    run = _recomputed if recompute and torch.is_grad_enabled() else _called
    if (outer := _open.notes) is None:
        return run(function, *arguments)
    # A list for each call, so that compiled code always finds it empty.
    result, notes = run(collect, _open.is_padding, function, *arguments)
    outer += [note._replace(place=note.place or place) for note in notes]
    return result


def summarize(notes: list[Note]) -> tuple[Tensor | None, dict[str, Tensor]]:
    """The weighted sum of the losses, if there are any, and each value to log, as means over the sequences."""
    groups: dict[str, list[Note]] = defaultdict(list)
    for note in notes:
        groups[f"{note.name}/{note.place}" if note.weight is None and note.place else note.name].append(note)
    losses, logged = [], dict[str, Tensor]()
    for name, (first, *others) in groups.items():
        if len({(each.weight, getattr(each.combine, "__code__", each.combine)) for each in (first, *others)}) > 1:
            raise ModelError(f"{name}: is reported with different weights or functions; give each its own name")
        means = torch.stack([each.means for each in (first, *others)]).mean(0)
        mean = (first.combine(means) if first.combine else means).mean(0)
        if first.weight is not None:
            if mean.ndim:
                raise ModelError(f"{name}: a loss has one value for each token, unless `combine` makes one of them")
            losses.append(first.weight * mean)
        parts = enumerate(mean.detach().flatten())
        logged |= {f"{name}/{index}": each for index, each in parts} if mean.ndim else {name: mean.detach()}
    return torch.stack(losses).sum() if losses else None, logged
