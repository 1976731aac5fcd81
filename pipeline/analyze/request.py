"""What to analyse, and whether a folder already holds the answer."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator
from safetensors import SafetensorError, safe_open

from looped_common.errors import UserError
from looped_common.files import sha256_json
from looped_common.settings import Settings
from pipeline.inference.depths import default_loop_counts
from pipeline.inference.heldout import HeldOut
from pipeline.inference.migrations import with_overlap_checked
from pipeline.inference.probe import probe_scoring
from pipeline.model import MAX_LOOPS, Layout, ModelError, ModelFolder
from pipeline.runtime.devices import Precision
from pipeline.runtime.migrations import unlike_released_work
from pipeline.runtime.requests import ModelRequest
from pipeline.runtime.results import FORMAT_VERSION, Result, Status
from pipeline.runtime.weights import WEIGHTS

RECORD, MEASUREMENTS = "analysis.json", "measurements.safetensors"
PAPER_SEQUENCES = 49

# The keys that decide the measurements. The other settings only change how they are summarised.
_MEASURED_UNDER = ("weights_sha256", "model_config", "data_fingerprint", "loops", "sequences", "precision")


class AnalysisSettings(Settings):
    """docs/diagnostics.md describes each key."""

    loops: int | None = Field(default=None, ge=1, le=MAX_LOOPS)
    sequences: int | None = Field(default=None, ge=1)
    precision: Precision = "fp32"  # auto is fp32 too, on a GPU as well: bf16's rounding adds to every response
    lags: tuple[NonNegativeInt, ...] | None = Field(default=None, min_length=1)
    angle_unit: Literal["pi", "radians"] = "pi"
    variance_ratio: Literal["means", "tokens"] = "means"
    confidence: float = Field(default=0.95, gt=0, lt=1)
    resamples: int = Field(default=2000, ge=100, le=100_000)
    seed: int = Field(default=0, ge=0)


class AnalysisRequest(AnalysisSettings, ModelRequest):
    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if not self.sources:
            raise ValueError("--data is missing; name the prepared data whose validation split is to be read")
        return self

    def arguments(self) -> list[str]:
        """This request as the arguments of `looped`."""
        return self._arguments("analyze")

    @property
    def result(self) -> Result:
        return Result(self.out, "analysis")

    def status(self) -> Status:
        """Whether `out` holds this analysis of these very weights and data."""
        try:
            record, model = self.result.record, self.model_folder
            config = ModelFolder.open(model).config.as_dict() if (model / WEIGHTS).is_file() else record["model_config"]
            heldout = HeldOut.open(self.sources, self.masks_documents(record["lineage"]), self.most_sequences)
            status = with_overlap_checked(self.result.answers(model, **self.describe(config, heldout)), record, self)
        except (UserError, ModelError, OSError, LookupError):
            return Status("missing")  # running the analysis again will show what is wrong
        return Status("missing") if status.holds and not holds_measurements(self.out, record) else status

    @property
    def most_sequences(self) -> int:
        """The most sequences to take from each source."""
        return self.sequences or PAPER_SEQUENCES

    def describe(self, model_config: dict[str, Any], heldout: HeldOut) -> dict[str, Any]:
        """The part of analysis.json that decides the numbers, but for the weights."""
        return {
            "model_config": model_config,
            "data_fingerprint": heldout.fingerprint,
            "mask_documents": heldout.mask_documents,
            "loops": self.loops or default_loop_counts(Layout.parse(model_config["layout"]))[-1],
            "sequences": len(heldout),
            "precision": "fp32" if self.precision == "auto" else self.precision,
            "code": probe_scoring(),
            "settings": self.model_dump(mode="json", include=set(AnalysisSettings.model_fields)),
        }


def is_up_to_date(request: AnalysisRequest) -> bool:
    return request.status().holds


def measurement_label(record: dict[str, Any]) -> dict[str, str]:
    """Metadata for the measurements' file, so that they can be reused whatever becomes of the other files."""
    marks = [record["changed_code"]] if record.get("changed_code") else []
    marks += unlike_released_work(record) + ([] if record.get("is_plain", True) else [record["mask_documents"]])
    return {"measured_under": sha256_json([FORMAT_VERSION, *(record.get(key) for key in _MEASURED_UNDER), *marks])}


def holds_measurements(folder: Path, record: dict[str, Any]) -> bool:
    try:
        with safe_open(folder / MEASUREMENTS, "numpy") as file:
            return file.metadata() == measurement_label(record)
    except (OSError, SafetensorError):
        return False
