"""Parameters are always fp32. Only the large products run in bf16."""

from typing import Literal

import torch

Precision = Literal["auto", "bf16", "fp32"]


def resolve_precision(precision: Precision, device: torch.device) -> Precision:
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    enabled = resolve_precision(precision, device) == "bf16"
    # With one cached bf16 copy of a shared weight, its K gradients would be summed in bf16.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=not torch.is_grad_enabled())
