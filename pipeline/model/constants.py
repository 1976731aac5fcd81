"""Python numbers as a tensor that stays on its device."""

from functools import cache

import torch
from torch import Tensor


def constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Never change it in place. A copy from the host at each pass could not be part of a CUDA graph, as vLLM makes."""
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return _kept(values, dtype, device)


@cache
@torch.inference_mode(False)  # training may use it later
def _kept(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
