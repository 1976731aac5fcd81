"""How a looped export holds a model, and how to get the model back, also once transformers has saved it again.

Version 1 has all tensors under `looped.`. Version 2 has a backbone under `model.`, and a plain head beside it.
"""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from looped_common.errors import UserError
from looped_common.files import read_text, sha256_json
from looped_common.progress import note
from pipeline.convert.pretrained import Pretrained
from pipeline.inference.migrations import upgrade_lineage
from pipeline.inference.probe import fixed_numbers
from pipeline.model import LoopedLM, ModelConfig, ModelError, ModelFolder
from pipeline.model.cost import skeleton
from pipeline.model.errors import ChangedCode
from pipeline.model.looped_lm import assemble
from pipeline.model.probe import find_change, take_probe
from pipeline.model.registry import Plugin
from pipeline.runtime.migrations import upgrade_recipe

FORMAT_VERSION = 2
PLUGINS = "looped_plugins"
HEAD = "lm_head.weight"
_ORIGIN = "looped_origin"  # a key of config.json, which `save_pretrained` keeps
_TINY = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32}


@torch.no_grad()
def export_weights(model: LoopedLM) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {
        f"model.looped.{name}": each for name, each in model.named_parameters() if not name.startswith("lm_head.")
    }
    head = model.head_matrix()
    return weights if head is model.embed_tokens.weight else weights | {HEAD: head}


def what_import_needs(original: ModelFolder, folder: Path) -> dict[str, Any]:
    """The facts that transformers has no key for. Hashes of the training text stay out, as an export is public."""
    lineage = upgrade_lineage(original.lineage, original.path)
    origin = {
        "eos_token": original.eos_token,
        "has_untrained_exit_gate": lineage["has_untrained_exit_gate"],
        "mask_documents": upgrade_recipe(lineage.get("recipe", {}))["data.mask_documents"],
        "code": {path.name: _hash_of_code(path) for path in sorted(folder.glob("*.py"))},
    }
    with suppress(Exception):  # a plugin may fit only its real widths
        origin["probe"] = take_probe(_specimen(original.config))
    return {_ORIGIN: origin}


def _hash_of_code(path: Path) -> str:
    return sha256_json(read_text(path).splitlines())  # git may change the line ends


def _specimen(config: ModelConfig) -> LoopedLM:
    """A tiny model of this kind with fixed weights. Its outputs tell of the code alone, whatever tuning has done."""
    config = replace(config, **_TINY)  # type: ignore[arg-type]
    shapes = {name: each.shape for name, each in skeleton(config).named_parameters()}
    return assemble(config, {name: 0.3 * fixed_numbers(*shape) for name, shape in shapes.items()}).eval()


def is_looped_export(source: Pretrained) -> bool:
    return source.settings.get("model_type") == "looped"


def origin_of(source: Pretrained) -> dict[str, Any]:
    return source.settings.get(_ORIGIN) or {}


def lineage_of_export(source: Pretrained) -> dict[str, Any]:
    """Version 1 does not say whether its exit gate was trained, so that counts as untrained."""
    origin = origin_of(source)
    masked = {"recipe": {"data.mask_documents": True}} if origin.get("mask_documents") else {}
    return {"trained_on": [], "has_untrained_exit_gate": origin.get("has_untrained_exit_gate", True), **masked}


def read_export_config(source: Pretrained, trust_code: bool, allow_changed_code: bool) -> ModelConfig:
    """The export's copy of Looped's code never runs, but its plugins must."""
    settings = source.settings
    if (version := settings.get("looped_format_version", 1)) > FORMAT_VERSION:
        raise UserError(f"{source.name}: format version {version} is newer than this release reads; upgrade Looped")
    if not isinstance(keys := settings.get("looped"), dict):
        raise UserError(f"{source.name}: its config.json has lost the key 'looped', which describes the model")
    if needed := keys.get("plugins"):
        _load_plugins(source, needed, trust_code)
    try:
        trained = ModelConfig(**keys)
        config = replace(
            trained, **{key: settings[key] for key in ("vocab_size", "tie_word_embeddings") if key in settings}
        )
    except (ModelError, TypeError) as error:
        raise UserError(f"{source.name}: {error}") from error
    if not allow_changed_code:
        _check_code(source, trained)
    return config


def _check_code(source: Pretrained, trained: ModelConfig) -> None:
    origin, override = origin_of(source), "or go on with --allow-changed-code"
    for name, expected in origin.get("code", {}).items():
        if (path := source.file(name)) and _hash_of_code(path) != expected:
            raise ChangedCode(f"{path}: was edited, but an import runs Looped's own code; undo the edit, {override}")
    if "probe" not in origin:
        note(f"{source.name}: holds no record of its outputs, so its code cannot be compared with this Looped's")
    elif find_change(_specimen(trained), origin["probe"]):
        raise ChangedCode(
            f"{source.name}: was exported by code that computes something else than this Looped's; import it with "
            f"that code, {override}"
        )


def _load_plugins(source: Pretrained, needed: list[str], trust_code: bool) -> None:
    path = source.file(f"{PLUGINS}.py")
    if path and not trust_code:
        raise UserError(
            f"{path}: this model needs to run the plugins there; read them, and if you trust them, add --trust-code"
        )
    plugins = {plugin.code: plugin for plugin in _carried(read_text(path))} if path else {}
    for code in needed:
        if code not in plugins:
            raise UserError(f"{source.name}: {PLUGINS}.py is missing, or no longer has the model's plugin; restore it")
        plugins[code].load()


def _carried(text: str) -> Iterator[Plugin]:
    with suppress(SyntaxError, ValueError, TypeError):  # the caller misses what an edit has broken
        for statement in ast.parse(text).body:
            match statement:
                case ast.Expr(ast.Call(ast.Name("run_plugin"), arguments)):
                    yield Plugin(*map(ast.literal_eval, arguments))


def read_export_weights(source: Pretrained, config: ModelConfig) -> dict[str, Tensor]:
    weights = {re.sub(r"^(model\.)?looped\.", "", name): source.tensor(name) for name in source.tensor_files}
    if source.settings.get("looped_format_version", 1) > 1 and HEAD in weights:
        weights |= _unfolded_head(source, config, weights[HEAD])
    return weights


@torch.no_grad()
def _unfolded_head(source: Pretrained, config: ModelConfig, matrix: Tensor) -> dict[str, Tensor]:
    """A head with scales gets the scales that it starts with, and the weight that then gives `matrix`."""
    build = config.part("variant").build_head
    with torch.device("meta"):
        if build(config).scales() is None:
            return {}
    head = build(replace(config, tie_word_embeddings=False))
    head.weight.copy_(matrix)
    head.weight.div_(head.scales()[:, None])
    if not torch.allclose(head.weight * head.scales()[:, None], matrix, rtol=1e-4, atol=1e-7):
        raise UserError(f"{source.name}: its plugin's head has no weights that give the export's {HEAD}")
    return dict(head.named_parameters("lm_head"))
