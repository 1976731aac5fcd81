"""A looped model as a stock Llama or Qwen, with one layer for each executed block."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from looped_common.errors import UserError
from pipeline.convert.architectures import EXPERT_KEYS, SHARED_KEYS
from pipeline.model import LoopedLM, ModelConfig
from pipeline.model.block import ATTENTION, FEED_FORWARD, Modulation
from pipeline.model.config import FULL, SLIDING
from pipeline.model.experts import expert_width, sparse_layers

_ARCHITECTURES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}
_BRANCHES = {
    ATTENTION: ("input_layernorm.weight", "self_attn.o_proj.weight"),
    FEED_FORWARD: ("post_attention_layernorm.weight", "down_proj.weight"),
}


def _model_type(config: ModelConfig) -> str:
    if config.family == "llama":
        return "qwen2" if config.qkv_bias else "llama"
    return "qwen3_moe" if "experts" in config.extensions else "qwen3"


def check_unrollable(config: ModelConfig) -> None:
    """Only what is known to fold into a stack of layers passes, so a new scheme is refused until it is listed here."""
    kind, slides = _model_type(config), set(map(config.is_sliding, range(config.shape.physical_depth)))
    reasons = {
        **{f"model.{name} is not known to fold into layers": name != "experts" for name in config.extensions},
        "only Qwen3's layers come with experts": "experts" in config.extensions and kind != "qwen3_moe",
        "no stock layer has both qkv_bias and Qwen3's norms": config.qkv_bias and config.qk_norm,
        f"{_ARCHITECTURES[kind]} has no such sliding windows": (
            (kind == "llama" and True in slides) or (kind == "qwen3_moe" and len(slides) > 1)
        ),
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
            kind == "llama" and config.hidden_size % config.num_attention_heads != 0
        ),
    }
    if found := [reason for reason, applies in reasons.items() if applies]:
        raise UserError(
            f"--unroll: no stock checkpoint can equal this model, because {', and '.join(found)}; "
            "export it without --unroll"
        )


def stock_config(config: ModelConfig, loops: int) -> dict[str, Any]:
    """The stock model's config.json, with RoPE under its older keys, which transformers 4 and 5 both read."""
    kind, layers = _model_type(config), config.shape.executed_layers(loops)
    more: dict[str, Any] = {}
    if any(map(config.is_sliding, layers)):
        more |= {"use_sliding_window": True, "sliding_window": config.sliding_window}
        more |= {"layer_types": [SLIDING if config.is_sliding(layer) else FULL for layer in layers]}
    if experts := config.extensions.get("experts"):
        more |= {theirs: experts[ours] for ours, theirs in EXPERT_KEYS.items()}
        more |= {"moe_intermediate_size": expert_width(config)}
        more |= {"mlp_only_layers": [at for at, layer in enumerate(layers) if layer not in sparse_layers(config)]}
    return more | {
        "architectures": [f"{_ARCHITECTURES[kind]}ForCausalLM"],
        "model_type": kind,
        "num_hidden_layers": len(layers),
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
        layer = {name: each.clone() for name, each in block.named_parameters() if each.ndim < 3}
        for name, stack in ((name, each) for name, each in block.named_parameters() if each.ndim == 3):
            matrices = enumerate(map(Tensor.clone, stack))
            layer |= {f"mlp.experts.{number}.{name.removeprefix('mlp.')}.weight": each for number, each in matrices}
        for branch, (norm, output) in _BRANCHES.items():
            # g ⊙ W((1 + σ) ⊙ w ⊙ n): σ joins the norm's weight, and g scales the rows of the output matrix.
            layer[norm] = modulation.scaled(layer.get(norm, torch.ones(model.config.hidden_size)), branch)
            for name in [name for name in layer if name.endswith(output)]:
                layer[name] = modulation.gated(layer[name].T, branch).T.contiguous()
        weights |= {f"model.layers.{depth}.{name}": tensor for name, tensor in layer.items()}
    return weights


def _executed_blocks(model: LoopedLM, loops: int) -> Iterator[tuple[nn.Module, Modulation]]:
    yield from ((block, Modulation()) for block in model.prelude)
    for loop in range(loops):
        gates = None if model.time is None else model.time(loop / loops, 1 / loops).blocks
        for block, (gate, scale) in zip(model.core, gates or [Modulation()] * len(model.core), strict=True):
            yield block, Modulation(model.config.branch_scale * (torch.ones(2, 1) if gate is None else gate), scale)
    yield from ((block, Modulation()) for block in model.coda)
