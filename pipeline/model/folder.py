"""Reading a model folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .config import ModelConfig
from .errors import ModelError
from .looped_lm import LoopedLM
from .storage import CONFIG, FORMAT_VERSION, TOKENIZER, WEIGHTS


@dataclass(frozen=True)
class ModelFolder:
    """What a model folder says of itself, read without touching the weights."""

    path: Path
    config: ModelConfig
    eos_token: str | None
    lineage: dict[str, Any]

    @classmethod
    def open(cls, folder: str | PathLike[str]) -> "ModelFolder":
        """`folder` is a model folder, a checkpoint, or a finished run."""
        path = Path(folder).expanduser()
        if not (path / CONFIG).is_file() and (path / "model" / CONFIG).is_file():
            path /= "model"
        for name in (CONFIG, WEIGHTS):
            if not (path / name).is_file():
                raise ModelError(f"{path}: has no {name}; give a model folder, a checkpoint or a finished run")
        try:
            content = dict(json.loads((path / CONFIG).read_bytes()))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{path / CONFIG}: not a valid JSON object ({error})") from error
        version = content.pop("format_version", None)
        if not isinstance(version, int):
            raise ModelError(f"{path}: not a Looped model; `looped import` converts a transformers checkpoint")
        if version > FORMAT_VERSION:
            raise ModelError(f"{path}: format version {version} is newer than this release reads; upgrade Looped")
        eos_token, lineage = content.pop("eos_token", None), content.pop("lineage", {})
        try:
            return cls(path, ModelConfig(**content), eos_token, lineage)
        except (TypeError, ModelError) as error:
            raise ModelError(f"{path / CONFIG}: {error}") from error

    @property
    def weights(self) -> Path:
        return self.path / WEIGHTS

    @property
    def tokenizer(self) -> Path:
        if not (self.path / TOKENIZER).is_file():
            raise ModelError(f"{self.path}: has no {TOKENIZER}; save the model with tokenizer= and eos_token=")
        return self.path / TOKENIZER

    def read_weights(self) -> dict[str, Tensor]:
        try:
            return load_file(self.weights)
        except SafetensorError as error:
            raise ModelError(f"{self.weights}: damaged ({error})") from error


def assemble(config: ModelConfig, weights: Mapping[str, Tensor], source: object = "weights") -> LoopedLM:
    """An fp32 model made of `weights`, without the cost of drawing random ones first."""
    with torch.device("meta"):
        model = LoopedLM(config)
    expected = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    found = {name: list(tensor.shape) for name, tensor in weights.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            wanted, held = expected.get(name, "no such tensor"), found.get(name, "missing")
            raise ModelError(f"{source}: {name} is {held}, but the config calls for {wanted}")
    # Copies are aligned in memory as a mapped file is not, and alignment changes the last bits of a product.
    copies = {name: tensor.to(torch.float32, copy=True) for name, tensor in weights.items()}
    model.load_state_dict(copies, strict=False, assign=True)
    model.tie_head()
    return model


def load_model(folder: str | PathLike[str], device: str | torch.device = "cpu") -> LoopedLM:
    """The model in `folder`, in fp32 and in evaluation mode."""
    opened = ModelFolder.open(folder)
    return assemble(opened.config, opened.read_weights(), opened.weights).to(device).eval()
