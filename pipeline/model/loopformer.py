"""LoopFormer (Jeddi et al.): every block is gated by embeddings of the time and the step size."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block import Block, Modulation
from .errors import ModelError
from .layers import Linear, at_least_fp32
from .timing import Gates, TimeScheme
from .variant import Variant, refuse_conditioning

if TYPE_CHECKING:
    from .config import ModelConfig

_FREQUENCIES = 128


class UnweightedNormBlock(Block):
    weighted_norms = False


class ScalarEmbedding(nn.Module):
    def __init__(self, config: "ModelConfig") -> None:
        super().__init__()
        self.input = Linear(2 * _FREQUENCIES, config.hidden_size, config.initializer_range, bias=True)
        self.output = Linear(config.hidden_size, config.hidden_size, config.initializer_range, bias=True)

    def forward(self, value: float) -> Tensor:
        angles = value * 10_000 ** -(torch.arange(_FREQUENCIES, dtype=torch.float64) / _FREQUENCIES)
        features = torch.cat((angles.cos(), angles.sin())).to(self.input.weight.device, non_blocking=True)
        return self.output(F.silu(self.input(features)))


class LoopFormerTime(TimeScheme):
    def __init__(self, config: "ModelConfig") -> None:
        super().__init__(config)
        width = config.hidden_size
        self.embed_time = ScalarEmbedding(config)
        self.embed_step = ScalarEmbedding(config)
        self.maps = nn.ModuleList(Linear(width, 4 * width, std=0, bias=True) for _ in range(config.shape.core))

    def forward(self, t: float, delta: float) -> Gates:
        condition = F.silu(self.embed_time(t) + self.embed_step(delta))
        return Gates(
            blocks=[Modulation(*at_least_fp32(block_map(condition)).view(2, 2, -1)) for block_map in self.maps]
        )

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.maps.parameters() if parameter.ndim == 2]


class LoopFormer(Variant):
    block = UnweightedNormBlock

    def check(self, config: "ModelConfig") -> None:
        refuse_conditioning(config)
        if config.shape.prelude or config.shape.coda:
            raise ModelError("model.layout: model.variant loopformer has no prelude or coda; write sxK, such as 3x4")

    def time(self, config: "ModelConfig") -> TimeScheme:
        return LoopFormerTime(config)
