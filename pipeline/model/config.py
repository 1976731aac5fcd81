"""What a model is: a family of widths, a layout, and its conditioning."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from .errors import ModelError, check_choice, check_known, with_defaults
from .layout import MAX_LOOPS, Layout
from .registry import EXTENSIONS, HISTORY, INITIAL, LOADED, TIME, VARIANTS
from .rope import check_scaling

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
FULL, SLIDING = "full_attention", "sliding_attention"

_FROM_FAMILY: Any = object()
# By the format version that brought them, the keys that files and hashes leave out while they have these values.
_OPTIONAL_KEYS: dict[int, dict[str, Any]] = {
    2: {"loop_norm": False, "residual_scale": 1.0, "options": {}, "plugins": ()},
    3: {"qkv_bias": False, "sliding_window": None, "layer_types": None},
}
_PARTS = {"variant": VARIANTS, "initial": INITIAL, "history": HISTORY, "time": TIME}
_LARGEST = {
    "hidden_size": 2**17,
    "intermediate_size": 2**19,
    "num_attention_heads": 2**12,
    "num_key_value_heads": 2**12,
    "head_dim": 2**12,
    "vocab_size": 2**24,
    "history_window": MAX_LOOPS,
    "max_position_embeddings": 2**27,
    "sliding_window": 2**27,
}


class _TakesExtensions(type):
    """Lets each extension's name be a keyword, like the config's own keys."""

    def __call__(cls: Any, **keys: Any) -> Any:
        return super().__call__(**cls.gathered(keys))


@dataclass(frozen=True, kw_only=True)
class ModelConfig(metaclass=_TakesExtensions):
    """docs/models.md describes every key. Keys that are left out come from the family, under transformers' names."""

    family: str
    layout: str
    variant: str = "standard"

    initial: str = "none"
    history: str = "none"
    history_window: int = 2
    time: str = "none"
    state_noise: float = 0.0
    loop_norm: bool = False
    residual_scale: float | str = 1.0

    options: dict[str, Any] = field(default_factory=dict)  # the keys that its parts declare, or read
    extensions: dict[str, Any] = field(default_factory=dict)  # configs and files write these beside the other keys
    plugins: tuple[str, ...] = ()  # the hashes of the plugins that supply the parts named above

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
    qkv_bias: bool = False
    sliding_window: int | None = None
    layer_types: list[str] | None = None  # repeated over the physical layers. By default, a window applies to all
    initializer_range: float = 0.02
    max_position_embeddings: int | None = None

    def __post_init__(self) -> None:
        check_choice("model.family", self.family, FAMILIES)
        self._keep_needed_plugins()
        # A stored config is complete, and can be read without running the plugins that it names.
        is_loaded = all(code in LOADED for code in self.plugins)
        defaults = FAMILIES[self.family] | (self.part("variant").defaults if is_loaded else {})
        for key in fields(self):
            if getattr(self, key.name) is _FROM_FAMILY:
                object.__setattr__(self, key.name, defaults[key.name])
        object.__setattr__(self, "layout", str(Layout.parse(self.layout)))
        object.__setattr__(self, "rope_scaling", check_scaling(self.rope_scaling))
        self._check_types()
        self._check_sizes()
        self._check_conditioning()
        if is_loaded:
            self._settle_declared_keys()
            for part in (self.part("variant"), *self.extension_parts().values()):
                part.check(self)

    @classmethod
    def gathered(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        """`keys` as the fields take them, with all that are no field under `extensions`."""
        own = {key: value for key, value in keys.items() if key in cls.__dataclass_fields__}
        others = {key: value for key, value in keys.items() if key not in own}
        if not isinstance(given := own.get("extensions", {}), Mapping):
            raise ModelError(f"model.extensions: takes keys of its own, not {given!r}")
        return own | {"extensions": {**given, **others}}

    def part(self, key: str) -> Any:
        """The class that `variant`, `initial`, `history` or `time` names, or None."""
        name = getattr(self, key)
        return None if name == "none" and key != "variant" else _PARTS[key].find(name, self.plugins)

    def extension_parts(self) -> dict[str, Any]:
        """The class of each extension that is in use, from the innermost out."""
        return {name: EXTENSIONS.find(name, self.plugins) for name in self.extensions}

    def declared_options(self) -> dict[str, Any]:
        parts = (*filter(None, map(self.part, _PARTS)), *self.extension_parts().values())
        return {key: default for part in parts for key, default in part.declared_options.items()}

    def all_keys(self) -> dict[str, Any]:
        content = asdict(self)
        extensions = content.pop("extensions")
        return content | extensions

    def as_dict(self) -> dict[str, Any]:
        """The config as files and hashes hold it."""
        unused = [pair for keys in _OPTIONAL_KEYS.values() for pair in keys.items()]
        content = {key: value for key, value in self.all_keys().items() if (key, value) not in unused}
        return content | ({"plugins": list(self.plugins)} if self.plugins else {})

    @property
    def format_version(self) -> int:
        """The lowest version whose readers know all the keys in use."""
        used = self.as_dict().keys()
        return 3 if self.extensions else max((n for n, keys in _OPTIONAL_KEYS.items() if used & keys.keys()), default=1)

    def is_sliding(self, layer: int) -> bool:
        """Whether this physical layer's attention has a window."""
        kinds = self.layer_types or [SLIDING if self.sliding_window else FULL]
        return kinds[layer % len(kinds)] == SLIDING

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

    @property
    def has_exit_gate(self) -> bool:
        return self.part("variant").exit_logit is not VARIANTS["standard"].exit_logit

    @property
    def branch_scale(self) -> float:
        """The factor on each core branch. It follows the training loop count, whatever the count at inference."""
        return 1 / self.shape.loops if self.residual_scale == "inverse_k" else float(self.residual_scale)

    def _keep_needed_plugins(self) -> None:
        given = self.plugins
        if not (isinstance(given, list | tuple) and all(re.fullmatch("[0-9a-f]{16}", str(code)) for code in given)):
            raise ModelError("model.plugins: takes what load_plugin() returns; a config file has `plugins:` at its top")
        needed = {registry.provider(getattr(self, key), given) for key, registry in _PARTS.items()}
        needed |= {EXTENSIONS.provider(name, given) for name in self.extensions}
        object.__setattr__(self, "plugins", tuple(code for code in given if code in needed or code not in LOADED))

    def _settle_declared_keys(self) -> None:
        known = EXTENSIONS.parts(self.plugins)
        check_known("model", self.extensions, [*(key.name for key in fields(self) if key.name != "extensions"), *known])
        given = {
            name: value for name, value in sorted(self.extensions.items()) if value is not None and value is not False
        }
        settled = {name: known[name].settle(f"model.{name}", value) for name, value in given.items()}
        object.__setattr__(self, "extensions", {name: value for name, value in settled.items() if value is not None})
        self._keep_needed_plugins()
        object.__setattr__(self, "options", with_defaults("model.options", self.options, self.declared_options()))

    def _check_types(self) -> None:
        """Values from Python and config.json arrive unchecked, and the text "false" would count as true."""
        for key in fields(self):
            value = getattr(self, key.name)
            if key.type is bool and not isinstance(value, bool):
                raise ModelError(f"model.{key.name}: must be true or false, not {value!r}")
            if key.type is float and (isinstance(value, bool) or not isinstance(value, int | float)):
                raise ModelError(f"model.{key.name}: must be a number, not {value!r}")
        for name, section in {"options": "model.options", "extensions": "model"}.items():
            try:
                object.__setattr__(self, name, json.loads(json.dumps({**getattr(self, name)}, allow_nan=False)))
            except (TypeError, ValueError) as error:
                raise ModelError(f"{section}: takes keys with values that JSON can hold ({error})") from error
        if self.layer_types is not None and not (isinstance(self.layer_types, list) and self.layer_types):
            raise ModelError(f"model.layer_types: must be null, or a list of {FULL} and {SLIDING}")
        for kind in self.layer_types or ():
            check_choice("model.layer_types", kind, [FULL, SLIDING])

    def _check_sizes(self) -> None:
        for key, largest in _LARGEST.items():
            if (value := getattr(self, key)) is None and key in ("max_position_embeddings", "sliding_window"):
                continue
            if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= largest:
                raise ModelError(f"model.{key}: must be a whole number from 1 to {largest:,}, not {value!r}")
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
        scale = self.residual_scale
        if scale != "inverse_k" and (
            isinstance(scale, bool) or not (isinstance(scale, int | float) and 0 < scale < math.inf)
        ):
            raise ModelError(f"model.residual_scale: must be inverse_k or a positive number, not {scale!r}")
        check_choice("model.injection_order", self.injection_order, ["parallel", "history_first"])
        check_choice("model.loop_gate_base", self.loop_gate_base, ["state", "input"])
        if not 0 <= self.state_noise < math.inf:
            raise ModelError(f"model.state_noise: must be 0 or more, not {self.state_noise!r}")
        if type(self.noise_seed) is not int or not 0 <= self.noise_seed < 2**63:
            raise ModelError(f"model.noise_seed: must be a whole number from 0 to 2^63 - 1, not {self.noise_seed!r}")
