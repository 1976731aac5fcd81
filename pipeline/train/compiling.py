"""One compiled block serves every layer and every loop. The loop stays in Python, so a new count compiles nothing."""

import torch

from pipeline.model import LoopedLM
from pipeline.train.config import TrainSettings


def compile_blocks(model: LoopedLM, train: TrainSettings, device: torch.device) -> str | None:
    """Compile if the settings ask for it. If that is not possible, return why."""
    if not (device.type == "cuda" if train.compile is None else train.compile):
        return None
    if train.zero_stage == 3:
        return "ZeRO-3's hooks cannot be compiled"
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # torch raises many kinds, depending on which tool is missing
        return f"torch.compile found no working compiler ({str(error).strip().splitlines()[0]})"
    for block in model.blocks:
        block.compile(dynamic=False)
    return None
