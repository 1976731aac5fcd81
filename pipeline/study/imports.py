"""A study's `imports`: the pretrained models that it makes with `looped import` before anything else."""

from pathlib import Path
from typing import Any

from pydantic import field_validator

from looped_common.errors import UserError
from looped_common.progress import note
from looped_common.settings import Settings, as_text, parse_numbers
from pipeline.model import ModelFolder
from pipeline.model.folder import CONFIG


class Import(Settings):
    """The arguments of `looped import`."""

    source: str
    out: str
    layout: str | None = None
    core: list[int] | None = None
    lossless: bool = False
    revision: str | None = None
    eos_token: str | None = None
    bos: bool = True

    @field_validator("core", mode="before")
    @classmethod
    def _parse_layers(cls, value: Any) -> Any:
        return None if value in (None, "average") else parse_numbers(as_text(value))

    @property
    def folder(self) -> Path:
        return Path(self.out).expanduser()

    def make(self) -> None:
        """Import the model, unless an earlier launch has."""
        options = self.model_dump(exclude={"source", "out"})
        if not (self.folder / CONFIG).is_file():
            from pipeline.convert.importing import import_model  # it brings transformers

            note(f"Importing {self.source} to {self.out}")
            import_model(self.source, self.folder, **options)
            return
        lineage = ModelFolder.open(self.folder).lineage
        held = {"source": lineage.get("imported_from"), **lineage.get("import_options", {})}
        for key, value in {"source": self.source, **options}.items():
            if held.get(key) != value:
                raise UserError(f"imports: {self.out} was made with another {key}; remove it, or name another folder")
