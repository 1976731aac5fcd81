"""`looped analyze` and `looped overlay`, from the request to the files."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from looped_common.errors import UserError
from looped_common.files import atomic_file, write_json
from looped_common.progress import note, warn
from pipeline.analyze.analysis import Analysis
from pipeline.analyze.blocks import ExecutedBlocks
from pipeline.analyze.figures import FIGURES, draw
from pipeline.analyze.measure import Measurements, measure
from pipeline.analyze.overlay import Difference, differences, open_analyses
from pipeline.analyze.request import (
    MEASUREMENTS,
    PAPER_SEQUENCES,
    RECORD,
    AnalysisRequest,
    describe,
    read_record,
    same_measurements,
)
from pipeline.analyze.tables import tables, write_table
from pipeline.model import ModelFolder, load_model
from pipeline.runtime.heldout import open_heldout
from pipeline.runtime.plots import save_figure
from pipeline.runtime.ranks import Ranks

_TABLES_OF_PAIRS = ("interaction.csv", "lags.csv", "summary.csv", "pairings.csv")
_DIFFERENCES = "differences.csv"


def check(request: AnalysisRequest) -> tuple[dict[str, Any], bool]:
    """Refuse a bad request before any work. Returns its record, and whether its measurements are already stored."""
    model = ModelFolder.open(request.model)
    open_heldout(request.data, model)
    stored = read_record(request.out)
    record = describe(request, stored)
    ExecutedBlocks(model.config.shape, record["loops"]).summary_lags(request.lags)
    request.out.mkdir(parents=True, exist_ok=True)
    return record, stored is not None and same_measurements(stored, record)


def analyze(request: AnalysisRequest) -> Analysis | None:
    """Fill `request.out`. Under a launcher every rank calls this, and only rank 0 gets the result."""
    record, is_measured = check(request)
    ranks = Ranks.join()
    if ranks.is_main:
        _warn_of_limits(request, record)
    if all(ranks.gather(is_measured)):
        if not ranks.is_main:
            return None
        note(f"{request.out}: already holds these measurements; summarising them again")
        measurements = Analysis.open(request.out).measurements
    else:
        model, reader = (
            load_model(request.model, ranks.device),
            open_heldout(request.data, ModelFolder.open(request.model)),
        )
        measurements = measure(model, reader, record["sequences"], record["loops"], request.precision, ranks)
        if not ranks.is_main:
            return None
        _check_values(request.model, measurements)
    analysis = Analysis(record, measurements, request)
    _write(analysis, request.out)
    return analysis


def write_overlay(folders: Mapping[str, Path], out: Path, lags: Sequence[int] | None = None) -> list[Difference]:
    if (out / RECORD).exists():
        raise UserError(f"{out}: holds an analysis, whose pictures the overlay would replace; name another folder")
    analyses = open_analyses(folders, lags)
    for name, analysis in analyses.items():
        if not analysis.summary_lags and not any(analysis.blocks.lags):
            note(f"{name} has no lag summary: {analysis.blocks.why_missing(1)}")
    _write_figures(analyses, out)
    found = differences(analyses)
    (out / _DIFFERENCES).unlink(missing_ok=True)
    if found:
        rows = [asdict(row) | {"lags": " ".join(map(str, row.lags)), "paired": int(row.paired)} for row in found]
        write_table(out / _DIFFERENCES, rows)
    return found


def _warn_of_limits(request: AnalysisRequest, record: dict[str, Any]) -> None:
    count, config = record["sequences"], ModelFolder.open(request.model).config
    if request.sequences is None and count < PAPER_SEQUENCES:
        warn(f"{request.data}: has only {count} validation sequences, where the paper uses {PAPER_SEQUENCES}")
    if count == 1:
        warn("one sequence cannot be resampled, so there are no intervals")
    if record["seq_len"] > config.context_length:
        warn(f"{request.data}: its sequences are longer than the model's context of {config.context_length} tokens")
    blocks = ExecutedBlocks(config.shape, record["loops"])
    if not blocks.summary_lags(request.lags):
        warn(f"there will be no lag summary: {blocks.why_missing(1)}")


def _check_values(model: Path, measurements: Measurements) -> None:
    if not all(np.isfinite(values).all() for values in measurements.values()):
        loops = np.flatnonzero(~np.isfinite(measurements["loss"] + measurements["variance"]).all(axis=0)) + 1
        where = f"from loop {loops[0]} on" if loops.size else "within these loops"
        raise UserError(
            f"{model}: its states overflow or are NaN {where}; analyse fewer --loops, if it has not diverged"
        )
    if idle := np.flatnonzero(~measurements["update_norm"].any(axis=0)).tolist():
        warn(f"executed blocks {', '.join(map(str, idle))} never change their input; C is 0 where they are the target")


def _write(analysis: Analysis, out: Path) -> None:
    """analysis.json goes first and comes back last, so a folder that has one is whole and of one piece."""
    rows = tables(analysis)
    for name in (RECORD, *_TABLES_OF_PAIRS):
        (out / name).unlink(missing_ok=True)
    with atomic_file(out / MEASUREMENTS) as temporary:
        temporary.write_bytes(save(analysis.measurements))
    for name, table in rows.items():
        write_table(out / name, table)
    model = Path(analysis.record["model"])
    pictures = _write_figures({(model.parent if model.name == "model" else model).name: analysis}, out)
    write_json(out / RECORD, analysis.record | {"files": [*rows, *pictures]})


def _write_figures(analyses: Mapping[str, Analysis], out: Path) -> list[str]:
    figures, written = draw(analyses), []
    for name in FIGURES:
        for path in (out / f"{name}.png", out / f"{name}.pdf"):
            if name in figures:
                save_figure(figures[name], path)
                written.append(path.name)
            else:
                path.unlink(missing_ok=True)  # from an earlier run with more loops
    return written
