"""A checkpoint on disk: a model folder, the optimizer's state by parameter name, and an index of checksums."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from looped_common.errors import UserError
from looped_common.files import atomic_file, read_json, sha256_file
from pipeline.runtime.weights import CONFIG, WEIGHTS

FORMAT_VERSION = 1
INDEX, MOMENTS, KEEP = "checkpoint.json", "optimizer.safetensors", "keep"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    skipped_steps: list[int]
    sha256: dict[str, str]
    record: dict[str, Any] | None  # the step's metrics, which are logged only after the validation that follows saving

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        index = read_json(path / INDEX, FORMAT_VERSION)
        try:
            return cls(path, index["step"], index["skipped_steps"], index["sha256"], index.get("record"))
        except KeyError as error:
            raise UserError(f"{path / INDEX}: has no {error}") from error

    @classmethod
    def verified(cls, path: Path) -> "Checkpoint":
        checkpoint = cls.open(path)
        for name in {CONFIG, WEIGHTS, MOMENTS, *checkpoint.sha256}:
            if not (path / name).is_file() or sha256_file(path / name) != checkpoint.sha256.get(name):
                raise UserError(f"{path / name}: is missing or does not match its checksum")
        # The index cannot hold its own checksum, but config.json repeats its values.
        lineage = read_json(path / CONFIG)["lineage"]
        if (lineage["step"], lineage["skipped_steps"]) != (checkpoint.step, checkpoint.skipped_steps):
            raise UserError(f"{path / INDEX}: disagrees with {CONFIG}")
        return checkpoint

    def copy_model(self, folder: Path) -> None:
        """The weights and config.json come last, since a folder that has both counts as whole."""
        for name in [*(name for name in self.sha256 if name not in (MOMENTS, WEIGHTS, CONFIG)), CONFIG, WEIGHTS]:
            with atomic_file(folder / name) as temporary:
                shutil.copyfile(self.path / name, temporary)
