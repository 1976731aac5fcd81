"""Reading a transformers checkpoint from a folder or the Hub: only its JSON and safetensors, never its code."""

import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.progress import warn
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


class Pretrained:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.is_local = Path(name).is_dir()
        if not self.is_local and (Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise UserError(f"{name}: no such folder; give a transformers checkpoint's folder or its name on the Hub")
        if self.is_local and revision is not None:
            raise UserError(f"--revision: applies to a Hub name, but {name} is a folder")
        path = self.file("config.json")
        if path is None:
            raise UserError(f"{name}: has no config.json, so it is not a transformers checkpoint")
        self.settings = read_json(path)
        if not self.is_local:
            self.revision = path.parent.name  # the commit, so that all files come from the same one

    def file(self, name: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        from huggingface_hub import errors, hf_hub_download, is_offline_mode

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise UserError(f"{self.name}: is gated; accept its licence on the Hub and run `hf auth login`") from error
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
            if is_offline_mode() and name != "config.json":
                return None
            reason = str(error).strip().splitlines()[0]
            raise UserError(f"{self.name}: not a folder, and the Hub did not give its {name} ({reason})") from error

    def config(self) -> ModelConfig:
        """The same architecture as a model with one loop, or an error that names what Looped cannot represent."""
        families = {model_type: family for family, model_type in MODEL_TYPES.items()}
        model_type = self.settings.get("model_type")
        if model_type is None and "layout" in self.settings:
            raise UserError(f"{self.name}: is a Looped model already")
        if not isinstance(model_type, str) or model_type not in families:
            raise UserError(f"{self.name}: the architecture {model_type!r} is not supported; only llama and qwen3 are")
        if "AutoModelForCausalLM" in self.settings.get("auto_map", {}):
            raise UserError(f"{self.name}: has modelling code of its own (auto_map), which Looped cannot follow")
        for key, only in _ONLY_VALUE.items():
            if self.settings.get(key, only) != only:
                raise UserError(f"{self.name}: {key} is {self.settings[key]!r}, but Looped supports only {only!r}")
        stock = self._stock_config(model_type)
        is_sliding = "sliding_attention" in (getattr(stock, "layer_types", None) or ["sliding_attention"])
        if is_sliding and (getattr(stock, "sliding_window", None) or math.inf) < stock.max_position_embeddings:
            raise UserError(f"{self.name}: sets sliding_window, but Looped has no sliding-window attention")
        if stock.attention_dropout:
            warn(f"{self.name}: attention_dropout is left out, since Looped trains without dropout")
        try:
            return ModelConfig(
                family=families[model_type],
                layout=f"{stock.num_hidden_layers}x1",
                max_position_embeddings=stock.max_position_embeddings,
                **{key: getattr(stock, key) for key in SHARED_KEYS},
                **self._rope(dict(stock.rope_parameters)),
            )
        except ModelError as error:
            raise UserError(f"{self.name}: {error}") from error

    def weights(self) -> dict[str, Tensor]:
        single = self.file("model.safetensors")
        index = None if single else self.file("model.safetensors.index.json")
        if single is None and index is None:
            raise UserError(
                f"{self.name}: has no model.safetensors, and Looped never unpickles a .bin file; "
                "save it again with transformers' save_pretrained"
            )
        names = sorted(set(read_json(index).get("weight_map", {}).values())) if index else ["model.safetensors"]
        tensors: dict[str, Tensor] = {}
        for name in names:
            path = self.file(name)
            if path is None:
                raise UserError(f"{self.name}: {name} is listed in model.safetensors.index.json, but is missing")
            try:
                tensors |= load_file(path)
            except SafetensorError as error:
                raise UserError(f"{path}: damaged ({error})") from error
        # Old checkpoints store the rotary frequencies, which transformers recomputes too.
        return {name: tensor for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}

    def _stock_config(self, model_type: str) -> Any:
        """Parsed by transformers, so that its defaults and its older spellings apply."""
        from huggingface_hub.errors import StrictDataclassError
        from transformers import AutoConfig

        try:
            return AutoConfig.for_model(**(self.settings | {"model_type": model_type}))
        except (StrictDataclassError, ValueError, TypeError, KeyError) as error:
            raise UserError(f"{self.name}: config.json is not valid ({' '.join(str(error).split())})") from error

    def _rope(self, rope: dict[str, Any]) -> dict[str, Any]:
        theta = float(rope.pop("rope_theta"))
        rope.pop("type", None)
        if rope.pop("partial_rotary_factor", 1) != 1:
            raise UserError(f"{self.name}: partial_rotary_factor is not 1, but Looped rotates whole heads")
        # Dynamic scaling begins only beyond max_position_embeddings, where Looped never goes.
        if rope["rope_type"] not in ("default", "dynamic", "llama3"):
            raise UserError(f"{self.name}: RoPE scaling {rope['rope_type']!r} is not supported; only llama3 is")
        return {"rope_theta": theta, "rope_scaling": rope if rope["rope_type"] == "llama3" else None}
