"""Several analyses side by side, each against the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from looped_common.errors import UserError
from pipeline.analyze.analysis import Analysis
from pipeline.analyze.blocks import describe_lags


@dataclass(frozen=True)
class Difference:
    """How far one model's mean interaction over `lags` lies from the baseline's: 0.186 is +18.6%."""

    name: str
    baseline: str
    measure: str  # c or response
    lags: list[int]
    relative: float
    low: float | None
    high: float | None
    paired: bool  # whether both were measured on the same sequences
    same_loops: bool  # whether both have the same K and r, so that a lag averages over the same loops

    def __str__(self) -> str:
        interval = "" if self.low is None else f" [{self.low:+.1%}, {self.high:+.1%}]"
        text = f"{self.relative:+.1%} over {describe_lags(self.lags)}{interval}"
        return text + ", over other loops" * (not self.same_loops) + ", on other sequences" * (not self.paired)


def open_analyses(folders: Mapping[str, Path], lags: Sequence[int] | None = None) -> dict[str, Analysis]:
    """By name, all under the first one's settings, so that their units agree. `lags` replaces its choice of lags."""
    if not folders:
        raise UserError("there is no analysis to overlay; give at least one folder")
    analyses = {name: Analysis.open(Path(folder)) for name, folder in folders.items()}
    first = next(iter(analyses.values()))
    if lags is None:
        # A model with nothing beyond its horizon, such as a NonLoop, has no curve by lag and limits no other's.
        having = [set(analysis.blocks.lags) for analysis in analyses.values() if analysis.summary_lags]
        wanted = next((analysis.summary_lags for analysis in analyses.values() if analysis.summary_lags), [])
        lags = [lag for lag in wanted if all(lag in available for available in having)]
    else:
        for name, analysis in analyses.items():
            if missing := sorted(set(lags) - set(analysis.blocks.lags)):
                raise UserError(f"{folders[name]}: {analysis.blocks.why_missing(missing[-1])}")
    opened = {}
    samples = [_sample(analysis) for analysis in analyses.values()]
    for name, analysis in analyses.items():
        # The same sequences are resampled together, and different ones independently.
        seed = first.settings.seed + samples.index(_sample(analysis))
        # All of the lags or none, or means over different lags would be compared.
        usable = tuple(lags) if set(lags) <= set(analysis.blocks.lags) else ()
        opened[name] = replace(analysis, settings=first.settings.model_copy(update={"lags": usable, "seed": seed}))
    return opened


def differences(analyses: Mapping[str, Analysis]) -> list[Difference]:
    """For what `open_analyses` gives. The baseline is the first model that has the summary's lags."""
    means = {
        name: analysis.pair_means([analysis.blocks.at_lags(analysis.summary_lags)])
        for name, analysis in analyses.items()
        if analysis.summary_lags
    }
    if not means:
        return []
    baseline, *others = means
    found = []
    for name in others:
        for measure in ("c", "response"):
            draws = min(len(means[name][measure]), len(means[baseline][measure]))
            ours, theirs = means[name][measure][:draws, 0], means[baseline][measure][:draws, 0]
            if not theirs.all():
                continue
            value, *bounds = analyses[name].estimate(ours / theirs - 1)
            low, high = (None if bound is None else float(bound) for bound in bounds)
            paired = _sample(analyses[baseline]) == _sample(analyses[name])
            lags, same_loops = analyses[name].summary_lags, _loops(analyses[baseline]) == _loops(analyses[name])
            found.append(Difference(name, baseline, measure, lags, float(value), low, high, paired, same_loops))
    return found


def _loops(analysis: Analysis) -> tuple[int, int]:
    return analysis.blocks.layout.loops, analysis.blocks.loops


def _sample(analysis: Analysis) -> tuple[str, int]:
    return analysis.record["data_fingerprint"], analysis.record["sequences"]
