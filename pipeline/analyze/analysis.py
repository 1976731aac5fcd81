"""From each sequence's measurements to the reported numbers, with intervals from resampling the sequences."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from looped_common.errors import UserError
from looped_common.intervals import percentiles, resample_weights
from looped_common.settings import validate
from pipeline.analyze.measure import Measurements
from pipeline.analyze.request import MEASUREMENTS, RECORD, AnalysisSettings
from pipeline.model import Layout
from pipeline.runtime.results import Result

PAPER_LAGS = range(1, 7)


class Occurrence(NamedTuple):
    part: str
    loop: int  # from 1; the prelude counts as loop 0 and the coda as loop r + 1
    layer: int


class ExecutedBlocks:
    """Pairs are [source, target] matrices over the executed blocks, of which only source < target counts."""

    def __init__(self, layout: Layout, loops: int) -> None:
        self.layout, self.loops = layout, loops
        self.occurrences = [
            *(Occurrence("prelude", 0, layer) for layer in range(layout.prelude)),
            *(Occurrence("core", loop, layer) for loop in range(1, loops + 1) for layer in layout.layers_of(loop - 1)),
            *(Occurrence("coda", loops + 1, layer) for layer in range(layout.coda)),
        ]
        loop = np.array([occurrence.loop for occurrence in self.occurrences])
        beyond = (loop > layout.loops) & (loop <= loops)
        self.lag = loop[None, :] - loop[:, None]
        self.beyond_horizon = np.triu(beyond[:, None] & beyond[None, :], 1)
        self.lags: list[int] = np.unique(self.lag[self.beyond_horizon]).tolist()

    def __len__(self) -> int:
        return len(self.occurrences)

    def at_lags(self, lags: Collection[int]) -> np.ndarray:
        """The pairs of core blocks at these lags whose two ends both lie beyond the training horizon."""
        return self.beyond_horizon & np.isin(self.lag, list(lags))

    def pairings(self, lags: Collection[int]) -> dict[tuple[int, int], np.ndarray]:
        """`at_lags`, split by which shared block is skipped and which responds."""
        layer = np.array([occurrence.layer for occurrence in self.occurrences])
        chosen, shared = self.at_lags(lags), range(self.layout.core)
        groups = {(a, b): chosen & (layer[:, None] == a) & (layer[None, :] == b) for a in shared for b in shared}
        return {pairing: pairs for pairing, pairs in groups.items() if pairs.any()}

    def summary_lags(self, wanted: Sequence[int] | None) -> list[int]:
        """`wanted`, which must all exist; by default, as many of the paper's lags as do."""
        if wanted is None:
            return [lag for lag in PAPER_LAGS if lag in self.lags]
        if missing := sorted(set(wanted) - set(self.lags)):
            raise UserError(f"lags: {self.why_missing(missing[-1])}")
        return sorted(set(wanted))

    def why_missing(self, lag: int) -> str:
        horizon = self.layout.loops
        if lag == 0 and self.layout.core == 1:
            return "a core of one block has no pair at lag 0; start from lag 1"
        return (
            f"at {self.loops} loops, no pair of blocks beyond K={horizon} has lag {lag}; "
            f"that takes --loops {horizon + 1 + lag} or more"
        )


