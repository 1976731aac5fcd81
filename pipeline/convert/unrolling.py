"""A looped model as a stock Llama or Qwen3, with one layer for each executed block."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from looped_common.errors import UserError
from pipeline.convert.architectures import MODEL_TYPES, SHARED_KEYS
from pipeline.model import LoopedLM, ModelConfig
from pipeline.model.block import ATTENTION, FEED_FORWARD, Modulation

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen": "Qwen3ForCausalLM"}
_BRANCHES = {
    ATTENTION: ("input_layernorm.weight", "self_attn.o_proj.weight"),
    FEED_FORWARD: ("post_attention_layernorm.weight", "mlp.down_proj.weight"),
}


def check_unrollable(config: ModelConfig) -> None:
    """Only what is known to fold into a stack of layers passes, so a new scheme is refused until it is listed here."""
    reasons = {
        f"the {config.variant} variant has layers that a stock model lacks": (
            config.variant not in ("standard", "loopformer")
        ),
        "initial-state injection feeds the prelude's output into every loop": config.initial != "none",
        "history injection feeds earlier loops' states into later ones": config.history != "none",
        "loop_norm puts a norm between loops": config.loop_norm,
        f"{config.time} is not known to act within a layer alone": (
            config.time not in ("none", "branch_gate", "adaln")
        ),
        "it adds noise to its state at inference": config.noise_at_inference and config.state_noise > 0,
        "transformers' Llama needs a hidden_size that is a multiple of num_attention_heads": (
            config.family == "llama" and config.hidden_size % config.num_attention_heads != 0
        ),
    }
    if found := [reason for reason, applies in reasons.items() if applies]:
        raise UserError(
            f"--unroll: no stock checkpoint can equal this model, because {', and '.join(found)}; "
            "export it without --unroll"
        )


def stock_config(config: ModelConfig, loops: int) -> dict[str, Any]:
    """The stock model's config.json, with RoPE under its older keys, which transformers 4 and 5 both read."""
    return {
        "architectures": [_ARCHITECTURES[config.family]],
        "model_type": MODEL_TYPES[config.family],
        "num_hidden_layers": config.shape.executed_depth(loops),
        "hidden_act": "silu",
        "attention_bias": False,
        **{key: getattr(config, key) for key in (*SHARED_KEYS, "rope_theta", "rope_scaling")},
    }


@torch.no_grad()
def stock_weights(model: LoopedLM, loops: int) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {
        "model.embed_tokens.weight": model.embed_tokens.weight,
        "model.norm.weight": model.get_parameter("norm.weight"),
    }
    if not model.config.tie_word_embeddings:
        weights["lm_head.weight"] = model.lm_head.weight
    for depth, (block, modulation) in enumerate(_executed_blocks(model, loops)):
        # Copies, because safetensors stores no tensor under two names.
        layer = {name: parameter.clone() for name, parameter in block.named_parameters()}
        for branch, (norm, output) in _BRANCHES.items():
            # g ⊙ W((1 + σ) ⊙ w ⊙ n): σ joins the norm's weight, and g scales the rows of the output matrix.
            layer[norm] = modulation.scaled(layer.get(norm, torch.ones(model.config.hidden_size)), branch)
            layer[output] = modulation.gated(layer[output].T, branch).T.contiguous()
        weights |= {f"model.layers.{depth}.{name}": tensor for name, tensor in layer.items()}
    return weights


def _executed_blocks(model: LoopedLM, loops: int) -> Iterator[tuple[nn.Module, Modulation]]:
    yield from ((block, Modulation()) for block in model.prelude)
    for loop in range(loops):
        gates = None if model.time is None else model.time(loop / loops, 1 / loops).blocks
        for block, (gate, scale) in zip(model.core, gates or [Modulation()] * len(model.core), strict=True):
            yield block, Modulation(model.config.branch_scale * (torch.ones(2, 1) if gate is None else gate), scale)
    yield from ((block, Modulation()) for block in model.coda)
