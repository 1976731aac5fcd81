"""The architectures that import reads: what each one's config and tensors are in Looped's terms."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from looped_common.errors import UserError
from looped_common.progress import warn
from pipeline.convert.pretrained import Pretrained
from pipeline.model import ModelConfig, ModelError

# A Looped family, and transformers' `model_type` for it.
MODEL_TYPES = {"llama": "llama", "qwen": "qwen3"}
# Settings that mean the same under the same name on both sides.
SHARED_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
    "rms_norm_eps",
    "initializer_range",
)

_ONLY_VALUE = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "quantization_config": None}
_ONLY_VALUE |= {"is_causal": True, "rope_interleaved": False}
_NANBEIGE_EXTRAS = (
    "enable_double_loop_split",
    "loop_share_kv",
    "enable_hyper_connection",
    "enable_depth_attention",
    "emb_neighbor_num",
    "qk_layernorm",
)
_HUGINN_ONLY_VALUE = {
    "qk_bias": True,
    "bias": False,
    "injection_type": "linear",
    "state_init": "like-init",
    "block_class_name": "SandwichBlock",
    "mlp_class_name": "GatedMLP",
    "nonlin_name": "SiLU",
    "norm_class_name": "RMSNorm_llama",
    "test_time_noise": 0,
    "rope_scaling": None,
    "quantization_config": None,
}
# The release's values, which its config class takes for any key left out.
_HUGINN_DEFAULTS = {
    "n_layers_in_prelude": 2,
    "n_layers_in_recurrent_block": 4,
    "mean_recurrence": 32,
    "n_layers_in_coda": 2,
    "n_embd": 5280,
    "intermediate_size": 17_920,
    "n_heads": 55,
    "vocab_size": 65_536,
    "norm_eps": 1e-6,
    "rope_base": 50_000,
    "block_size": 4096,
    "tie_embeddings": True,
}
_HUGINN_NAMES = {
    "wte.": "embed_tokens.",
    "ln_f.": "norm.",
    "adapter.": "initial.",
    "core_block.": "core.",
    "attn.proj.": "self_attn.o_proj.",
    "mlp.proj.": "mlp.down_proj.",
    "norm_1.": "input_layernorm.",
    "norm_2.": "attention_output_layernorm.",
    "norm_3.": "post_attention_layernorm.",
    "norm_4.": "mlp_output_layernorm.",
}


def read_config(source: Pretrained) -> ModelConfig:
    """The same architecture, or an error that names what Looped cannot represent."""
    readers = {"llama": _stock, "qwen3": _stock, "huginn_raven": _huginn, "ouro": _ouro, "nanbeige": _nanbeige}
    kind = source.settings.get("model_type")
    if kind is None and "layout" in source.settings:
        raise UserError(f"{source.name}: is a Looped model already")
    if not isinstance(kind, str) or kind not in readers:
        raise UserError(f"{source.name}: the architecture {kind!r} is not supported; only {', '.join(readers)} are")
    try:
        return ModelConfig(**readers[kind](source))
    except ModelError as error:
        raise UserError(f"{source.name}: {error}") from error


def read_weights(source: Pretrained, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time, under Looped's names."""
    is_huginn = config.variant == "huginn"
    if is_huginn and not any(".norm_3." in name for name in source.tensor_files):
        raise UserError(f"{source.name}: has no norm_3, so its blocks are not Huginn's, though its format is")
    for name in source.tensor_files:
        if name.endswith(("rotary_emb.inv_freq", "freqs_cis")):  # these buffers follow from the config
            continue
        if is_huginn:
            yield from _from_huginn(name.removeprefix("transformer."), source.tensor(name), config.head_dim).items()
        else:
            ours = re.sub(r"^layers\.", "core.", name.removeprefix("model."))
            yield ours.replace("early_exit_gate.", "variant.exit_gate."), source.tensor(name)


def _stock(source: Pretrained) -> dict[str, Any]:
    if "AutoModelForCausalLM" in source.settings.get("auto_map", {}):
        raise UserError(f"{source.name}: has modelling code of its own (auto_map), which Looped cannot follow")
    families = {model_type: family for family, model_type in MODEL_TYPES.items()}
    return _llama_like(source, source.settings) | {"family": families[source.settings["model_type"]]}


def _ouro(source: Pretrained) -> dict[str, Any]:
    if (threshold := source.settings.get("early_exit_threshold")) not in (None, 1):
        warn(f"{source.name}: early_exit_threshold is left out; `looped generate --exit-gate {threshold}` applies it")
    if (step := source.settings.get("early_exit_step")) is not None:
        raise UserError(f"{source.name}: early_exit_step is {step!r}; remove it, and choose the depth with --loops")
    return _looped_llama(source, _count(source, "total_ut_steps", 4)) | {"variant": "ouro"}


def _nanbeige(source: Pretrained) -> dict[str, Any]:
    for key in _NANBEIGE_EXTRAS:
        if value := source.settings.get(key):
            raise UserError(f"{source.name}: {key} is {value!r}, but Looped supports only models without it")
    weights = source.settings.get("loop_loss_weights") or []
    if not isinstance(weights, list):
        raise UserError(f"{source.name}: loop_loss_weights must be a list, not {weights!r}")
    loops = len(weights) + 1 if weights else _count(source, "num_loops", 1)
    return _looped_llama(source, loops) | {"loop_norm": not source.settings.get("skip_loop_final_norm")}


def _looped_llama(source: Pretrained, loops: int) -> dict[str, Any]:
    """Parse the config as a Qwen3's, since Llama's config class refuses a width that the heads do not divide."""
    heads = _count(source, "num_attention_heads")
    settings = source.settings | {
        "model_type": "qwen3",
        "head_dim": source.settings.get("head_dim") or _count(source, "hidden_size") // heads,
        "num_key_value_heads": source.settings.get("num_key_value_heads") or heads,
    }
    return _llama_like(source, settings, loops) | {"family": "llama"}


