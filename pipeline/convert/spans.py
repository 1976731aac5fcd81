"""Which layers of a pretrained model to loop: what it costs in loss to run each span of them again, untrained."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_prep import Vocabulary
from looped_common.charts import save_figure
from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.intervals import t_interval
from looped_common.plots import ORANGE, Axis, Cell, Colours, Figure, Panel, Point, Style, around
from looped_common.progress import Progress
from looped_common.tables import write_csv
from pipeline.convert.architectures import read_config
from pipeline.convert.importing import loops_already, read_model
from pipeline.convert.looped_format import is_looped_export
from pipeline.convert.pretrained import Pretrained
from pipeline.convert.sample import Sample
from pipeline.convert.vocabulary import import_vocabulary
from pipeline.generate.text import choose_device
from pipeline.inference.batches import MicroBatch
from pipeline.inference.heldout import losses_of
from pipeline.inference.loading import load_model, open_model, open_vocabulary
from pipeline.model import Context, Layout, LoopedLM, ModelConfig, Site
from pipeline.model.folder import CONFIG
from pipeline.runtime.devices import autocast
from pipeline.runtime.results import make_output_folder
from pipeline.runtime.run_folder import run_of

TABLE, MAP = "spans.csv", "spans.png"
_NEGLIGIBLE = 0.01  # nats; the map has one colour for anything less


@dataclass(frozen=True)
class Span:
    rank: int
    first: int
    last: int
    layers: int
    layout: str
    loss: float
    increase: float  # over the parent's loss
    low: float | None  # its 95% interval, over the text's sequences
    high: float | None


def rank_spans(
    source: str, sample: Sample, out: Path, loops: int, longest: int, revision: str | None = None
) -> list[Span]:
    """Write the table and the map to `out`. Returns the spans, the cheapest first."""
    config, vocabulary, load = _open(source, revision)
    if loops_already(config) or config.extensions.keys() - {"experts"} or {config.initial, config.time} != {"none"}:
        raise UserError(
            f"{source}: is looped already, as {config.layout}; give the plain model that it is to be made of"
        )
    rows, depth = sample.rows(vocabulary, config.context_length), config.shape.physical_depth
    make_output_folder(out)
    device = choose_device(sample.device)
    model = load().to(device)
    spans = [range(first, stop) for stop in range(1, depth + 1) for first in range(max(stop - longest, 0), stop)]
    losses = []
    with Progress("Spans scored", len(rows) * len(spans)) as progress, torch.no_grad(), autocast("auto", device):
        for row in rows:
            found = _losses(model, MicroBatch.of_text(torch.tensor([row], device=device)), spans, loops)
            losses.append(next(found))
            for loss in found:
                losses.append(loss)
                progress.advance()
    by_row, targets = np.reshape(losses, (len(rows), -1)), np.array([len(row) - 1 for row in rows])
    by_row *= (targets / targets.mean())[:, None]  # so that plain means weigh every token alike
    increases, ranked = by_row[:, 1:] - by_row[:, :1], []
    for rank, at in enumerate(np.argsort(increases.mean(0)), 1):  # a loss that is not finite comes last
        span, increase = spans[at], increases[:, at]
        layout = str(Layout(span.start, len(span), loops, depth - span.stop))
        interval = t_interval(increase) if len(rows) > 1 and np.isfinite(increase).all() else (None, None)
        loss = float(by_row[:, at + 1].mean())
        ranked.append(Span(rank, span[0], span[-1], len(span), layout, loss, float(increase.mean()), *interval))
    write_csv(out / TABLE, list(map(asdict, ranked)))
    title = f"Loss {by_row[:, 0].mean():.3f} on {targets.sum():,} tokens, and its rise if a span runs {loops} times"
    save_figure(_draw_map(ranked, title), out / MAP)
    return ranked


def _open(source: str, revision: str | None) -> tuple[ModelConfig, Vocabulary | None, Callable[[], LoopedLM]]:
    """A Looped model or a transformers checkpoint. The weights are read last, once all else has been checked."""
    path = Path(source).expanduser()
    if run_of(path) or ((path / CONFIG).is_file() and "layout" in read_json(path / CONFIG)):
        folder = open_model(path)
        return folder.config, open_vocabulary(folder), lambda: load_model(folder.path)
    pretrained = Pretrained(source, revision)
    if is_looped_export(pretrained):
        raise UserError(f"{source}: is looped already; give the plain model that it is to be made of")
    config = read_config(pretrained)
    return config, import_vocabulary(pretrained, config.vocab_size, None, True), lambda: read_model(pretrained, config)


def _losses(model: LoopedLM, batch: MicroBatch, spans: Sequence[range], loops: int) -> Iterator[float]:
    """The plain loss, and then each span's. Every span goes on from the plain pass's state after its last layer."""
    layers: list[Callable[[Tensor], Tensor]] = []
    outputs: list[Tensor] = []

    def record(_: Site, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        layers.append(run)
        outputs.append(run(x))
        return outputs[-1]

    plain = model.read_out(model.unroll(model.embed(batch.inputs, 1, Context(tap=record))))
    yield losses_of(model, plain, batch).item()
    for span in spans:
        x = outputs[span[-1]]
        for layer in [*span] * (loops - 1) + [*range(span.stop, len(layers))]:
            x = layers[layer](x)
        yield losses_of(model, model.norm(x), batch).item()


def cheapest_of_each_length(ranked: Sequence[Span]) -> list[Span]:
    return sorted({span.layers: span for span in reversed(ranked)}.values(), key=lambda span: span.layers)


def _draw_map(ranked: Sequence[Span], title: str) -> Figure:
    depth, longest = max(span.last for span in ranked) + 1, max(span.layers for span in ranked)
    x = Axis("The span's first layer, counted from 0", (-0.5, depth - 0.5), is_integer=True)
    y = Axis("Layers in the span", (0.5, longest + 0.5), is_integer=True)
    panel = Panel(x, y, title, (min(max(18 * depth, 420), 1100), min(max(22 * longest, 150), 600)))
    worst = max([10 * _NEGLIGIBLE, *(span.increase for span in ranked if np.isfinite(span.increase))])
    cells = (Cell(around(s.first), around(s.layers), max(s.increase, _NEGLIGIBLE), asdict(s)) for s in ranked)
    panel.cells(cells, Colours("Increase in loss (nats)", _NEGLIGIBLE, worst, is_log=True, low_is_bright=True))
    best = [Point(span.first, span.layers) for span in cheapest_of_each_length(ranked)]
    panel.line(Style("the cheapest of its length", ORANGE, "circle", 9, width=0), best)
    return Figure([panel])
