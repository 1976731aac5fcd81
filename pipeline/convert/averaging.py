"""The mean of several models' weights, such as a run's last checkpoints, or fine-tunes of one parent."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_prep import Vocabulary
from looped_common.errors import UserError
from looped_common.files import write_json
from looped_common.progress import Progress, warn
from pipeline.convert.folders import new_folder, refuse_existing
from pipeline.inference.loading import load_model, open_model, open_vocabulary
from pipeline.inference.migrations import upgrade_lineage
from pipeline.model import ModelConfig, ModelFolder
from pipeline.model.block import hidden_matrices
from pipeline.model.folder import TOKENIZER, WEIGHTS
from pipeline.model.looped_lm import assemble
from pipeline.runtime.finder import MARKS
from pipeline.runtime.weights import check_unchanged, content_hash, identify_weights

FORMAT_VERSION = 1
_MAY_DIFFER = ("layout", "max_position_embeddings", "noise_seed", "initializer_range")  # of a layout, only K
_RELATED = 0.2  # the least cosine between two models' matrices. Those of two seeds are near 0


def average_models(
    sources: Sequence[Path], out: Path, trust_code: bool = False, allow_changed_code: bool = False
) -> None:
    """Write the model folder `out`. It has the first model's loop count, and the shortest context."""
    if len(sources) < 2:
        raise UserError("give two models or more to average")
    refuse_existing(out)
    folders = list(map(open_model, sources))
    for other in folders[1:]:
        _check_same_shape(folders[0], other)
    vocabulary, parents = _common_vocabulary(folders), []
    sums: dict[str, Tensor] = {}
    with Progress("Models read", len(folders)) as progress, torch.no_grad():
        for folder in folders:
            identity = identify_weights(folder.weights)
            model = load_model(folder.path, "cpu", trust_code, allow_changed_code)
            check_unchanged(folder.weights, identity)
            weights, matrices = dict(model.named_parameters()), set(hidden_matrices(*model.blocks))
            if sums:
                _check_tensors(folder, weights, sums)
                _warn_if_unrelated(folder, [(each, sums[name]) for name, each in weights.items() if each in matrices])
            for name, each in weights.items():
                sums[name] = sums[name].add_(each) if name in sums else each.double()
            origin = {key: folder.lineage.get(key) for key in ("run_id", "step")}
            parents.append(
                {"path": str(folder.path.absolute()), **origin, "weights_sha256": identity["weights_sha256"]}
            )
            progress.advance()

    contexts = [each.config.max_position_embeddings for each in folders]
    config = replace(folders[0].config, max_position_embeddings=min(filter(None, contexts), default=None))
    means = {name: sums.pop(name).div_(len(folders)).float() for name in list(sums)}
    with new_folder(out) as staging:
        conventions = vocabulary.conventions.model_dump(mode="json") if vocabulary else None
        if vocabulary:
            vocabulary.tokenizer.save(str(staging / TOKENIZER))
        lineage = _shared_lineage(folders) | {"averaged_from": parents}
        assemble(config, means, copy=False).save(staging, None, folders[0].eos_token, lineage, conventions)
        record = {"created": time.time(), "weights_sha256": content_hash(staging / WEIGHTS)}
        write_json(staging / MARKS["average"], {"format_version": FORMAT_VERSION, **record})


def _check_same_shape(first: ModelFolder, other: ModelFolder) -> None:
    def keys(config: ModelConfig) -> dict[str, Any]:
        kept = {key: value for key, value in config.all_keys().items() if key not in _MAY_DIFFER}
        return {"layout": replace(config.shape, loops=1), **kept, "branch_scale": config.branch_scale}

    ours, theirs = keys(first.config), keys(other.config)
    for key in (key for key in ours | theirs if ours.get(key) != theirs.get(key)):
        found, wanted = ({**each, "layout": of.config.layout}.get(key) for each, of in ((theirs, other), (ours, first)))
        raise UserError(
            f"{other.path}: its {key} is {found}, but {wanted} in {first.path}; average models of one shape"
        )


def _check_tensors(folder: ModelFolder, weights: dict[str, Any], sums: dict[str, Tensor]) -> None:
    """A part with parameters for each loop has others at another loop count."""
    ours, theirs = ({(name, each.shape) for name, each in tensors.items()} for tensors in (weights, sums))
    if ours != theirs:
        raise UserError(
            f"{folder.path}: differs from the others in {min(ours ^ theirs)[0]}; average models of one shape"
        )


def _warn_if_unrelated(folder: ModelFolder, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    cosines = [torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0) for ours, theirs in pairs]
    if torch.stack(cosines).mean() < _RELATED:
        warn(
            f"{folder.path}: its weights are unrelated to those before it, as another seed's would be, so their mean "
            "will be a poor model; average models that share a start"
        )


def _common_vocabulary(folders: Sequence[ModelFolder]) -> Vocabulary | None:
    known = [open_vocabulary(each, for_chat=True) for each in folders if (each.path / TOKENIZER).is_file()]
    if known and len(known) < len(folders):
        bare = next(each for each in folders if not (each.path / TOKENIZER).is_file())
        raise UserError(f"{bare.path}: has no {TOKENIZER}, so its vocabulary cannot be compared with the others'")
    templates = [each.conventions.chat for each in known if each.conventions.chat]
    for other in known[1:]:
        chat = other.conventions.chat
        same = {
            "tokenizer": other.agrees_with(known[0]),
            "start token": other.start_ids == known[0].start_ids,
            "chat template": not chat or chat.renders_as(templates[0]),
        }
        for what in (what for what, is_same in same.items() if not is_same):
            raise UserError(f"{other.name}: has another {what} than {known[0].name}; average models of one vocabulary")
    return reduce(Vocabulary.joined, known) if known else None


def _shared_lineage(folders: Sequence[ModelFolder]) -> dict[str, Any]:
    """The mean has seen all that any of the models has. Of their settings, it keeps those that they agree on."""
    first, *others = lineages = [upgrade_lineage(each.lineage, each.path) for each in folders]
    recipe = first.get("recipe", {}).items()
    shared = {
        key: value for key, value in recipe if all((key, value) in each.get("recipe", {}).items() for each in others)
    }
    return {
        "trained_on": list({data["fingerprint"]: data for each in lineages for data in each["trained_on"]}.values()),
        "has_untrained_exit_gate": any(each["has_untrained_exit_gate"] for each in lineages),
        **({"recipe": shared} if shared else {}),
    }
