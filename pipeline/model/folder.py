"""The model folder: config.json, model.safetensors and tokenizer.json."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .config import ModelConfig
from .errors import ModelError

FORMAT_VERSION = 1
CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"


def write_model(
    folder: str | PathLike[str],
    config: ModelConfig,
    weights: Mapping[str, Tensor],
    tokenizer: str | PathLike[str] | None,
    eos_token: str | None,
    lineage: dict[str, Any] | None,
) -> None:
    """Files move in only once all are written, config.json last: a folder that has one is whole."""
    folder = Path(folder).expanduser()
    if tokenizer is None and (folder / TOKENIZER).is_file():
        tokenizer = folder  # it stays, so it must fit the new weights too
    if tokenizer is not None:
        tokenizer = Path(tokenizer).expanduser()
        tokenizer = tokenizer / TOKENIZER if tokenizer.is_dir() else tokenizer
        _check_tokenizer(tokenizer, eos_token, config.vocab_size)
    content = {"format_version": FORMAT_VERSION, **asdict(config), "eos_token": eos_token, "lineage": lineage or {}}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name:
        staging = Path(name)
        (staging / CONFIG).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in weights.items()}
        save_file(tensors, staging / WEIGHTS, metadata={"format": "pt"})
        shutil.copymode(staging / CONFIG, staging / WEIGHTS)  # safetensors ignores the umask
        if tokenizer is not None:
            shutil.copyfile(tokenizer, staging / TOKENIZER)
        for path in staging.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        (folder / CONFIG).unlink(missing_ok=True)
        for file_name in (WEIGHTS, TOKENIZER, CONFIG):
            if (staging / file_name).exists():
                (staging / file_name).replace(folder / file_name)


def _check_tokenizer(path: Path, eos_token: str | None, vocab_size: int) -> None:
    try:
        content = json.loads(path.read_bytes())
        vocabulary = content["model"]["vocab"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{path}: not a readable tokenizer.json ({error})") from error
    # Unigram models list (token, score) pairs; the others map tokens to ids.
    ids = vocabulary if isinstance(vocabulary, dict) else {token: i for i, (token, _) in enumerate(vocabulary)}
    ids |= {token["content"]: token["id"] for token in content.get("added_tokens") or []}
    if eos_token is not None and eos_token not in ids:
        raise ModelError(f"eos_token: {eos_token!r} is not a token of {path}")
    if max(ids.values()) >= vocab_size:
        raise ModelError(f"{path}: has ids up to {max(ids.values())}, beyond model.vocab_size ({vocab_size})")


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
