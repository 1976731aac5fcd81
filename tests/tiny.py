"""Small models for tests."""

import torch

from pipeline import LoopedLM, ModelConfig

WIDTHS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 97,
}

# Every conditioning scheme alone, some together, and both baselines.
SCHEMES = {
    "base": {},
    **{f"initial-{kind}": {"initial": kind} for kind in ("scalar", "channel", "residual_channel", "dense")},
    **{f"history-{kind}": {"history": kind} for kind in ("scalar", "channel", "dense")},
    **{kind: {"time": kind} for kind in ("loop_gate", "branch_gate", "adaln")},
    "h-lg": {"history": "channel", "time": "loop_gate"},
    "i-h-lg": {"initial": "channel", "history": "channel", "time": "loop_gate", "family": "llama"},
    "i-h-adaln": {"initial": "dense", "history": "dense", "time": "adaln"},
    "noise": {"initial": "scalar", "state_noise": 0.3, "noise_at_inference": True},
    "loopformer": {"variant": "loopformer", "layout": "2x4", "family": "llama"},
    "huginn": {"variant": "huginn", "family": "llama"},
}
# What other looped models do.
FIELD = {
    "ouro": {"variant": "ouro", "layout": "2x4", "family": "llama"},
    "ouro-h-adaln": {"variant": "ouro", "history": "channel", "time": "adaln"},
    "loop-norm": {"loop_norm": True, "layout": "2x4"},
    "loop-norm-h-lg": {"loop_norm": True, "history": "channel", "time": "loop_gate"},
    "parcae": {"initial": "parcae"},
    "scaled": {"residual_scale": "inverse_k"},
    "scaled-bg": {"residual_scale": 0.7, "time": "branch_gate"},
}
# Models with a state of their own, experts, or layers that see different things.
RECENT = {
    "lanes": {"lanes": 2},
    "experts": {"experts": {"count": 4, "active": 2, "width": 12, "parts": ["prelude", "core"], "balance_weight": 0.1}},
    "dory": {"variant": "dory", "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    "retrofit": {"loop_mix": True, "variant": "loop_lora", "options": {"rank": 2}},
    "window": {"sliding_window": 3, "rope_scaling": {"rope_type": "linear", "factor": 2}},
}


def tiny_config(**settings):
    return ModelConfig(**{"family": "qwen", "layout": "1+2x4+1", **WIDTHS, **settings})


def tiny_model(seed=0, **settings):
    """In evaluation mode, with every parameter moved off its starting value, so that no adapter is a no-op."""
    torch.manual_seed(seed)
    model = LoopedLM(tiny_config(**settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_dense_adapter = parameter.ndim == 2 and name.startswith(("initial.", "history."))
            is_small = is_dense_adapter or name.endswith(("sqk", "s_gate", "logit_scale"))
            parameter.add_(torch.randn_like(parameter), alpha=0.03 if is_small else 0.1)
    return model.eval()


def random_ids(batch=2, length=12, seed=1, vocab_size=WIDTHS["vocab_size"]):
    return torch.randint(vocab_size, (batch, length), generator=torch.Generator().manual_seed(seed))