def describe_numbers(numbers: Sequence[int]) -> str:
    """Rising numbers as `1–4, 7`."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def describe_lags(lags: Sequence[int]) -> str:
    return f"{'lag' if len(lags) == 1 else 'lags'} {describe_numbers(lags)}"


class Estimate(NamedTuple):
    """A value and its interval. A single sequence gives no interval."""

    value: np.ndarray
    low: np.ndarray | None
    high: np.ndarray | None


@dataclass(frozen=True)
class Analysis:
    """Each statistic comes as draws: along the first axis, the sample's value and then each bootstrap resample's."""

    record: dict[str, Any]
    measurements: Measurements
    settings: AnalysisSettings

    @classmethod
    def open(cls, folder: Path) -> "Analysis":
        if not (folder / RECORD).is_file():
            raise UserError(f"{folder}: has no {RECORD}; give a folder that `looped analyze` has finished writing")
        record = Result(folder, "analysis").record
        try:
            measurements = load_file(folder / MEASUREMENTS)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{folder / MEASUREMENTS}: missing or damaged; run `looped analyze` again") from error
        return cls(record, measurements, validate(AnalysisSettings, record["settings"], str(folder / RECORD)))

    @cached_property
    def blocks(self) -> ExecutedBlocks:
        layout, passes = Layout.parse(self.record["model_config"]["layout"]), self.record.get("passes", ())
        return ExecutedBlocks(layout.with_passes(passes), self.record["loops"])

    @property
    def sample(self) -> tuple[str, int, bool]:
        """A key that is equal for analyses of the same sequences, which can be paired."""
        return self.record["data_fingerprint"], self.record["sequences"], self.record["mask_documents"]

    @property
    def summary_lags(self) -> list[int]:
        return self.blocks.summary_lags(self.settings.lags)

    def estimate(self, draws: np.ndarray) -> Estimate:
        if len(draws) == 1:
            return Estimate(draws[0], None, None)
        return Estimate(draws[0], *percentiles(draws[1:], self.settings.confidence))

    def geometry(self) -> dict[str, np.ndarray]:
        """[draws, loops] under each of geometry.csv's column names."""
        names = ("angle", "relative_update", "variance", "horizon_variance", "variance_ratio")
        mean = {name: self._weights @ self.measurements[name] for name in names}
        of_means = _ratio(mean["variance"], mean["horizon_variance"])
        return {
            "angular_distance": mean["angle"] / (np.pi if self.settings.angle_unit == "pi" else 1),
            "relative_update": mean["relative_update"],
            "normalized_variance": of_means if self.settings.variance_ratio == "means" else mean["variance_ratio"],
            "val_loss": self._draws("target_weight") @ self.measurements["loss"],
        }

    def interaction(self, source: int) -> dict[str, np.ndarray]:
        """C and the raw response of every target, [draws, blocks]. One source at a time keeps the draws small."""
        response = self._weights @ self.measurements["response"][:, source]
        return {"c": _ratio(response, self._update_norms), "response": response}

    def interaction_matrix(self) -> np.ndarray:
        """C, [source, target]."""
        return _ratio(np.tensordot(self._weights[0], self.measurements["response"], 1), self._update_norms[0])

    def pair_means(self, groups: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The means of `interaction` over each group of pairs, every pair weighing the same: [draws, groups]."""
        shares = np.stack([pairs / pairs.sum() for pairs in groups], axis=-1)
        means = {name: np.zeros((len(self._weights), len(groups))) for name in ("c", "response")}
        for source in np.flatnonzero(shares.any(axis=(1, 2))):
            for name, draws in self.interaction(int(source)).items():
                means[name] += draws @ shares[source]
        return means

    @cached_property
    def _weights(self) -> np.ndarray:
        return self._draws("token_weight")

    def _draws(self, weight: str) -> np.ndarray:
        """Each sequence's share in each draw. Equal seeds and counts give equal draws, which pairs two analyses."""
        count = self.record["sequences"]
        resamples = self.settings.resamples if count > 1 else 0
        draws = np.vstack([np.full(count, 1 / count), resample_weights(count, resamples, self.settings.seed)])
        draws *= self.measurements.get(weight, 1)  # a file has no weights where all sequences weigh the same
        return draws / draws.sum(1, keepdims=True)

    @cached_property
    def _update_norms(self) -> np.ndarray:
        return self._weights @ self.measurements["update_norm"]


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """0 where the denominator is 0: a block that never changes its input does not respond to anything."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator != 0)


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
        return (
            text + ("" if self.same_loops else ", over other loops") + ("" if self.paired else ", on other sequences")
        )


def open_analyses(folders: Mapping[str, Path], lags: Sequence[int] | None = None) -> dict[str, Analysis]:
    """The analyses by name, all under the first one's settings, so that their units agree. `lags` replaces its lags."""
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
    samples = [analysis.sample for analysis in analyses.values()]
    for name, analysis in analyses.items():
        # The same sequences are resampled together, and different ones independently.
        seed = first.settings.seed + samples.index(analysis.sample)
        # Use all of the lags or none, so that means over different lags are never compared.
        usable = tuple(lags) if set(lags) <= set(analysis.blocks.lags) else ()
        opened[name] = replace(analysis, settings=first.settings.model_copy(update={"lags": usable, "seed": seed}))
    return opened


def differences(analyses: Mapping[str, Analysis]) -> list[Difference]:
    """Each model against the baseline, the first that has the summary's lags. `analyses` is from `open_analyses`."""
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
            paired = analyses[baseline].sample == analyses[name].sample
            lags, same_loops = analyses[name].summary_lags, _loops(analyses[baseline]) == _loops(analyses[name])
            found.append(Difference(name, baseline, measure, lags, float(value), low, high, paired, same_loops))
    return found


def _loops(analysis: Analysis) -> tuple[int, int]:
    return analysis.blocks.layout.loops, analysis.blocks.loops
