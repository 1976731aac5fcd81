"""One compiled block serves every layer and every loop. The loop stays in Python, so a new count compiles nothing."""

import torch

from pipeline.model import LoopedLM


def compile_blocks(model: LoopedLM, device: torch.device) -> str | None:
    """If that is not possible, leave the model as it is and return why."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # torch raises many kinds, depending on which tool is missing
        return f"torch.compile found no working compiler ({str(error).strip().splitlines()[0]})"
    # History has a graph for each number of lags in reach. Past the limit, torch would silently stop compiling.
    torch._dynamo.config.recompile_limit = 64
    for module in (*model.blocks, model.initial, model.history):
        if module is not None:
            module.compile(dynamic=False)
    return None