def _llama_like(source: Pretrained, settings: Mapping[str, Any], loops: int = 1) -> dict[str, Any]:
    """Let transformers parse the config, so that its defaults and its older spellings apply."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    _require(source, _ONLY_VALUE)
    try:
        stock = AutoConfig.for_model(**settings)
    except (StrictDataclassError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"{source.name}: config.json is not valid ({' '.join(str(error).split())})") from error
    is_sliding = "sliding_attention" in (getattr(stock, "layer_types", None) or ["sliding_attention"])
    if is_sliding and (getattr(stock, "sliding_window", None) or math.inf) < stock.max_position_embeddings:
        raise UserError(f"{source.name}: sets sliding_window, but Looped has no sliding-window attention")
    if stock.attention_dropout:
        warn(f"{source.name}: attention_dropout is left out, since Looped trains without dropout")
    sizes = {key: getattr(stock, key) for key in (*SHARED_KEYS, "max_position_embeddings")}
    return sizes | _rope(source, dict(stock.rope_parameters)) | {"layout": f"{stock.num_hidden_layers}x{loops}"}


def _rope(source: Pretrained, rope: dict[str, Any]) -> dict[str, Any]:
    theta = float(rope.pop("rope_theta"))
    rope.pop("type", None)
    if rope.pop("partial_rotary_factor", 1) != 1:
        raise UserError(f"{source.name}: partial_rotary_factor is not 1, but Looped rotates whole heads")
    # Dynamic scaling begins only beyond max_position_embeddings, where Looped never goes.
    if rope["rope_type"] not in ("default", "dynamic", "llama3"):
        raise UserError(f"{source.name}: RoPE scaling {rope['rope_type']!r} is not supported; only llama3 is")
    return {"rope_theta": theta, "rope_scaling": rope if rope["rope_type"] == "llama3" else None}


def _huginn(source: Pretrained) -> dict[str, Any]:
    def count(*keys: str) -> int:
        """The first of `keys` that is set."""
        given = next((key for key in keys if source.settings.get(key) is not None), keys[-1])
        return _count(source, given, int(_HUGINN_DEFAULTS[keys[-1]]), least=int(not given.startswith("n_layers")))

    settings = _HUGINN_DEFAULTS | source.settings
    width, heads = count("n_embd"), count("num_attention_heads", "n_heads")
    _require(source, _HUGINN_ONLY_VALUE | {"num_key_value_heads": heads, "head_dim": width // heads})
    # Huginn's code reads these two values at every pass, where Looped derives them from the width.
    stored = source.settings.get("init_values")
    for key, ours in {"embed_scale": math.sqrt(width), "std": math.sqrt(2 / (5 * width))}.items():
        value = stored.get(key, ours) if isinstance(stored, dict) else ours
        if not (isinstance(value, int | float) and math.isclose(value, ours, rel_tol=1e-6)):
            raise UserError(f"{source.name}: init_values.{key} is {value!r}, but Looped supports only {ours:.7g}")
    prelude, core, coda = (count(f"n_layers_in_{part}") for part in ("prelude", "recurrent_block", "coda"))
    return {
        "family": "llama",
        "variant": "huginn",
        "layout": f"{prelude}+{core}x{count('mean_recurrence')}+{coda}",
        "hidden_size": width,
        "intermediate_size": count("intermediate_size"),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "vocab_size": count("padded_vocab_size", "vocab_size"),
        "max_position_embeddings": count("block_size"),
        "tie_word_embeddings": settings["tie_embeddings"],
        "rms_norm_eps": settings["norm_eps"],
        "rope_theta": settings["rope_base"],
    }


def _from_huginn(name: str, tensor: Tensor, head_dim: int) -> dict[str, Tensor]:
    def half_split(rows: Tensor) -> Tensor:
        """Huginn rotates channels (2i, 2i + 1) together, and Looped (i, i + head_dim / 2)."""
        return rows.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2).contiguous()

    for theirs, ours in _HUGINN_NAMES.items():
        name = name.replace(theirs, ours)
    parts, rows = {}, len(tensor) if tensor.ndim else 0
    if (block := name.removesuffix("attn.Wqkv.weight")) != name and rows % (3 * head_dim) == 0:
        q, k, v = tensor.chunk(3)
        parts = {"q_proj.weight": half_split(q), "k_proj.weight": half_split(k), "v_proj.weight": v.clone()}
        block += "self_attn."
    elif (block := name.removesuffix("attn.qk_bias")) != name and rows == 2 and tensor.shape[-1] == head_dim:
        parts = {"q_proj.bias": half_split(tensor[0].flatten()), "k_proj.bias": half_split(tensor[1].flatten())}
        block += "self_attn."
    elif (block := name.removesuffix("fc.weight")) != name and rows > 1:
        gate, up = tensor.chunk(2)
        parts = {"gate_proj.weight": gate.clone(), "up_proj.weight": up.clone()}
    return {block + part: piece for part, piece in parts.items()} or {name: tensor}


def _require(source: Pretrained, only_values: Mapping[str, Any]) -> None:
    for key, only in only_values.items():
        if (value := source.settings.get(key, only)) != only:
            raise UserError(f"{source.name}: {key} is {value!r}, but Looped supports only {only!r}")


def _count(source: Pretrained, key: str, default: int | None = None, least: int = 1) -> int:
    value = source.settings.get(key, default)
    if type(value) is not int or value < least:
        raise UserError(f"{source.name}: {key} must be a whole number of at least {least}, not {value!r}")
    return value
