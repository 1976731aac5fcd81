"""The options that `looped eval` and `looped analyze` share: the model, the held-out data and the output folder."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveFloat, field_validator, model_validator

from looped_common.settings import Settings, as_options
from pipeline.runtime.migrations import upgrade_recipe
from pipeline.runtime.weights import CONFIG


class ModelRequest(Settings):
    model: Path
    out: Path
    data: Path | None = None
    mix: dict[str, PositiveFloat] | None = None
    mask_documents: bool | None = None  # by default, as the model was trained
    trust_code: bool = False
    allow_changed_code: bool = False

    @field_validator("model", "out", "data")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    @field_validator("mix", mode="before")
    @classmethod
    def _split_weights(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        if not all("=" in str(entry) for entry in value):
            raise ValueError("takes a folder and its weight, such as data/web=0.8")
        return dict(str(entry).rsplit("=", 1) for entry in value) or None

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.data and self.mix:
            raise ValueError("data and mix are both given; keep one")
        if len({path.name for path in self.sources}) < len(self.mix or ()):
            raise ValueError("mix: two folders have the same last name, by which scores know them; rename one")
        return self

    @property
    def sources(self) -> dict[Path, float]:
        """Each data folder, and its weight."""
        mix = {Path(path).expanduser(): weight for path, weight in (self.mix or {}).items()}
        return {self.data: 1.0} if self.data else mix

    @property
    def model_folder(self) -> Path:
        """`model` may name a run."""
        return self.model if (self.model / CONFIG).is_file() or self.model.name == "model" else self.model / "model"

    def masks_documents(self, lineage: Mapping[str, Any]) -> bool:
        as_trained = upgrade_recipe(lineage.get("recipe", {}))["data.mask_documents"]
        return as_trained if self.mask_documents is None else self.mask_documents

    def _arguments(self, command: str, others: Container[str] = ()) -> list[str]:
        """This request as the arguments of `looped`, but for the `others` among its fields."""
        own = [key for key in type(self).model_fields if key in others or key in ("model", "mix", "mask_documents")]
        masking = {None: [], True: ["--mask-documents"], False: ["--no-mask-documents"]}[self.mask_documents]
        mix = [f"--mix={path}={weight}" for path, weight in (self.mix or {}).items()]
        return [command, str(self.model.absolute()), *as_options(self, own), *mix, *masking]


def count_scored(available: int, most: int | None, share: float = 1) -> int:
    """How many of a source's validation sequences are scored: at `most` so many, and no more than that `share`."""
    return min(most or available, int(share * available))
