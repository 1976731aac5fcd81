"""From each sequence's measurements to the reported numbers, with intervals from resampling the sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.settings import validate
from pipeline.analyze.blocks import ExecutedBlocks
from pipeline.analyze.measure import Measurements
from pipeline.analyze.request import FORMAT_VERSION, MEASUREMENTS, RECORD, AnalysisSettings
from pipeline.model import Layout


class Estimate(NamedTuple):
    """Without an interval when there is a single sequence."""

    value: np.ndarray
    low: np.ndarray | None
    high: np.ndarray | None


@dataclass(frozen=True)
class Analysis:
    """Its statistics are draws: along the first axis, the value for the sequences as they are, then each resample's."""

    record: dict[str, Any]
    measurements: Measurements
    settings: AnalysisSettings

    @classmethod
    def open(cls, folder: Path) -> "Analysis":
        if not (folder / RECORD).is_file():
            raise UserError(f"{folder}: has no {RECORD}; give a folder that `looped analyze` has finished writing")
        record = read_json(folder / RECORD, FORMAT_VERSION)
        try:
            measurements = load_file(folder / MEASUREMENTS)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{folder / MEASUREMENTS}: missing or damaged; run `looped analyze` again") from error
        return cls(record, measurements, validate(AnalysisSettings, record["settings"], str(folder / RECORD)))

    @cached_property
    def blocks(self) -> ExecutedBlocks:
        return ExecutedBlocks(Layout.parse(self.record["model_config"]["layout"]), self.record["loops"])

    @property
    def summary_lags(self) -> list[int]:
        return self.blocks.summary_lags(self.settings.lags)

    def estimate(self, draws: np.ndarray) -> Estimate:
        if len(draws) == 1:
            return Estimate(draws[0], None, None)
        tail = (1 - self.settings.confidence) / 2
        return Estimate(draws[0], *np.quantile(draws[1:], [tail, 1 - tail], axis=0))

    def geometry(self) -> dict[str, np.ndarray]:
        """[draws, loops] under each of geometry.csv's column names."""
        names = ("angle", "relative_update", "variance", "horizon_variance", "variance_ratio", "loss")
        mean = {name: self._weights @ self.measurements[name] for name in names}
        of_means = _ratio(mean["variance"], mean["horizon_variance"])
        return {
            "angular_distance": mean["angle"] / (np.pi if self.settings.angle_unit == "pi" else 1),
            "relative_update": mean["relative_update"],
            "normalized_variance": of_means if self.settings.variance_ratio == "means" else mean["variance_ratio"],
            "val_loss": mean["loss"],
        }

    def interaction(self, source: int) -> dict[str, np.ndarray]:
        """C and the raw response of every target, [draws, blocks]. One source at a time keeps the draws small."""
        response = self._weights @ self.measurements["response"][:, source]
        return {"c": _ratio(response, self._update_norms), "response": response}

    def interaction_matrix(self) -> np.ndarray:
        """C, [source, target]."""
        return _ratio(self.measurements["response"].mean(0, dtype=np.float64), self._update_norms[0])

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
        """Each sequence's share in each draw. Equal seeds and counts give equal draws, which pairs two analyses."""
        count = self.record["sequences"]
        even = np.full(count, 1 / count)
        resamples = self.settings.resamples if count > 1 else 0
        return np.vstack([even, np.random.default_rng(self.settings.seed).multinomial(count, even, resamples) / count])

    @cached_property
    def _update_norms(self) -> np.ndarray:
        return self._weights @ self.measurements["update_norm"]


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """0 where the denominator is: a block that never changes its input does not respond to anything."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator != 0)
