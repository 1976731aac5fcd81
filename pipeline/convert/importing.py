"""Making a Looped model from a pretrained one: as it is, or with its layers regrouped into a loop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from looped_common.errors import UserError
from looped_common.progress import note
from pipeline.convert.architectures import read_config, read_weights
from pipeline.convert.folders import new_folder, refuse_existing
from pipeline.convert.looped_format import (
    is_looped_export,
    lineage_of_export,
    origin_of,
    read_export_config,
    read_export_weights,
)
from pipeline.convert.pretrained import Pretrained
from pipeline.convert.sample import Sample
from pipeline.convert.vocabulary import import_vocabulary
from pipeline.model import MAX_LOOPS, Layout, LoopedLM, ModelConfig
from pipeline.model.config import FULL, SLIDING
from pipeline.model.experts import sparse_layers
from pipeline.model.folder import TOKENIZER
from pipeline.model.loop_mix import LoopMix
from pipeline.model.looped_lm import assemble
from pipeline.model.state import Part


def import_model(
    source: str,
    out: Path,
    layout: str | None = None,
    core: Sequence[int] | None = None,
    eos_token: str | None = None,
    revision: str | None = None,
    sample: Sample | None = None,
    bos: bool = True,
    lossless: bool = False,
    trust_code: bool = False,
    allow_changed_code: bool = False,
) -> list[list[int]]:
    """Write the model folder `out`. Returns, for each layer of its core, the source's layers that it is made of.

    With a `sample`, the lineage's `text_loss` holds the loss on it before and after.
    """
    refuse_existing(out)
    options: dict[str, Any] = {"layout": layout, "core": core and list(core), "lossless": lossless}
    options |= {"revision": revision, "eos_token": eos_token, "bos": bos}
    wanted = None if layout is None else Layout.parse(layout, "--layout")
    if lossless and (wanted is None or core is not None):
        raise UserError("--lossless: keeps every layer in its place, so give --layout, such as 18+4x3+8, and no --core")
    pretrained = Pretrained(source, revision)
    is_export = is_looped_export(pretrained)
    config = read_export_config(pretrained, trust_code, allow_changed_code) if is_export else read_config(pretrained)
    shape = wanted or config.shape
    if is_looped := is_export or loops_already(config):
        if lossless or core is not None or replace(shape, loops=1) != replace(config.shape, loops=1):
            option = "--lossless" if lossless else "--layout" if core is None else "--core"
            raise UserError(f"{option}: {source} is looped already, as {config.layout}; only its loop count can change")
        origins = {f"core.{index}": [index] for index in range(shape.core)}
    else:
        if lossless:
            _check_keeps_every_layer(config.shape.core, shape)
        origins = choose_layers(config.shape.core, shape, core)
        _regrouped_config(config, shape, origins)  # refuse before reading any weights
    made_of = [layers for block, layers in origins.items() if block.startswith("core.")]
    vocabulary = import_vocabulary(
        pretrained, config.vocab_size, eos_token or origin_of(pretrained).get("eos_token"), bos
    )
    lineage: dict[str, Any] = {"imported_from": source, "revision": pretrained.revision}
    lineage["core_layers"] = wanted and made_of
    lineage["import_options"] = options
    lineage = {key: value for key, value in lineage.items() if value}
    if is_export:
        lineage |= lineage_of_export(pretrained)
        if (loops := pretrained.settings.get("loops", shape.loops)) != shape.loops:
            note(
                f"{source}: runs {loops} loops, and the import's K is {shape.loops}; give --loops {loops} for the same"
            )

    with new_folder(out) as folder:
        conventions = None
        if vocabulary:
            vocabulary.tokenizer.save(str(folder / TOKENIZER))
            eos_token, conventions = vocabulary.eos_token, vocabulary.conventions.model_dump(mode="json")
        rows = sample.rows(vocabulary, config.context_length) if sample else []
        model = read_model(pretrained, config)
        before = sample and sample.losses(model, rows, [config.shape.loops])[config.shape.loops]
        weights = dict(model.named_parameters()) if is_looped else _regroup(model, origins)
        regrouped = _at_loops(model.config, shape) if is_looped else _regrouped_config(model.config, shape, origins)
        if lossless:
            regrouped = replace(regrouped, loop_mix=True)  # type: ignore[call-arg]
            weights |= dict(LoopMix(regrouped).named_parameters("loop_mix"))
        model = assemble(regrouped, weights, copy=False).eval()
        if sample:
            counts = sorted({1, shape.loops, min(2 * shape.loops, MAX_LOOPS)})
            after = sample.losses(model, rows, counts) if wanted or core else {}
            lineage["text_loss"] = {"tokens": sum(len(row) - 1 for row in rows), "before": before, "after": after}
        model.save(folder, None, eos_token, lineage, conventions)
    return made_of


def _at_loops(config: ModelConfig, shape: Layout) -> ModelConfig:
    """Another K, under which the branches keep their scale."""
    return config if shape == config.shape else replace(config, layout=str(shape), residual_scale=config.branch_scale)


def loops_already(config: ModelConfig) -> bool:
    return config.shape.loops > 1 or config.variant != "standard" or config.loop_norm


def _check_keeps_every_layer(layers: int, layout: Layout) -> None:
    """Each layout that the error offers keeps two of the three parts."""
    if spare := layers - layout.physical_depth:
        changed = (replace(layout, **{part: getattr(layout, part) + spare}) for part in get_args(Part))
        fitting = [each for each in changed if min(each.prelude, each.core - 1, each.coda) >= 0]
        core = min(layout.core, layers)
        centred = Layout((layers - core) // 2, core, layout.loops, (layers - core + 1) // 2)
        raise UserError(
            f"--layout: {layout} has {layout.physical_depth} layers, but --lossless keeps all {layers}; let p + s + c "
            f"add up to that, as in {', '.join(map(str, fitting or [centred]))}"
        )


def choose_layers(layers: int, layout: Layout, core: Sequence[int] | None) -> dict[str, list[int]]:
    """The first layers become the prelude, the last the coda, and the core is chosen or averaged from the rest."""
    if layout.physical_depth > layers:
        raise UserError(f"--layout: {layout} needs {layout.physical_depth} layers, but the model has {layers}")
    middle = range(layout.prelude, layers - layout.coda)
    if core is None:
        shared = [list(middle[index :: layout.core]) for index in range(layout.core)]
    else:
        shared = [[layer] for layer in core]
        if len(shared) != layout.core:
            raise UserError(f"--core: names {len(shared)} layers, but the core of {layout} has {layout.core}")
        if not set(core) <= set(middle):
            raise UserError(f"--core: choose from layers {middle[0]}-{middle[-1]}, which lie between prelude and coda")
    return {
        **{f"prelude.{index}": [index] for index in range(layout.prelude)},
        **{f"core.{index}": sources for index, sources in enumerate(shared)},
        **{f"coda.{index}": [middle.stop + index] for index in range(layout.coda)},
    }


def _regrouped_config(config: ModelConfig, shape: Layout, origins: Mapping[str, Sequence[int]]) -> ModelConfig:
    """Each block keeps its layers' window and experts."""
    experts = config.extensions.get("experts")
    kinds: list[tuple[bool, bool]] = []
    for block, layers in origins.items():
        own = {(config.is_sliding(layer), bool(experts) and layer in sparse_layers(config)) for layer in layers}
        if len(own) > 1 or (len(layers) > 1 and any(is_sparse for _, is_sparse in own)):
            problem = (
                f"{block} would be the mean of layers {list(layers)}, which have experts or differ in their windows"
            )
            raise UserError(f"--layout: {problem}; choose the core's layers with --core")
        kinds += own
    keys: dict[str, Any] = {"layer_types": config.layer_types and [SLIDING if slides else FULL for slides, _ in kinds]}
    if experts:
        dense = [at for at, (_, is_sparse) in enumerate(kinds) if not is_sparse]
        parts = [part for part in get_args(Part) if getattr(shape, part)]
        keys["experts"] = experts | {"parts": parts, "dense_layers": dense} if len(dense) < len(kinds) else None
    return replace(config, layout=str(shape), **keys)


def read_model(pretrained: Pretrained, config: ModelConfig) -> LoopedLM:
    """The checkpoint as it is, with every tensor accounted for."""
    weights = dict((read_export_weights if is_looped_export(pretrained) else read_weights)(pretrained, config))
    if config.tie_word_embeddings and "lm_head.weight" in weights:
        if torch.equal(weights["lm_head.weight"], weights.setdefault("embed_tokens.weight", weights["lm_head.weight"])):
            del weights["lm_head.weight"]
        else:
            config = replace(config, tie_word_embeddings=False)  # as transformers does when the two differ
    return assemble(config, weights, pretrained.name, copy=False).eval()


@torch.no_grad()
def _regroup(plain: LoopedLM, origins: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {name: w for name, w in plain.named_parameters() if not name.startswith("core.")}
    for block, sources in origins.items():
        for name, _ in plain.core[sources[0]].named_parameters():
            tensors = [plain.core[source].get_parameter(name) for source in sources]
            weights[f"{block}.{name}"] = tensors[0] if len(tensors) == 1 else torch.stack([*tensors]).mean(0)
    return weights
