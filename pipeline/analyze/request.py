"""What to analyse, and whether a folder already holds the answer."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt

from data_prep import read_manifest
from looped_common.errors import UserError
from looped_common.files import read_json, sha256_file
from looped_common.settings import Settings
from pipeline.model import MAX_LOOPS, ModelError, ModelFolder
from pipeline.runtime.precision import Precision

FORMAT_VERSION = 1
RECORD, MEASUREMENTS = "analysis.json", "measurements.safetensors"
PAPER_SEQUENCES = 49

# What decides the measurements. The other settings only change how they are summarised.
_MEASURED_UNDER = ("weights_sha256", "model_config", "data_fingerprint", "loops", "sequences", "precision")


class AnalysisSettings(Settings):
    """docs/diagnostics.md describes each key."""

    loops: int | None = Field(default=None, ge=1, le=MAX_LOOPS)
    sequences: int | None = Field(default=None, ge=1)
    precision: Precision = "fp32"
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


def read_record(folder: Path) -> dict[str, Any] | None:
    """The folder's analysis.json, if it holds a whole analysis that this release can read."""
    try:
        record = read_json(folder / RECORD, FORMAT_VERSION)
    except UserError:
        return None
    return record if all((folder / name).is_file() for name in (MEASUREMENTS, *record.get("files", []))) else None


def describe(request: AnalysisRequest, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """The analysis.json that `request` leads to. An `earlier` one saves hashing weights that have not been touched."""
    model, manifest = ModelFolder.open(request.model), read_manifest(request.data)
    available = manifest.sequences("val")
    if request.sequences is not None and request.sequences > available:
        raise UserError(
            f"{request.data}: has {available} validation sequences, fewer than the {request.sequences} asked for; "
            "lower --sequences, or prepare the data with a larger --val-fraction"
        )
    status = model.weights.stat()
    stamp = [status.st_size, status.st_mtime_ns, status.st_ino]
    known = earlier.get("weights_sha256") if earlier and earlier.get("weights_stamp") == stamp else None
    return {
        "format_version": FORMAT_VERSION,
        "model": str(model.path.resolve()),
        "weights_sha256": known or sha256_file(model.weights),
        "weights_stamp": stamp,
        "model_config": asdict(model.config),
        "lineage": model.lineage,
        "data": str(request.data.resolve()),
        "data_fingerprint": manifest.fingerprint,
        "seq_len": manifest.seq_len,
        "loops": request.loops or min(3 * model.config.shape.loops, MAX_LOOPS),
        "sequences": request.sequences or min(PAPER_SEQUENCES, available),
        "precision": request.precision,
        "settings": request.model_dump(mode="json", include=set(AnalysisSettings.model_fields)),
    }


def same_measurements(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return all(first.get(key) == second.get(key) for key in _MEASURED_UNDER)


def is_up_to_date(request: AnalysisRequest) -> bool:
    """Whether `request.out` holds this analysis of these very weights and data. False if they do not exist yet."""
    stored = read_record(request.out)
    if stored is None:
        return False
    try:
        wanted = describe(request, stored)
    except (UserError, ModelError):
        return False
    return same_measurements(stored, wanted) and stored.get("settings") == wanted["settings"]
