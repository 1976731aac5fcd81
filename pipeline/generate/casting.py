"""Preparing a model to decode: its weights in the type and the form in which they are multiplied."""

import torch
from torch import nn

from pipeline.model import LoopedLM
from pipeline.model.block import Head, Linear, RMSNorm
from pipeline.model.experts import MixtureOfExperts
from pipeline.runtime.devices import Precision, expect_changing_shapes, forbid_tf32, resolve_precision


def cast_for_decoding(model: LoopedLM, precision: Precision) -> LoopedLM:
    """Cast `model` in place, so that it computes without autocast what it did under autocast."""
    expect_changing_shapes()
    forbid_tf32()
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
    # A CPU's head multiplies in fp32, so it would widen a rounded matrix again for every token.
    names = ["weight"] if isinstance(module, Head) and module.weight.is_cuda else []
    if type(module) in (Linear, MixtureOfExperts):
        names = [name for name, _ in module.named_parameters(recurse=False)]
    for name in names:  # new parameters, so that an embedding tied to the head is not rounded with it
        setattr(module, name, nn.Parameter(module.get_parameter(name).detach().bfloat16()))


def _without_casts(module: nn.Module) -> nn.Module:
    """torch's layer with the same weights. In fp32 our casts do nothing, yet take a tenth of a small model's time."""
    plain: nn.Module
    with torch.device("meta"):
        if type(module) is Linear or type(module) is Head:  # a plugin's subclass may compute something else
            plain = nn.Linear(module.in_features, module.out_features, bias=False)
        elif type(module) is RMSNorm and module.weight is not None:
            plain = nn.RMSNorm(len(module.weight), module.eps)
        else:
            return module
    for name, parameter in module.named_parameters():
        setattr(plain, name, parameter)
    return plain
