"""Loss on held-out sequences at many loop counts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_prep import IGNORE, ShardReader, read_manifest, tokenizer_hash
from looped_common.errors import UserError
from looped_common.files import is_visible
from looped_common.progress import warn
from pipeline.devices import Precision, autocast, chunk_rows
from pipeline.model import MAX_LOOPS, Layout, LoopedLM, ModelFolder, load_model
from pipeline.model.folder import CHECKS, CONFIG, TOKENIZER, WEIGHTS
from pipeline.runs.freshness import check_unchanged


def target_logprobs(model: LoopedLM, hidden: Tensor, targets: Tensor) -> Tensor:
    """log p(target) at each row of `hidden`, [rows, width], without ever holding all the logits."""
    rows = chunk_rows(model.config.vocab_size, hidden.device)
    pieces = [
        model.lm_head(states).log_softmax(-1).gather(-1, wanted[:, None])[:, 0]
        for states, wanted in zip(hidden.split(rows), targets.split(rows), strict=True)
    ]
    return torch.cat(pieces)


class Batch(NamedTuple):
    input_ids: Tensor
    labels: Tensor | None = None  # what each position must predict, or IGNORE; by default, the next token

    def mean_over_targets(self, values: Tensor) -> Tensor:
        """Each sequence's mean of `values`, [batch, length], over the positions that predict something."""
        if self.labels is None:
            return values[:, : self.input_ids.shape[1] - 1].double().mean(1)
        counted = self.labels != IGNORE
        return values.double().where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)

    def loss(self, model: LoopedLM, hidden: Tensor) -> Tensor:
        """Each sequence's, in nats, from a read-out."""
        targets = self.input_ids[:, 1:] if self.labels is None else self.labels.clamp(min=0)
        logprobs = target_logprobs(model, hidden[:, : targets.shape[1]].flatten(0, 1), targets.flatten())
        return -self.mean_over_targets(logprobs.view(targets.shape))


def batches(reader: ShardReader, indices: Sequence[int], size: int, device: torch.device) -> Iterator[Batch]:
    for start in range(0, len(indices), size):
        inputs, labels, _ = map(torch.from_numpy, reader.samples(np.asarray(indices[start : start + size])))
        yield Batch(inputs.to(device), labels.to(device) if reader.manifest.has_labels else None)


@dataclass(frozen=True)
class DepthLoss:
    loops: int
    loss: Tensor  # [batch]: each sequence's mean over its targets, in nats
    state_norm: Tensor  # [batch]: each sequence's mean ‖h_r‖


@torch.no_grad()
def loss_by_depth(
    model: LoopedLM,
    sequences: Tensor,
    loop_counts: Sequence[int],
    precision: Precision = "auto",
    labels: Tensor | None = None,
) -> list[DepthLoss]:
    """One entry per loop count, in rising order. The model must be in evaluation mode."""
    batch = Batch(sequences, labels)
    with autocast(precision, sequences.device):
        return [
            DepthLoss(state.loop, batch.loss(model, model.read_out(state)), state.hidden.norm(dim=-1).mean(1))
            for state in model.sweep(sequences, loop_counts)
        ]


def open_model(path: Path) -> ModelFolder:
    """`ModelFolder.open`, for a model that another node may have just written."""
    folder = path if is_visible(path / CONFIG) else path / "model"
    for name in (CONFIG, WEIGHTS, TOKENIZER, CHECKS):
        is_visible(folder / name)
    return ModelFolder.open(path)


def load_measured(
    folder: ModelFolder, record: Mapping[str, Any], trust_code: bool, allow_changed_code: bool, quiet: bool
) -> LoopedLM:
    """The model whose weights `record` names, on the CPU."""
    model = load_model(folder.path, trust_code=trust_code, allow_changed_code=allow_changed_code)
    check_unchanged(folder.weights, record)
    if model.changed_code and not quiet:
        warn(f"{folder.path}: no longer computes what it did when it was saved; these results are marked changed_code")
    return model


def open_heldout(data: Path, model: ModelFolder) -> ShardReader:
    """The validation split of `data`, once it is known to suit `model`."""
    manifest = read_manifest(data)
    if manifest.tokenizer_hash != tokenizer_hash(model.tokenizer):
        raise UserError(
            f"{data}: packed with another tokenizer than {model.path}'s; prepare it with --tokenizer {model.tokenizer}"
        )
    if not manifest.sequences("val"):
        raise UserError(f"{data}: has no validation sequences; prepare it with a larger --val-fraction")
    return ShardReader(data, "val")


def default_loop_counts(layout: Layout) -> range:
    """1 to 3K, as in the paper. A NonLoop model runs once."""
    return range(1, 2 if layout.loops == 1 else min(3 * layout.loops, MAX_LOOPS) + 1)
