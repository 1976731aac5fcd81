"""What a model is: a family of widths, a layout, and its conditioning."""

import math
from dataclasses import dataclass, fields
from typing import Any

from .errors import ModelError, check_choice
from .layout import Layout
from .registry import HISTORY, INITIAL, TIME, VARIANTS

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {
        "hidden_size": 1536,
        "intermediate_size": 5376,
        "num_attention_heads": 12,
        "num_key_value_heads": 3,
        "head_dim": 128,
        "vocab_size": 128_256,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "qwen": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_936,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
        "rope_scaling": None,
    },
}
DEFAULT_CONTEXT_LENGTH = 2048
LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

_FROM_FAMILY: Any = object()
_COUNTS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """docs/models.md describes every key. Those left out come from the family, under transformers' names."""

    family: str
    layout: str
    variant: str = "standard"

    initial: str = "none"
    history: str = "none"
    history_window: int = 2
    time: str = "none"
    state_noise: float = 0.0

    # Points on which the paper is silent.
    injection_order: str = "parallel"
    loop_gate_base: str = "state"
    noise_at_inference: bool = False
    noise_in_injection: bool = False
    noise_seed: int = 0

    hidden_size: int = _FROM_FAMILY
    intermediate_size: int = _FROM_FAMILY
    num_attention_heads: int = _FROM_FAMILY
    num_key_value_heads: int = _FROM_FAMILY
    head_dim: int = _FROM_FAMILY
    vocab_size: int = _FROM_FAMILY
    tie_word_embeddings: bool = _FROM_FAMILY
    rms_norm_eps: float = _FROM_FAMILY
    rope_theta: float = _FROM_FAMILY
    rope_scaling: dict[str, Any] | None = _FROM_FAMILY
    initializer_range: float = 0.02
    max_position_embeddings: int | None = None

    def __post_init__(self) -> None:
        check_choice("model.family", self.family, FAMILIES)
        check_choice("model.variant", self.variant, VARIANTS)
        defaults = FAMILIES[self.family] | VARIANTS[self.variant].defaults
        for field in fields(self):
            if getattr(self, field.name) is _FROM_FAMILY:
                object.__setattr__(self, field.name, defaults[field.name])
        object.__setattr__(self, "layout", str(Layout.parse(self.layout)))
        object.__setattr__(self, "rope_scaling", _check_scaling(self.rope_scaling))
        self._check_types()
        self._check_sizes()
        self._check_conditioning()
        VARIANTS[self.variant]().check(self)

    @property
    def shape(self) -> Layout:
        return Layout.parse(self.layout)

    @property
    def context_length(self) -> int:
        """The longest input that evaluation and generation give the model. Training sets it to the data's."""
        return self.max_position_embeddings or DEFAULT_CONTEXT_LENGTH

    @property
    def qk_norm(self) -> bool:
        return self.family == "qwen"

    def _check_types(self) -> None:
        """Python and config.json come here unchecked, and the text "false" would count as true."""
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool and not isinstance(value, bool):
                raise ModelError(f"model.{field.name}: must be true or false, not {value!r}")
            if field.type is float and (isinstance(value, bool) or not isinstance(value, int | float)):
                raise ModelError(f"model.{field.name}: must be a number, not {value!r}")

    def _check_sizes(self) -> None:
        optional = () if self.max_position_embeddings is None else ("max_position_embeddings",)
        for key in (*_COUNTS, "history_window", *optional):
            value = getattr(self, key)
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise ModelError(f"model.{key}: must be a whole number of at least 1, not {value!r}")
        for key in ("rms_norm_eps", "rope_theta", "initializer_range"):
            if not 0 < getattr(self, key) < math.inf:
                raise ModelError(f"model.{key}: must be a positive number, not {getattr(self, key)!r}")
        if self.head_dim % 2:
            raise ModelError(f"model.head_dim: must be even for rotary positions, not {self.head_dim}")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ModelError(
                f"model.num_key_value_heads: {self.num_key_value_heads} must divide "
                f"model.num_attention_heads ({self.num_attention_heads}); set both"
            )

    def _check_conditioning(self) -> None:
        check_choice("model.initial", self.initial, ["none", *INITIAL])
        check_choice("model.history", self.history, ["none", *HISTORY])
        check_choice("model.time", self.time, ["none", *TIME])
        check_choice("model.injection_order", self.injection_order, ["parallel", "history_first"])
        check_choice("model.loop_gate_base", self.loop_gate_base, ["state", "input"])
        if not 0 <= self.state_noise < math.inf:
            raise ModelError(f"model.state_noise: must be 0 or more, not {self.state_noise!r}")
        if type(self.noise_seed) is not int or not 0 <= self.noise_seed < 2**63:
            raise ModelError(f"model.noise_seed: must be a whole number from 0 to 2^63 - 1, not {self.noise_seed!r}")


def _check_scaling(scaling: dict[str, Any] | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    is_llama3 = isinstance(scaling, dict) and scaling.get("rope_type") == "llama3"
    if not is_llama3 or set(scaling) != {"rope_type", *LLAMA3_KEYS}:
        raise ModelError(f"model.rope_scaling: must be null, or have rope_type: llama3 and {', '.join(LLAMA3_KEYS)}")
    if not all(isinstance(scaling[key], int | float) and 0 < scaling[key] < math.inf for key in LLAMA3_KEYS):
        raise ModelError(f"model.rope_scaling: {', '.join(LLAMA3_KEYS)} must be positive numbers")
    if scaling["low_freq_factor"] >= scaling["high_freq_factor"]:
        raise ModelError("model.rope_scaling: low_freq_factor must be below high_freq_factor")
    return dict(scaling)
