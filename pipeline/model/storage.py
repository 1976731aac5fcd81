"""Writing a model folder: config.json, model.safetensors and tokenizer.json."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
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
