"""What to make a data folder from, and how."""

import codecs
import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from data_prep.generators import DataGenerator, build_generator
from looped_common import limits
from looped_common.settings import Settings

# These keys are recorded only if set, as the first release's folders have none of them.
LATER_SETTINGS = (
    *("encoding", "quoting", "prompt_column", "messages_column", "ids_column", "labels_column"),
    *("generator", "chat_date"),
)
_GENERATED = "generated"  # the name of a generator's own tokenizer


class Reading(Settings):
    """How a file becomes documents."""

    text_column: str = "text"
    prompt_column: str | None = None
    messages_column: str | None = None
    ids_column: str | None = None
    labels_column: str | None = None
    text_unit: Literal["file", "paragraph", "line"] = "file"
    max_document_bytes: int = Field(default=64_000_000, gt=0, le=1_000_000_000)
    encoding: str | None = None
    quoting: Literal["csv", "none"] | None = None  # of a table; by default, as its content shows

    @field_validator("encoding")
    @classmethod
    def _name_a_codec(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")  # refuses codecs that are not for text
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"'{name}' is not a known encoding; try utf-8, windows-1252 or utf-16-le") from error
        return codecs.lookup(name).name if name else None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(map(bool, (self.prompt_column, self.messages_column, self.ids_column))) > 1:
            raise ValueError("give at most one of prompt_column, messages_column and ids_column")
        if self.labels_column and not self.ids_column:
            raise ValueError("labels_column goes with ids_column")
        if self.prompt_column == self.text_column:
            raise ValueError("prompt_column is text_column too; text_column names the answer")
        return self

    @property
    def kind(self) -> Literal["text", "answers", "messages", "ids"]:
        if self.prompt_column:
            return "answers"
        return "messages" if self.messages_column else "ids" if self.ids_column else "text"

    @property
    def columns(self) -> dict[str, str]:
        """The columns that every row must have, under the keys that name them."""
        keys = ["prompt_column", "text_column"] if self.kind == "answers" else [f"{self.kind}_column", "labels_column"]
        return {
            key: getattr(self, key)
            for key in keys
            if key != "labels_column" or self.labels_column not in (None, "none")
        }


class Recipe(Reading):
    """docs/data.md describes each key."""

    input: list[str] = Field(default_factory=list)
    dataset: str | None = None
    subset: str | None = None
    split: str = "train"
    revision: str = "main"
    generator: dict[str, Any] | None = None
    plugins: list[dict[str, str]] = Field(default_factory=list)  # each one's name and text, once `pipeline` has run it
    _generator: DataGenerator | None = None

    tokenizer: str
    tokenizer_revision: str = "main"
    eos_token: str | None = None
    bos: bool | None = None  # by default, only if the tokenizer is that of a Looped folder which has it
    added_tokens: bool = True
    chat_date: date | None = None

    out: Path
    downloads: Path | None = None
    seq_len: int = Field(default=2048, ge=2, le=limits.SEQUENCE_LENGTH)
    val_fraction: float = Field(default=0.02, ge=0, lt=1)
    tokens: int | None = Field(default=None, gt=0)
    seed: int = 0
    shard_bytes: int = Field(default=64_000_000, gt=0)

    encoder: Literal["auto", "tokenizers"] = "auto"
    task_bytes: int | None = Field(default=None, gt=0)

    @field_validator("input", mode="before")
    @classmethod
    def _accept_paths(cls, value: Any) -> Any:
        patterns = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return [os.fspath(pattern) if isinstance(pattern, os.PathLike) else pattern for pattern in patterns]

    @field_validator("plugins", mode="before")
    @classmethod
    def _run_no_code(cls, value: Any) -> Any:
        if value and not (isinstance(value, list) and all(isinstance(plugin, Mapping) for plugin in value)):
            raise ValueError("in Python, call pipeline.extend.load_plugin(FILE) first, and leave this key out")
        return value or []

    @field_validator("tokenizer", "out", "downloads", mode="before")
    @classmethod
    def _expand_home(cls, value: Any) -> Any:
        if value == "":
            raise ValueError("is empty; give it a value")
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111 (keeps ./)

    @model_validator(mode="before")
    @classmethod
    def _follow_the_generator(cls, keys: Any) -> Any:
        if not isinstance(keys, Mapping) or not isinstance(keys.get("generator"), Mapping):
            return keys
        length = build_generator(keys["generator"], keys.get("seed", 0)).longest_item()
        return {"tokenizer": _GENERATED, "seq_len": max(length, 2), **keys}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.generator:
            given = [key for key in ("input", "dataset", "eos_token", "bos", "tokens") if getattr(self, key)]
            given += [] if self.kind == "text" else self.columns
            given += [] if self.tokenizer == _GENERATED else ["tokenizer"]
            if given:
                raise ValueError(f"a generator makes generator.items items and its own tokenizer; leave out {given[0]}")
            self._generator = build_generator(self.generator, self.seed)
        elif bool(self.input) == bool(self.dataset):
            raise ValueError("give a generator, or either input (local files) or dataset (a Hub name) and not both")
        return self

    def build_generator(self) -> DataGenerator:
        """A generator of the class that was registered when the recipe was read, whatever plugins were loaded since."""
        assert self._generator
        return self._generator.model_copy()

    @property
    def download_folder(self) -> Path:
        """Beside the data folder by default, so that recipes which differ only in tokenizer download once."""
        return self.downloads or self.out.absolute().parent / "downloads"

    @property
    def train_tokens_wanted(self) -> int | None:
        """The budget, rounded up to whole sequences."""
        return self.tokens and -(-self.tokens // self.seq_len) * self.seq_len

    def defining_settings(self) -> dict[str, Any]:
        """The keys that decide the shards, other than the files and the tokenizer, which are compared by content."""
        keys = {"dataset", "text_column", "text_unit", "seq_len", "val_fraction", "tokens", "shard_bytes"}
        keys |= {"subset", "split"} if self.dataset else set()
        keys |= {"seed"} if self.tokens else set()
        keys |= {key for key in LATER_SETTINGS if getattr(self, key)}
        settings = self.model_dump(mode="json", include=keys)
        if self.generator:
            generator = self.build_generator()
            # Include the defaults and the plugin's hash, so that edited code never passes for the old.
            identity = {"name": self.generator["name"], "plugin_code": generator.plugin_code}
            settings["generator"] = identity | generator.model_dump(mode="json")
        return settings
