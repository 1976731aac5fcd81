"""A short look at held-out loss during training, so that a model that will not extrapolate shows early."""

import math

import numpy as np
import torch
from torch import Tensor

from data_prep import ShardReader
from pipeline.devices import Precision
from pipeline.heldout import loss_by_depth
from pipeline.model import MAX_LOOPS, LoopedLM
from pipeline.train.config import RunConfig
from pipeline.train.engine import Engine


def validate(engine: Engine, reader: ShardReader, config: RunConfig) -> dict[str, float]:
    """`val_loss/rN` at a few loop counts, and `state_norm/loopN` at each loop of the deepest."""
    horizon = config.model.shape.loops
    default = [math.ceil(horizon / 2), horizon, 2 * horizon, 3 * horizon] if horizon > 1 else [1]
    counts = sorted({min(count, MAX_LOOPS) for count in config.train.validate_loops or default})
    sequences = min(config.train.validate_sequences, len(reader))
    ranks, size = engine.ranks, engine.shape.micro_batch
    totals = torch.zeros(len(counts) + counts[-1], dtype=torch.float64, device=ranks.device)

    engine.model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for first in range(0, sequences, ranks.size * size):
            mine = ranks.share(range(first, min(first + ranks.size * size, sequences)))
            # ZeRO-3 needs every rank in every pass, so one with nothing left runs a sequence and ignores it.
            batch = torch.from_numpy(reader.read(np.array(mine or [0]))).to(ranks.device)
            totals += engine.run(_measure, batch, counts, engine.precision)[:, : len(mine)].sum(1)
    engine.model.train()

    names = [f"val_loss/r{count}" for count in counts] + [f"state_norm/loop{t}" for t in range(1, counts[-1] + 1)]
    return dict(zip(names, (engine.sum(totals) / sequences).tolist(), strict=True))


def _measure(model: LoopedLM, batch: Tensor, counts: list[int], precision: Precision) -> Tensor:
    rows = [result.loss for result in loss_by_depth(model, batch, counts, precision)]
    state = model.embed(batch, counts[-1])
    for _ in range(counts[-1]):
        state = model.step(state)
        rows.append(state.hidden.norm(dim=-1).mean(1).double())
    return torch.stack(rows)
