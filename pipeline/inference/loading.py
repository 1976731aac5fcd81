"""Opening a trained model for any stage, and the held-out data that suits it."""

from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from data_prep import Vocabulary, read_manifest, warn_if_outdated
from looped_common.errors import UserError
from looped_common.files import is_visible, sha256_json
from looped_common.progress import warn
from pipeline.inference.heldout import HeldOut
from pipeline.inference.migrations import upgrade_lineage, warn_if_early_import, with_chat_template
from pipeline.inference.training_data import find_overlap
from pipeline.model import LoopedLM, ModelError, ModelFolder, looped_lm
from pipeline.model.hidden_state import find_hidden_state
from pipeline.runtime.requests import ModelRequest
from pipeline.runtime.run_folder import run_of
from pipeline.runtime.weights import CHECKS, CONFIG, TOKENIZER, WEIGHTS, check_unchanged, content_hash


def open_model(model: str | PathLike[str]) -> ModelFolder:
    """A model folder, a checkpoint or a finished run. A run's deleted weights come back from its last checkpoint."""
    path = Path(model).expanduser()
    if run := run_of(path):
        run.restore_deleted_model()
        if run.has_lost_weights():
            raise UserError(f"{run.path}: {run.why_weights_are_gone()}")
    folder = path if is_visible(path / CONFIG) else path / "model"
    for name in (CONFIG, WEIGHTS, TOKENIZER, CHECKS):
        is_visible(folder / name)  # another node may have just written them
    return ModelFolder.open(path)


def open_parent(model: str | PathLike[str]) -> ModelFolder:
    """As `open_model`, but it writes nothing: a run's deleted weights are read from its last checkpoint."""
    run = run_of(Path(model).expanduser())
    if not (run and run.has_lost_weights()):
        return ModelFolder.open(model)
    if not run.final_checkpoint.is_dir():
        raise UserError(f"{run.path}: {run.why_weights_are_gone()}")
    return ModelFolder.open(run.final_checkpoint)


def identify_model(model: str | PathLike[str]) -> str | None:
    """A hash of all that decides a model's logits, or None if it is not there."""
    with suppress(UserError, ModelError, OSError):
        folder = open_parent(model)
        return sha256_json([content_hash(folder.weights), folder.config.as_dict()])
    return None


def open_vocabulary(model: ModelFolder, for_chat: bool = False) -> Vocabulary:
    vocabulary = Vocabulary.open(model.tokenizer.parent)
    warn_if_early_import(model.path, model.lineage)
    return with_chat_template(vocabulary, model.lineage, model.path) if for_chat else vocabulary


def check_fits(data: Path, vocabulary: Vocabulary) -> None:
    """Refuse data that was tokenized otherwise than the model with this vocabulary reads text."""
    manifest, advice = read_manifest(data), f"prepare it with --tokenizer {Path(vocabulary.name, TOKENIZER)}"
    if manifest.tokenizer_hash != vocabulary.hash and not Vocabulary.open(data).agrees_with(vocabulary):
        raise UserError(f"{data}: packed with another tokenizer than {vocabulary.name}'s; {advice}")
    if manifest.is_plain_text and manifest.tokenizer.starts_with_bos != bool(vocabulary.start_ids):
        theirs = vocabulary.conventions.bos_token if vocabulary.start_ids else "no start token"
        ours = manifest.tokenizer.bos_token or "no start token"
        raise UserError(f"{data}: its texts start with {ours}, but {vocabulary.name}'s with {theirs}; {advice}")


def load_model(
    folder: str | PathLike[str],
    device: str | torch.device = "cpu",
    trust_code: bool = False,
    allow_changed_code: bool = False,
) -> LoopedLM:
    """The model in `folder`, in fp32 and in evaluation mode. `trust_code` lets the plugins that it carries run."""
    return looped_lm.load_model(open_model(folder).path, device, trust_code, allow_changed_code)


def load_measured(folder: ModelFolder, record: Mapping[str, Any], request: ModelRequest, quiet: bool) -> LoopedLM:
    """The model whose weights `record` names, on the CPU."""
    model = load_model(folder.path, "cpu", request.trust_code, request.allow_changed_code)
    check_unchanged(folder.weights, record)
    refuse_hidden_state(model, folder)
    if model.changed_code and not quiet:
        warn(f"{folder.path}: no longer computes what it did when it was saved; these results are marked changed_code")
    return model


def refuse_hidden_state(model: LoopedLM, folder: ModelFolder) -> None:
    """Call it while the model is on the CPU."""
    if model.config.plugins and (problem := find_hidden_state(model)):
        raise UserError(f"{folder.path}: {problem}")


def why_no_exits(model: ModelFolder) -> str | None:
    """None if the model has an exit gate that was trained. Its plugins must be loaded."""
    if not model.config.has_exit_gate:
        return f"model.variant {model.config.variant} has no exit gate, as ouro has"
    if upgrade_lineage(model.lineage, model.path)["has_untrained_exit_gate"]:
        return "its exit gate was never trained, as train.objective=exit_gate would train it"
    return None


def open_heldout(request: ModelRequest, model: ModelFolder, most: int | None, share: float = 1) -> HeldOut:
    """The validation sequences that `request` names, once they are known to suit `model` and to be new to it."""
    vocabulary, manifests = open_vocabulary(model), {data: read_manifest(data) for data in request.sources}
    for data, manifest in manifests.items():
        check_fits(data, vocabulary)
        if manifest.vocab_size > model.config.vocab_size:
            raise UserError(f"{data}: has special tokens that {model.path} has no room for")
        warn_if_outdated(data)
    if len({manifest.seq_len for manifest in manifests.values()}) > 1:
        raise UserError("--mix: the folders differ in their seq_len; score them one at a time")
    heldout = HeldOut.open(request.sources, request.masks_documents(model.lineage), most, share)
    if not len(heldout):
        raise UserError(f"{data}: has no validation sequences; prepare it with a larger --val-fraction")
    trained_on = upgrade_lineage(model.lineage, model.path, list(request.sources))["trained_on"]
    for source in heldout.sources:
        if overlap := find_overlap(trained_on, source.reader):
            raise UserError(f"{source.reader.folder}: {overlap}")
    return heldout
