"""The model folder: weights, config, tokenizer, the plugins that the model needs, and checks on them."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .config import ModelConfig
from .errors import ModelError
from .probe import Probe
from .registry import LOADED, Plugin, load_plugin, plugin_folder

FORMAT_VERSION = 3  # a model is written in the lowest version that holds it
CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
CHECKS = "checks.json"


def write_model(
    folder: str | PathLike[str],
    config: ModelConfig,
    weights: Mapping[str, Tensor],
    tokenizer: str | PathLike[str] | None,
    eos_token: str | None,
    lineage: dict[str, Any] | None,
    probe: Probe | None = None,
    vocabulary: dict[str, Any] | None = None,
) -> None:
    """Files move in only once all are written, config.json last: a folder that has one is whole.

    `vocabulary` says how the tokenizer is used. By default it comes with a tokenizer from another model's folder.
    """
    folder = Path(folder).expanduser()
    if tokenizer is None and (folder / TOKENIZER).is_file():
        tokenizer = folder  # the existing tokenizer stays, so it must fit the new weights too
    if tokenizer is not None:
        tokenizer = Path(tokenizer).expanduser()
        tokenizer = tokenizer / TOKENIZER if tokenizer.is_dir() else tokenizer
        _check_tokenizer(tokenizer, eos_token, config.vocab_size)
        if vocabulary is None and tokenizer.name == TOKENIZER and (other := tokenizer.with_name(CONFIG)).is_file():
            with suppress(ModelError):  # it may be another program's file
                vocabulary = _read_object(other).get("vocabulary")
    settings = config.as_dict() | ({"vocabulary": vocabulary} if vocabulary else {})
    version = FORMAT_VERSION if vocabulary else config.format_version
    content = {"format_version": version, **settings, "eos_token": eos_token, "lineage": lineage or {}}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name:
        staging = Path(name)
        (staging / CONFIG).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in weights.items()}
        save_file(tensors, staging / WEIGHTS, metadata={"format": "pt"})
        shutil.copymode(staging / CONFIG, staging / WEIGHTS)  # safetensors ignores the umask
        if tokenizer is not None:
            shutil.copyfile(tokenizer, staging / TOKENIZER)
        checks = {"weights_sha256": _sha256(staging / WEIGHTS), "probe": probe}
        (staging / CHECKS).write_text(json.dumps(checks) + "\n", encoding="utf-8")
        for code in config.plugins:
            LOADED[code].write(folder)
        for path in [*staging.iterdir(), *folder.glob("plugins/*/*.py")]:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        (folder / CONFIG).unlink(missing_ok=True)
        for file_name in (WEIGHTS, TOKENIZER, CHECKS, CONFIG):
            if (staging / file_name).exists():
                (staging / file_name).replace(folder / file_name)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path}: not a valid JSON object ({error})") from error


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


class DamagedWeights(ModelError):
    pass


@dataclass(frozen=True)
class ModelFolder:
    """A model folder's metadata, read without touching the weights or running any of its code."""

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
        content = _read_object(path / CONFIG)
        version = content.pop("format_version", None)
        if not isinstance(version, int):
            raise ModelError(f"{path}: not a Looped model; `looped import` converts a transformers checkpoint")
        if version > FORMAT_VERSION:
            raise ModelError(f"{path}: format version {version} is newer than this release reads; upgrade Looped")
        eos_token, lineage = content.pop("eos_token", None), content.pop("lineage", {})
        content.pop("vocabulary", None)  # `data_prep.Vocabulary` reads it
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

    @property
    def checks(self) -> dict[str, Any]:
        """`weights_sha256` and `probe`, where the folder has them."""
        if (self.path / CHECKS).is_file():
            return _read_object(self.path / CHECKS)
        index = self.path / "checkpoint.json"
        return {"weights_sha256": _read_object(index).get("sha256", {}).get(WEIGHTS)} if index.is_file() else {}

    def check_weights(self) -> None:
        if (expected := self.checks.get("weights_sha256")) and expected != _sha256(self.weights):
            raise DamagedWeights(
                f"{self.weights}: damaged, as it does not match its checksum; restore it (`looped train` restores a "
                f"run's model from its checkpoint), or delete {CHECKS} if you changed the weights on purpose"
            )

    def read_weights(self) -> dict[str, Tensor]:
        self.check_weights()
        try:
            return load_file(self.weights)
        except SafetensorError as error:
            raise DamagedWeights(f"{self.weights}: damaged ({error})") from error

    def plugin_files(self) -> dict[str, Path]:
        """The folder's copy of each plugin that the model needs, by the hash of its code."""
        files = {}
        for code in self.config.plugins:
            copies = sorted(plugin_folder(self.path, code).glob("*.py"))
            if not (whole := [path for path in copies if Plugin.read(path).code == code]):
                place = copies[0] if copies else plugin_folder(self.path, code)
                raise ModelError(f"{place}: is missing, or no longer the code that the model was made with; restore it")
            files[code] = whole[0]
        return files

    def load_plugins(self, trust_code: bool) -> None:
        files = self.plugin_files().values()
        if files and not trust_code:
            raise ModelError(
                f"{', '.join(map(str, files))}: this model needs to run that code; read it, and if you trust it, "
                "add --trust-code (in Python, trust_code=True)"
            )
        for path in files:
            load_plugin(path)
