"""What to analyse, and whether a folder already holds the answer."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt
from safetensors import SafetensorError, safe_open

from data_prep import read_manifest
from looped_common.errors import UserError
from looped_common.files import sha256_json
from looped_common.settings import Settings, as_options
from pipeline.devices import Precision
from pipeline.heldout import default_loop_counts
from pipeline.model import MAX_LOOPS, ModelError, ModelFolder
from pipeline.runs.freshness import finished_record, identify_weights

FORMAT_VERSION = 1
RECORD, MEASUREMENTS = "analysis.json", "measurements.safetensors"
PAPER_SEQUENCES = 49

# What decides the measurements. The other settings only change how they are summarised.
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


class AnalysisRequest(AnalysisSettings):
    model: Path
    data: Path
    out: Path
    trust_code: bool = False
    allow_changed_code: bool = False

    def arguments(self) -> list[str]:
        """This request as the arguments of `looped`."""
        return ["analyze", str(self.model.absolute()), *as_options(self, ["model"])]


def describe(request: AnalysisRequest) -> dict[str, Any]:
    """The analysis.json that `request` leads to."""
    model, manifest = ModelFolder.open(request.model), read_manifest(request.data)
    available = manifest.sequences("val")
    if request.sequences is not None and request.sequences > available:
        raise UserError(
            f"{request.data}: has {available} validation sequences, fewer than the {request.sequences} asked for; "
            "lower --sequences, or prepare the data with a larger --val-fraction"
        )
    return {
        "format_version": FORMAT_VERSION,
        "model": str(model.path.resolve()),
        **identify_weights(model.weights, finished_record(request.out / RECORD, FORMAT_VERSION)),
        "model_config": model.config.as_dict(),
        "lineage": model.lineage,
        "data": str(request.data.resolve()),
        "data_fingerprint": manifest.fingerprint,
        "seq_len": manifest.seq_len,
        "loops": request.loops or default_loop_counts(model.config.shape)[-1],
        "sequences": request.sequences or min(PAPER_SEQUENCES, available),
        "precision": "fp32" if request.precision == "auto" else request.precision,
        "logits": "fp32",
        "settings": request.model_dump(mode="json", include=set(AnalysisSettings.model_fields)),
    }


def measurement_label(record: dict[str, Any]) -> dict[str, str]:
    """Kept inside the measurements' file, so that they can be reused whatever becomes of the other files."""
    change = [record["changed_code"]] if record.get("changed_code") else []
    change += [record["logits"]] if record["precision"] == "bf16" else []  # earlier ones had rounded logits
    return {"measured_under": sha256_json([FORMAT_VERSION, *(record.get(key) for key in _MEASURED_UNDER), *change])}


def holds_measurements(folder: Path, record: dict[str, Any]) -> bool:
    try:
        with safe_open(folder / MEASUREMENTS, "numpy") as file:
            return file.metadata() == measurement_label(record)
    except (OSError, SafetensorError):
        return False


def is_up_to_date(request: AnalysisRequest) -> bool:
    """Whether `request.out` holds this analysis of these very weights and data. False if they do not exist yet."""
    stored = finished_record(request.out / RECORD, FORMAT_VERSION)
    if stored is None:
        return False
    try:
        wanted = describe(request)
    except (UserError, ModelError):
        return False
    return holds_measurements(request.out, wanted) and stored.get("settings") == wanted["settings"]
