"""Settling a model's number formats once, so that decoding does not pay for them at every token."""

import torch
from torch import nn

from pipeline.model import LoopedLM
from pipeline.model.layers import Linear, RMSNorm
from pipeline.runtime.hardware import expect_changing_shapes
from pipeline.runtime.precision import Precision, resolve_precision


def cast_for_decoding(model: LoopedLM, precision: Precision) -> LoopedLM:
    """Changes `model` in place. It then computes what it did under autocast, without needing it."""
    expect_changing_shapes()
    is_bf16 = resolve_precision(precision, model.lm_head.weight.device) == "bf16"
    for name, module in list(model.named_modules()):
        if not name.startswith(("prelude.", "core.", "coda.", "lm_head")):
            continue  # the embedding, the adapters and the final norm stay as they are
        if is_bf16:
            _round_matrix(module)
        else:
            model.set_submodule(name, _without_casts(module))
    return model


def _round_matrix(module: nn.Module) -> None:
    if isinstance(module, Linear):
        # New parameters, so that an embedding tied to the head is not rounded with it.
        for name, parameter in list(module.named_parameters()):
            setattr(module, name, nn.Parameter(parameter.detach().bfloat16()))


def _without_casts(module: nn.Module) -> nn.Module:
    """torch's layer with the same weights. In fp32 our casts do nothing, yet take a tenth of a small model's time."""
    plain: nn.Module
    with torch.device("meta"):
        if isinstance(module, Linear):
            plain = nn.Linear(module.in_features, module.out_features, bias=False)
        elif isinstance(module, RMSNorm) and module.weight is not None:
            plain = nn.RMSNorm(len(module.weight), module.eps)
        else:
            return module
    for name, parameter in module.named_parameters():
        setattr(plain, name, parameter)
    return plain
