"""The paper's model at a size that a CPU can time."""

import torch

from pipeline import LoopedLM, ModelConfig

_SCALED_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")


def scaled_qwen(shrink: int) -> LoopedLM:
    """Qwen 4x7 with its widths and vocabulary divided alike, which keeps the head's share of the work."""
    full = ModelConfig(family="qwen", layout="4x7")
    torch.manual_seed(0)
    sizes = {key: getattr(full, key) // shrink for key in _SCALED_KEYS}
    return LoopedLM(ModelConfig(family="qwen", layout="4x7", **sizes)).eval()
