"""A variant: the core is shared, but each loop has a low-rank adapter of its own beside it.

looped check qwen/4x7 plugins=[examples/loop_lora.py] model.variant=loop_lora model.options.rank=8
"""

from typing import ClassVar

from torch import Tensor, nn

from pipeline.extend import VARIANTS, Core, Linear, LoopState, ModelConfig, Variant


@VARIANTS.add("loop_lora")
class LoopLoRA(Variant):
    declared_options: ClassVar = {"rank": 8}

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width, rank = config.hidden_size, config.options["rank"]
        self.adapters = nn.ModuleList(
            nn.Sequential(Linear(width, rank, std=width**-0.5), Linear(rank, width, std=0))
            for _ in range(config.shape.loops)
        )

    def loop(self, x: Tensor, state: LoopState, core: Core) -> Tensor:
        adapter = self.adapters[min(state.loop, len(self.adapters) - 1)]  # beyond K, the last one again
        return core(x) + adapter(x)
