"""An analysis as CSV files, and as text for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.analyze.analysis import Analysis
from pipeline.analyze.blocks import describe_lags

Row = dict[str, Any]


def tables(analysis: Analysis) -> dict[str, list[Row]]:
    """Rows by file name. A table of lags is there only if some pair lies beyond the training horizon."""
    blocks, lags = analysis.blocks, analysis.summary_lags
    loops = [{"loop": loop, "depth": blocks.layout.executed_depth(loop)} for loop in range(1, blocks.loops + 1)]
    found = {
        "geometry.csv": _rows(analysis, loops, analysis.geometry()),
        "interaction.csv": list(_interaction_rows(analysis)),
        "lags.csv": _group_rows(analysis, [({"lag": lag}, blocks.at_lags([lag])) for lag in blocks.lags]),
    }
    if lags:
        found["summary.csv"] = _group_rows(analysis, [({"lags": " ".join(map(str, lags))}, blocks.at_lags(lags))])
        pairings = [({"source_layer": a, "target_layer": b}, pairs) for (a, b), pairs in blocks.pairings(lags).items()]
        found["pairings.csv"] = _group_rows(analysis, pairings)
    return {name: rows for name, rows in found.items() if rows}


def summarise(analysis: Analysis) -> str:
    geometry, blocks = analysis.geometry(), analysis.blocks
    lines = ["loop  " + "  ".join(geometry)]
    for loop in range(1, blocks.loops + 1):
        cells = [f"{draws[0, loop - 1]:>#{len(name)}.5g}" for name, draws in geometry.items()]
        lines.append("  ".join([f"{loop:>4}", *cells, *["K"] * (loop == blocks.layout.loops)]))
    if lags := analysis.summary_lags:
        (row,) = _group_rows(analysis, [({}, blocks.at_lags(lags))])
        interval = f" [{row['c_low']:.4g}, {row['c_high']:.4g}]" if "c_low" in row else ""
        lines.append(f"Mean C over {describe_lags(lags)} ({row['pairs']:,} pairs beyond K): {row['c']:.4g}{interval}")
    return "\n".join(lines)


def _interaction_rows(analysis: Analysis) -> Iterator[Row]:
    blocks = analysis.blocks
    for source in range(len(blocks) - 1):
        targets = range(source + 1, len(blocks))
        labels = [{"source": source, "target": target, "lag": int(blocks.lag[source, target])} for target in targets]
        draws = {name: values[:, source + 1 :] for name, values in analysis.interaction(source).items()}
        for target, row in zip(targets, _rows(analysis, labels, draws), strict=True):
            for end, index in (("source", source), ("target", target)):
                row |= {f"{end}_{key}": value for key, value in blocks.occurrences[index]._asdict().items()}
            yield row | {"beyond_horizon": int(blocks.beyond_horizon[source, target])}


def _group_rows(analysis: Analysis, groups: Sequence[tuple[Row, np.ndarray]]) -> list[Row]:
    if not groups:
        return []
    labels = [label | {"pairs": int(pairs.sum())} for label, pairs in groups]
    return _rows(analysis, labels, analysis.pair_means([pairs for _, pairs in groups]))


def _rows(analysis: Analysis, labels: Sequence[Row], draws: Mapping[str, np.ndarray]) -> list[Row]:
    """Each label, then its values, then their intervals."""
    estimates = {name: analysis.estimate(values) for name, values in draws.items()}
    columns = {name: estimate.value for name, estimate in estimates.items()}
    for name, (_, low, high) in estimates.items():
        if low is not None and high is not None:
            columns |= {f"{name}_low": low, f"{name}_high": high}
    return [
        label | {name: float(values[index]) for name, values in columns.items()} for index, label in enumerate(labels)
    ]
