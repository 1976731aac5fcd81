"""History injection: Σ B_j(h_{ℓ−j} − h_ℓ), one map per lag, each starting at zero."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .scheme import Registry, Scheme

if TYPE_CHECKING:
    from .config import ModelConfig


class HistoryScheme(Scheme):
    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        shape = self.lag_shape(config.hidden_size)
        self.lags = nn.ParameterList(nn.Parameter(torch.zeros(shape)) for _ in range(config.history_window))

    def lag_shape(self, width: int) -> tuple[int, ...]:
        raise NotImplementedError

    def map(self, lag: Tensor, difference: Tensor) -> Tensor:
        return lag * difference

    def forward(self, x: Tensor, hidden: Tensor, earlier: tuple[Tensor, ...]) -> Tensor:
        """`x` plus the history term. `earlier` runs from lag 1, and is shorter than the window in the first loops."""
        for lag, past in zip(self.lags, earlier, strict=False):
            x = x + self.map(lag, past - hidden)
        return x


HISTORY: Registry[HistoryScheme] = Registry()


@HISTORY.add("scalar")
class ScalarHistory(HistoryScheme):
    def lag_shape(self, width: int) -> tuple[int, ...]:
        return (1,)


@HISTORY.add("channel")
class ChannelHistory(HistoryScheme):
    def lag_shape(self, width: int) -> tuple[int, ...]:
        return (width,)


@HISTORY.add("dense")
class DenseHistory(HistoryScheme):
    def lag_shape(self, width: int) -> tuple[int, ...]:
        return (width, width)

    def map(self, lag: Tensor, difference: Tensor) -> Tensor:
        return F.linear(difference, lag.to(difference.dtype))
