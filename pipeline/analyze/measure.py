"""Running the model: everything that an analysis needs, as one row of means for each sequence."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from data_prep import ShardReader
from looped_common.progress import Progress
from pipeline.analyze.geometry import measure_geometry
from pipeline.analyze.skips import CleanPass
from pipeline.devices import Precision, Ranks, autocast
from pipeline.heldout import batches, loss_by_depth
from pipeline.model import LoopedLM

# The first axis is the sequence. `response` is [sequence, source, target]; the others run over loops or blocks.
Measurements = dict[str, np.ndarray]

TOKENS_AT_ONCE = 2048


def measure(
    model: LoopedLM, reader: ShardReader, sequences: int, loops: int, precision: Precision, ranks: Ranks
) -> Measurements:
    """The first `sequences` of `reader`, shared out over the ranks. Every rank returns them all, in order."""
    mine = ranks.share(range(sequences))
    batch_size = max(TOKENS_AT_ONCE // reader.manifest.seq_len, 1)
    blocks = model.layout.executed_depth(loops)
    label = "Block pairs" if ranks.size == 1 else f"Block pairs on rank 0 of {ranks.size}"
    rows: Measurements = {}
    with Progress(label, len(mine) * blocks * (blocks - 1) // 2, quiet=not ranks.is_main) as progress:
        for number, input_ids in enumerate(batches(reader, mine, batch_size, ranks.device)):
            for name, values in measure_batch(model, input_ids, loops, precision, progress.advance).items():
                # Made once: small arrays kept from each batch would stop a CPU reusing the memory between them.
                if name not in rows:
                    rows[name] = np.empty((len(mine), *values.shape[1:]), values.dtype)
                rows[name][number * batch_size :][: len(values)] = values
    shares = ranks.gather((mine, rows))
    order = np.argsort([index for indices, _ in shares for index in indices])
    parts = [part for _, part in shares if part]
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


@torch.inference_mode()
def measure_batch(
    model: LoopedLM, input_ids: Tensor, loops: int, precision: Precision, on_pairs: Callable[[int], None]
) -> Measurements:
    losses = loss_by_depth(model, input_ids, range(1, loops + 1), precision)
    with autocast(precision, input_ids.device):
        clean = CleanPass(model, input_ids, loops)
        states = [state.hidden for state in clean.states]
        measured = measure_geometry(states, _state_at_horizon(model, input_ids, states))
        measured["loss"] = torch.stack([depth.loss for depth in losses], dim=1)
        measured |= clean.norms()
        measured["response"] = measure_responses(clean, on_pairs)
    return {name: values.cpu().numpy() for name, values in measured.items()}


def measure_responses(clean: CleanPass, on_pairs: Callable[[int], None]) -> Tensor:
    """[batch, source, target]."""
    batch, blocks = len(clean.input_ids), len(clean.sites)
    responses = clean.updates[0].new_zeros(batch, blocks, blocks)
    for source in range(blocks - 1):
        responses[:, source] = clean.responses(source)
        on_pairs(batch * (blocks - 1 - source))
    return responses


def _state_at_horizon(model: LoopedLM, input_ids: Tensor, states: Sequence[Tensor]) -> Tensor:
    """h_K of this pass; if it stops short of K, of a pass as in training."""
    horizon = model.layout.loops
    return states[horizon] if horizon < len(states) else model.unroll(model.embed(input_ids)).hidden
