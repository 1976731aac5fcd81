"""The architectures that import reads: what each one's config and tensors are in Looped's terms."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from looped_common.errors import UserError
from looped_common.progress import warn
from pipeline.convert.pretrained import Pretrained
from pipeline.model import Layout, ModelConfig, ModelError
from pipeline.model.config import SLIDING
from pipeline.model.rope import SCALING_KEYS

# For each `model_type` that is a plain stack of layers, the keys that make a Looped model of its kind.
_STOCK: dict[str, dict[str, Any]] = {
    "llama": {"family": "llama"},
    "qwen2": {"family": "llama", "qkv_bias": True},
    "qwen3": {"family": "qwen"},
    "qwen3_moe": {"family": "qwen"},
}
# The keys of `model.experts`, and transformers' names for them.
EXPERT_KEYS = {
    "count": "num_experts",
    "active": "num_experts_per_tok",
    "width": "moe_intermediate_size",
    "norm_topk_prob": "norm_topk_prob",
    "balance_weight": "router_aux_loss_coef",
}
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
    readers = dict.fromkeys(_STOCK, _stock) | {
        "dory": _dory,
        "huginn_raven": _huginn,
        "ouro": _ouro,
        "nanbeige": _nanbeige,
    }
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
        elif ".mlp.experts." in name:
            yield from _from_experts(source, name, config).items()
        else:
            yield _our_name(name, config), source.tensor(name)


def _our_name(name: str, config: ModelConfig) -> str:
    name = re.sub(r"^(model|backbone)\.", "", name).replace("early_exit_gate.", "variant.exit_gate.")
    name = re.sub(r"^embeddings\.", "embed_tokens.", name)
    if not (found := re.fullmatch(r"layers\.(\d+)\.([^.]+)(.*)", name)):
        return name
    layer, module, rest, shape = int(found[1]), found[2], found[3], config.shape
    if module in ("mixer", "attn_alpha", "mlp_alpha"):  # Dory's release counts attention and MLP as a layer each
        layer, branch = divmod(layer, 2)
        module = ("self_attn", "mlp")[branch] if module == "mixer" else f"lambda_{branch + 1}"
    rest = rest.replace(".g_proj.", ".gate_proj.")
    for part, start in (("coda", shape.prelude + shape.core), ("core", shape.prelude), ("prelude", 0)):
        if layer >= start:
            return f"{part}.{layer - start}.{module}{rest}"
    return name


def _from_experts(source: Pretrained, name: str, config: ModelConfig) -> dict[str, Tensor]:
    """transformers stores a matrix for each expert, or else stacks of them, with gate and up joined."""
    block, _, rest = name.partition("experts.")
    ours = _our_name(block, config)
    if rest == "gate_up_proj":
        gate, up = source.tensor(name).chunk(2, 1)
        return {f"{ours}gate_proj": gate.contiguous(), f"{ours}up_proj": up.contiguous()}
    if not (found := re.fullmatch(r"(\d+)\.(\w+)\.weight", rest)):
        return {f"{ours}{rest}": source.tensor(name)}
    count = config.extensions.get("experts", {}).get("count", 0)
    names = [f"{block}experts.{number}.{found[2]}.weight" for number in range(count)]
    if name not in names or not all(each in source.tensor_files for each in names):
        raise UserError(f"{source.name}: its config has {count} experts, which {name} and its like do not match")
    return {f"{ours}{found[2]}": torch.stack(list(map(source.tensor, names)))} if name == names[0] else {}


def _stock(source: Pretrained) -> dict[str, Any]:
    if "AutoModelForCausalLM" in source.settings.get("auto_map", {}):
        raise UserError(f"{source.name}: has modelling code of its own (auto_map), which Looped cannot follow")
    kind, stock = source.settings["model_type"], _parse(source, source.settings)
    keys = _sizes(stock) | _rope(source, stock) | _windows(source, stock) | _STOCK[kind]
    if (scaling := keys["rope_scaling"] or {}).get("rope_type") == "yarn":  # configs often keep the original length
        reach = int(scaling["factor"] * scaling["original_max_position_embeddings"])
        keys["max_position_embeddings"] = max(keys["max_position_embeddings"], reach)
    if kind == "qwen3_moe" and stock.num_experts:
        layers = range(stock.num_hidden_layers)
        dense = [at for at in layers if at in stock.mlp_only_layers or (at + 1) % stock.decoder_sparse_step]
        experts = {ours: getattr(stock, theirs) for ours, theirs in EXPERT_KEYS.items()} | {"dense_layers": dense}
        keys |= {"experts": experts} if len(dense) < len(layers) else {}
    return keys | {"layout": f"{stock.num_hidden_layers}x1"}


def _dory(source: Pretrained) -> dict[str, Any]:
    stock = _parse(source, source.settings)
    if stock.recurrent_kv_cache_mode != "per_loop":
        warn(f"{source.name}: recurrent_kv_cache_mode is left out, so each loop keeps its own keys and values")
    ropes = {kind: _rope(source, stock, kind) for kind in set(stock.layer_types)}
    sliding = {f"sliding_{key}": value for key, value in ropes.pop(SLIDING, {}).items()}
    shape = Layout(stock.n_input_layers, stock.n_recurrent_layers, stock.n_recurrent_loops, stock.n_output_layers)
    return {
        "family": "llama",
        "variant": "dory",
        "layout": str(shape),
        "options": {"alpha_init": stock.ngpt_alpha_init, **sliding},
        "sliding_window": stock.sliding_window,
        "layer_types": stock.layer_types,
        **_sizes(stock),
        **next(iter(ropes.values()), {}),
    }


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
    stock = _parse(source, settings)
    keys = _sizes(stock) | _rope(source, stock) | _windows(source, stock)
    return keys | {"family": "llama", "layout": f"{stock.num_hidden_layers}x{loops}"}


def _parse(source: Pretrained, settings: Mapping[str, Any]) -> Any:
    """Let transformers parse the config, so that its defaults and its older spellings apply."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    ignored = (
        ("attention_bias", "mlp_bias") if settings["model_type"] == "qwen2" else ()
    )  # transformers ignores them too
    _require(source, {key: only for key, only in _ONLY_VALUE.items() if key not in ignored})
    try:
        stock = AutoConfig.for_model(**settings)
    except (StrictDataclassError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"{source.name}: config.json is not valid ({' '.join(str(error).split())})") from error
    if stock.attention_dropout:
        warn(f"{source.name}: attention_dropout is left out, since Looped trains without dropout")
    return stock


