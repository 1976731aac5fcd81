"""Loss on held-out sequences at many loop counts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_prep import ShardReader, read_manifest, tokenizer_hash
from looped_common.errors import UserError
from looped_common.files import is_visible
from pipeline.devices import Precision, autocast, chunk_rows
from pipeline.model import MAX_LOOPS, Layout, LoopedLM, ModelFolder
from pipeline.model.folder import CONFIG, TOKENIZER, WEIGHTS


def target_logprobs(model: LoopedLM, hidden: Tensor, targets: Tensor) -> Tensor:
    """log p(target) at each row of `hidden`, [rows, width], without ever holding all the logits."""
    rows = chunk_rows(model.config.vocab_size, hidden.device)
    pieces = [
        model.lm_head(states).float().log_softmax(-1).gather(-1, wanted[:, None])[:, 0]
        for states, wanted in zip(hidden.split(rows), targets.split(rows), strict=True)
    ]
    return torch.cat(pieces)


@dataclass(frozen=True)
class DepthLoss:
    loops: int
    loss: Tensor  # [batch]: each sequence's mean over its targets, in nats
    state_norm: Tensor  # [batch]: each sequence's mean ‖h_r‖


@torch.no_grad()
def loss_by_depth(
    model: LoopedLM, sequences: Tensor, loop_counts: Sequence[int], precision: Precision = "auto"
) -> list[DepthLoss]:
    """One entry per loop count, in rising order. The model must be in evaluation mode."""
    results = []
    with autocast(precision, sequences.device):
        for state in model.sweep(sequences, loop_counts):
            hidden = model.read_out(state)[:, :-1].flatten(0, 1)
            logprobs = target_logprobs(model, hidden, sequences[:, 1:].flatten()).view(len(sequences), -1)
            results.append(DepthLoss(state.loop, -logprobs.double().mean(1), state.hidden.norm(dim=-1).mean(1)))
    return results


def batches(reader: ShardReader, indices: Sequence[int], size: int, device: torch.device) -> Iterator[Tensor]:
    for start in range(0, len(indices), size):
        yield torch.from_numpy(reader.read(np.asarray(indices[start : start + size]))).to(device)


def open_model(path: Path) -> ModelFolder:
    """`ModelFolder.open`, for a model that another node may have just written."""
    folder = path if is_visible(path / CONFIG) else path / "model"
    for name in (CONFIG, WEIGHTS, TOKENIZER):
        is_visible(folder / name)
    return ModelFolder.open(path)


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
