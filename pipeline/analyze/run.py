"""`looped analyze` and `looped overlay`, from the request to the files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from looped_common.charts import save_figure
from looped_common.errors import UserError
from looped_common.files import atomic_file
from looped_common.lock import WriterLock
from looped_common.progress import note, warn
from looped_common.tables import show, terminal_table, write_csv
from pipeline.analyze.analysis import (
    Analysis,
    Difference,
    ExecutedBlocks,
    describe_lags,
    describe_numbers,
    differences,
    open_analyses,
)
from pipeline.analyze.figures import FIGURES, draw
from pipeline.analyze.measure import Measurements, measure
from pipeline.analyze.request import (
    MEASUREMENTS,
    PAPER_SEQUENCES,
    RECORD,
    AnalysisRequest,
    holds_measurements,
    measurement_label,
)
from pipeline.inference.heldout import HeldOut
from pipeline.inference.loading import load_measured, open_heldout, open_model
from pipeline.model import ModelConfig
from pipeline.model.cost import as_run
from pipeline.runtime.devices import Ranks
from pipeline.runtime.results import LOCK, Result, claim, make_output_folder
from pipeline.runtime.weights import identify_weights

Row = dict[str, Any]

_TABLES_OF_PAIRS = ("interaction.csv", "lags.csv", "summary.csv", "pairings.csv")
_DIFFERENCES = "differences.csv"
# An update is the difference of two fp32 states. Below this share of their size, it keeps under three digits.
_SMALLEST_CLEAR_UPDATE = 1e-4


def check(request: AnalysisRequest) -> tuple[dict[str, Any], HeldOut]:
    """Refuse a bad request before any work. Returns its record and its sequences."""
    model = open_model(request.model)
    model.load_plugins(request.trust_code)
    heldout = open_heldout(request, model, request.most_sequences)
    largest = max(heldout.sources, key=lambda source: source.count)
    if request.sequences is not None and request.sequences > largest.count:
        raise UserError(
            f"{largest.reader.folder}: has {largest.count} validation sequences, fewer than the {request.sequences} "
            "asked for; lower --sequences, or prepare the data with a larger --val-fraction"
        )
    record = {
        "model": str(model.path.resolve()),
        **identify_weights(model.weights),
        "lineage": model.lineage,
        "data": str(heldout.sources[0].reader.folder.resolve()),
        "sources": heldout.mixture,
        "seq_len": heldout.seq_len,
        "is_plain": heldout.is_plain,
        **request.describe(model.config.as_dict(), heldout),
    }
    ExecutedBlocks(model.config.shape, record["loops"]).summary_lags(request.lags)
    return record, heldout


def analyze(request: AnalysisRequest) -> Analysis | None:
    """Fill `request.out`. Under a launcher every rank calls this, and only rank 0 gets the result."""
    (record, heldout), ranks, folder = check(request), Ranks.join(), open_model(request.model)
    with ExitStack() as held:
        ranks.from_main(partial(claim, request.out, held))
        if ranks.is_main:
            _warn_of_limits(request, record, folder.config)
        # Load the model even if the measurements exist: only its probe can tell whether the code has changed.
        model = load_measured(folder, record, request, quiet=not ranks.is_main)
        record["changed_code"] = model.changed_code
        record["passes"] = as_run(model.config).passes
        if is_stored := ranks.from_main(partial(holds_measurements, request.out, record)):
            measurements = load_file(request.out / MEASUREMENTS) if ranks.is_main else {}
        else:
            measurements = measure(model.to(ranks.device), heldout, record["loops"], record["precision"], ranks)
        if not ranks.is_main:
            return None
        if is_stored:
            note(f"{request.out}: already holds these measurements; summarising them again")
        _refuse_non_finite(request.model, measurements)
        _warn_of_faint_updates(measurements)
        analysis = Analysis(record, measurements, request)
        _write(analysis, request.out)
    return analysis


def write_overlay(folders: Mapping[str, Path], out: Path, lags: Sequence[int] | None = None) -> list[Difference]:
    if (out / RECORD).exists():
        raise UserError(f"{out}: holds an analysis, whose pictures the overlay would replace; name another folder")
    analyses = open_analyses(folders, lags)
    make_output_folder(out)
    for name, analysis in analyses.items():
        if not analysis.summary_lags:
            reason = "set --lags to some that all have" if any(analysis.blocks.lags) else analysis.blocks.why_missing(1)
            warn(f"{name} has no lag summary: {reason}")
    if changed := [name for name, analysis in analyses.items() if analysis.record.get("changed_code")]:
        warn(f"{', '.join(changed)}: analysed under other code than the model was saved with")
    for name, analysis in analyses.items():
        status = Result(Path(folders[name]), "analysis").status(changed_code=analysis.record["changed_code"])
        if not status.holds:
            raise UserError(f"{folders[name]}: {status.reason}; run `looped analyze` again")
    if len({analysis.record["precision"] for analysis in analyses.values()}) > 1:
        warn("these analyses differ in precision, and bf16's rounding adds to every response")
    found = differences(analyses)
    rows = [asdict(row) | {"lags": " ".join(map(str, row.lags))} for row in found]
    rows = [row | {flag: int(row[flag]) for flag in ("paired", "same_loops")} for row in rows]
    with WriterLock(out / LOCK):
        _write_figures(analyses, out)
        (out / _DIFFERENCES).unlink(missing_ok=True)
        if rows:
            write_csv(out / _DIFFERENCES, rows)
    return found


def _warn_of_limits(request: AnalysisRequest, record: dict[str, Any], config: ModelConfig) -> None:
    count, data = record["sequences"], record["data"]
    if request.sequences is None and count < PAPER_SEQUENCES:
        warn(f"{data}: has only {count} validation sequences, where the paper uses {PAPER_SEQUENCES}")
    if count == 1:
        warn("one sequence cannot be resampled, so there are no intervals")
    if record["seq_len"] > config.context_length:
        warn(f"{data}: its sequences are longer than the model's context of {config.context_length} tokens")
    blocks = ExecutedBlocks(config.shape, record["loops"])
    if not blocks.summary_lags(request.lags):
        warn(f"there will be no lag summary: {blocks.why_missing(1)}")


def _refuse_non_finite(model: Path, measurements: Measurements) -> None:
    if not all(np.isfinite(values).all() for values in measurements.values()):
        loops = np.flatnonzero(~np.isfinite(measurements["loss"] + measurements["variance"]).all(axis=0)) + 1
        where = f"from loop {loops[0]} on" if loops.size else "within these loops"
        raise UserError(
            f"{model}: its states overflow or are NaN {where}; analyse fewer --loops, if it has not diverged"
        )


def _warn_of_faint_updates(measurements: Measurements) -> None:
    update, state = (measurements[name].mean(0, dtype=np.float64) for name in ("update_norm", "input_norm"))
    problems = {
        "never change their input; C is 0 where they are the target": update == 0,
        f"change their input by under {_SMALLEST_CLEAR_UPDATE:g} of its size, so rounding blurs their responses": (
            (update > 0) & (update < _SMALLEST_CLEAR_UPDATE * state)
        ),
    }
    for problem, blocks in problems.items():
        if blocks.any():
            warn(f"executed blocks {describe_numbers(np.flatnonzero(blocks).tolist())} {problem}")


def _write(analysis: Analysis, out: Path) -> None:
    """analysis.json is deleted first and written last, so a folder that has one is complete and consistent."""
    for name in (RECORD, *_TABLES_OF_PAIRS):
        (out / name).unlink(missing_ok=True)
    with atomic_file(out / MEASUREMENTS) as temporary:
        temporary.write_bytes(save(analysis.measurements, measurement_label(analysis.record)))
    rows = tables(analysis)
    for name, table in rows.items():
        write_csv(out / name, table)
    model = Path(analysis.record["model"])
    pictures = _write_figures({(model.parent if model.name == "model" else model).name: analysis}, out)
    Result(out, "analysis").write(analysis.record | {"files": [*rows, *pictures]})


def _write_figures(analyses: Mapping[str, Analysis], out: Path) -> list[str]:
    figures, written = draw(analyses), []
    for name in FIGURES:
        paths = [out / f"{name}.png", out / f"{name}.pdf"]
        if name in figures:
            save_figure(figures[name], *paths)
            written += [path.name for path in paths]
        else:
            for path in paths:
                path.unlink(missing_ok=True)  # from an earlier run with more loops
    return written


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


def print_summary(analysis: Analysis) -> None:
    geometry, blocks = analysis.geometry(), analysis.blocks
    rows = [
        [
            loop,
            *(f"{draws[0, loop - 1]:#.5g}" for draws in geometry.values()),
            "K" if loop == blocks.layout.loops else "",
        ]
        for loop in range(1, blocks.loops + 1)
    ]
    show(terminal_table(["loop", *geometry, ""], rows, numeric=["loop", *geometry]))
    if lags := analysis.summary_lags:
        (row,) = _group_rows(analysis, [({}, blocks.at_lags(lags))])
        interval = f" [{row['c_low']:.4g}, {row['c_high']:.4g}]" if "c_low" in row else ""
        print(f"Mean C over {describe_lags(lags)} ({row['pairs']:,} pairs beyond K): {row['c']:.4g}{interval}")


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
