"""What one micro-batch minimises."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.model import Context, LoopedLM
from pipeline.train.batches import MicroBatch
from pipeline.train.config import TrainSettings
from pipeline.train.draws import Paths
from pipeline.train.loss import cross_entropy


def objective(model: LoopedLM, batch: MicroBatch, paths: Paths, train: TrainSettings) -> tuple[Tensor, Tensor]:
    """The loss to minimise and, detached, its next-token part, which is comparable across all models."""

    def final_hidden(path: tuple[int, ...]) -> Tensor:
        state = model.embed(batch.sequences, path, Context(noise_keys=batch.noise_keys))
        if train.backprop_loops:
            with torch.no_grad():
                state = model.unroll(state, len(path) - train.backprop_loops)
        return model.read_out(model.unroll(state))

    def next_token_loss(hidden: Tensor) -> Tensor:
        inputs, targets = hidden[:, :-1].flatten(0, 1), batch.sequences[:, 1:].flatten()
        return cross_entropy(inputs, model.lm_head.weight, targets, compiled=bool(train.compile))

    hidden = final_hidden((1,) * paths.loops)
    total = loss = next_token_loss(hidden)
    if paths.shortcut:
        short = final_hidden(paths.shortcut)
        total = total + train.shortcut_weight * next_token_loss(short)
        total = total + train.consistency_weight * F.mse_loss(short, hidden.detach())
    return total, loss.detach()