def _sizes(stock: Any) -> dict[str, Any]:
    sizes = {key: getattr(stock, key, None) for key in (*SHARED_KEYS, "max_position_embeddings")}
    sizes["head_dim"] = sizes["head_dim"] or stock.hidden_size // stock.num_attention_heads
    return {key: value for key, value in sizes.items() if value is not None}


def _windows(source: Pretrained, stock: Any) -> dict[str, Any]:
    kinds, window = getattr(stock, "layer_types", None), getattr(stock, "sliding_window", None)
    if not window or SLIDING not in (kinds or [SLIDING]):
        return {}
    if source.settings["model_type"].startswith("qwen"):
        return {"sliding_window": window, "layer_types": None if stock.model_type == "qwen3_moe" else kinds}
    if window < stock.max_position_embeddings:
        raise UserError(f"{source.name}: sets sliding_window, which Looped reads only for Qwen's models and Dory")
    return {}


def _rope(source: Pretrained, stock: Any, layer_type: str | None = None) -> dict[str, Any]:
    rope = dict(stock.rope_parameters[layer_type] if layer_type else stock.rope_parameters)
    rope = {key: value for key, value in rope.items() if value is not None and key != "type"}
    theta, kind = float(rope.pop("rope_theta")), rope["rope_type"]
    if kind != "proportional" and rope.pop("partial_rotary_factor", 1) != 1:
        raise UserError(f"{source.name}: partial_rotary_factor is not 1, but Looped rotates whole heads")
    # Dynamic scaling begins only beyond max_position_embeddings, where Looped never goes.
    if kind in ("default", "dynamic"):
        return {"rope_theta": theta, "rope_scaling": None}
    if kind not in SCALING_KEYS:
        raise UserError(f"{source.name}: RoPE scaling {kind!r} is not supported; only {', '.join(SCALING_KEYS)} are")
    if kind == "yarn":
        rope.setdefault("factor", stock.max_position_embeddings / rope["original_max_position_embeddings"])
        rope = {key: value for key, value in rope.items() if value or key == "truncate"}  # 0 means the default
        if layer_type:
            rope.pop("truncate", None)  # transformers does not read it for a kind of layer
    known = {"rope_type", *SCALING_KEYS[kind][0], *SCALING_KEYS[kind][1]}  # transformers ignores the others too
    return {"rope_theta": theta, "rope_scaling": {key: value for key, value in rope.items() if key in known}}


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
