"""A short look at held-out loss during training, so that a model that will not extrapolate shows early."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep import IGNORE
from looped_common.progress import Progress
from pipeline.devices import chunk_rows
from pipeline.model import MAX_LOOPS, LoopedLM
from pipeline.train.batches import MicroBatch, Source, Stream
from pipeline.train.config import RunConfig
from pipeline.train.engine import Engine
from pipeline.train.profiling import phase

# Of the logits that training holds at once. These are in fp32, and must not set the peak of memory.
_SHARE_OF_ROWS = 8


@phase("validation")
def validate(engine: Engine, stream: Stream, config: RunConfig) -> dict[str, float]:
    """`val_loss/rN` at a few loop counts and `state_norm/loopN` at each loop of the deepest, over all sources."""
    horizon = config.model.shape.loops
    default = [math.ceil(horizon / 2), horizon, 2 * horizon, 3 * horizon] if horizon > 1 else [1]
    counts = sorted({min(count, MAX_LOOPS) for count in config.train.validate_loops or default})
    sizes = [min(config.train.validate_sequences, each.manifest.sequences("val")) for each in stream.sources]
    sources = [(source, size) for source, size in zip(stream.sources, sizes, strict=True) if size]
    names = [f"val_loss/r{count}" for count in counts] + [f"state_norm/loop{t}" for t in range(1, counts[-1] + 1)]
    record: dict[str, float] = {}

    engine.model.eval()
    quiet = not engine.ranks.is_main
    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        Progress("validating", sum(sizes), quiet=quiet) as progress,
    ):
        for source, size in sources:
            values = _validate_source(engine, stream, source, size, counts, progress)
            share = source.weight / sum(each.weight for each, _ in sources)
            record |= {name: record.get(name, 0) + share * value for name, value in zip(names, values, strict=True)}
            if len(stream.sources) > 1:
                record |= {f"source_val_loss/{source.name}/r{r}": loss for r, loss in zip(counts, values, strict=False)}
    engine.model.train()
    return record


def _validate_source(
    engine: Engine, stream: Stream, source: Source, sequences: int, counts: list[int], progress: Progress
) -> list[float]:
    ranks, reader, at_once = engine.ranks, source.reader("val"), engine.ranks.size * engine.shape.micro_batch
    totals = torch.zeros(1 + len(counts) + counts[-1], dtype=torch.float64, device=ranks.device)
    for first in range(0, sequences, at_once):
        indices = range(first, min(first + at_once, sequences))
        # ZeRO-3 needs every rank in every pass, so one with nothing left runs a sequence and ignores it.
        mine = ranks.share(indices)
        samples = torch.from_numpy(stream.read(source, reader, mine or [0])).to(ranks.device)
        totals += engine.run(_measure, stream.micro_batch(samples), counts)[:, : len(mine)].sum(1)
        progress.advance(len(indices))
    targets, losses, norms = engine.sum(totals).split((1, len(counts), counts[-1]))
    return torch.cat((losses / targets, norms / sequences)).tolist()


def _measure(model: LoopedLM, batch: MicroBatch, counts: list[int]) -> Tensor:
    """For each sequence: its targets, its summed loss at each count, and its state's mean norm at each loop."""
    losses: list[Tensor] = []
    norms: list[Tensor] = []
    for planned in counts if model.is_time_conditioned else counts[-1:]:
        state, norms = model.embed(batch.inputs, planned, batch.context()), []
        while state.loop < planned:
            state = model.step(state)
            norms.append(state.hidden.norm(dim=-1).mean(1))
            if state.loop == planned or (state.loop in counts and not model.is_time_conditioned):
                losses.append(_summed_loss(model, model.read_out(state), batch.labels))
    return torch.stack([row.double() for row in ((batch.labels != IGNORE).sum(1), *losses, *norms)])


def _summed_loss(model: LoopedLM, hidden: Tensor, labels: Tensor) -> Tensor:
    rows = chunk_rows(model.config.vocab_size, hidden.device) // _SHARE_OF_ROWS
    chunks = zip(hidden.flatten(0, 1).split(rows), labels.flatten().split(rows), strict=True)
    losses = [F.cross_entropy(model.lm_head(x), wanted, ignore_index=IGNORE, reduction="none") for x, wanted in chunks]
    return torch.cat(losses).view(labels.shape).double().sum(1)
