"""manifest.json: what a data folder holds and where it came from. It is written last, so it marks completion."""

from datetime import date
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from looped_common.errors import UserError, suggest
from looped_common.files import is_visible, read_json, sha256_file, sha256_json, sync_to_disk, write_json

FORMAT_VERSION = 2
PLAIN_VERSION = 1  # of folders of plain text, which every release reads
RULES = 2  # the edition of the rules by which rows become tokens and targets
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
TASK = "task.json"
WORK = "unfinished"
SPLITS = ("train", "val")
IGNORE = -100  # the label of a position that takes no loss


def _if_set(default: Any) -> Any:
    """A field that is left out at its default, so that a plain folder's manifest stays as version 1 has it."""
    return Field(default=default, exclude_if=lambda value: value == default)


class SourceFile(BaseModel):
    name: str  # an absolute path, or a path inside the Hub repository
    bytes: int
    sha256: str | None = None  # local files only: a revision pins the Hub's files
    modified_ns: int | None = None


class Source(BaseModel):
    dataset: str | None = None
    requested_revision: str | None = None
    revision: str | None = None  # the commit that it resolved to
    files: list[SourceFile] = []
    passed_over: list[str] | None = _if_set(None)  # the base names of the input's data files that were not read


def id_type(vocab_size: int) -> Literal["<u2", "<u4"]:
    return "<u2" if vocab_size <= 2**16 else "<u4"


class ChatTemplate(BaseModel):
    template: str | dict[str, str]  # or several by name, such as default and tool_use
    tokens: dict[str, str]  # those that it may name, such as bos_token
    day: date | None = _if_set(None)  # what it takes for today, if it asks

    def renders_as(self, other: "ChatTemplate") -> bool:
        """Whether both are one template, with the same tokens under the names that it uses."""
        used = [name for name in self.tokens | other.tokens if name in str(self.template)]
        return self.template == other.template and all(self.tokens.get(key) == other.tokens.get(key) for key in used)


class Conventions(BaseModel):
    """How a tokenizer is used, which tokenizer.json does not say. A model's config.json has it as `vocabulary`."""

    bos_token: str | None = _if_set(None)
    starts_with_bos: bool = _if_set(False)  # of plain texts; a chat template writes its own
    end_tokens: list[str] = _if_set([])  # those that end a generation, besides the separator
    chat: ChatTemplate | None = _if_set(None)


class TokenizerRecord(Conventions):
    name: str
    requested_revision: str | None = None
    revision: str | None = None
    hash: str
    vocab_size: int
    eos_token: str
    eos_id: int

    @property
    def dtype(self) -> Literal["<u2", "<u4"]:
        return id_type(self.vocab_size)


class EncoderRecord(BaseModel):
    name: Literal["gigatoken", "tokenizers"]
    reason: str | None = None  # why gigatoken did not run


class Counts(BaseModel):
    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: count + getattr(other, name) for name, count in self})


class DocumentCounts(Counts):
    """read = kept + empty + too_long, and kept = train + val. Repaired documents are among the kept."""

    read: int = 0
    kept: int = 0
    empty: int = 0
    repaired: int = 0
    train: int = 0
    val: int = 0
    too_long: int = _if_set(0)  # examples that no sequence can hold


class Shard(BaseModel):
    path: str
    sequences: int
    bytes: int
    sha256: str
    seal: str  # a hash of its tokens, which keys each sample's checksum
    targets: int | None = _if_set(None)  # positions with a label, where labels are stored


class Split(BaseModel):
    """tokens (one separator a document included) = sequences * seq_len + dropped_tokens, less any padding."""

    tokens: int
    sequences: int
    dropped_tokens: int
    shards: list[Shard]


class TaskRecord(BaseModel):
    """The held-out task of a generated folder."""

    name: str
    sha256: str


class Manifest(BaseModel):
    format_version: int = PLAIN_VERSION
    fingerprint: str
    seq_len: int
    settings: dict[str, Any]
    tokenizer: TokenizerRecord
    encoder: EncoderRecord
    documents: DocumentCounts
    source: Source
    train: Split
    val: Split
    has_labels: bool = _if_set(False)
    task: TaskRecord | None = _if_set(None)
    rules: int = _if_set(1)

    @property
    def is_plain_text(self) -> bool:
        """Whether Looped decided how its documents start, and neither a chat template nor ready-made ids."""
        return not (self.tokenizer.chat or "ids_column" in self.settings)

    @property
    def vocab_size(self) -> int:
        """The highest id that the tokenizer can give, plus one."""
        return self.tokenizer.vocab_size

    @property
    def eos_token(self) -> str:
        return self.tokenizer.eos_token

    @property
    def eos_id(self) -> int:
        return self.tokenizer.eos_id

    @property
    def tokenizer_hash(self) -> str:
        return self.tokenizer.hash

    @property
    def revision(self) -> str | None:
        """The Hub commit that the text came from; None for local files."""
        return self.source.revision

    @property
    def shards(self) -> list[Shard]:
        return [*self.train.shards, *self.val.shards]

    def split(self, name: str) -> Split:
        if name not in SPLITS:
            raise UserError(f"there is no split '{name}'; {suggest(name, SPLITS)}")
        return self.train if name == "train" else self.val

    def sequences(self, split: str) -> int:
        return self.split(split).sequences

    def content_hash(self) -> str:
        """What `fingerprint` must be: a hash of all that training sees, and of no path or date."""
        splits = self.model_dump(include=set(SPLITS))
        content = [self.seq_len, self.tokenizer_hash, self.vocab_size, self.eos_token, self.eos_id, splits]
        return sha256_json([*content, self.task.sha256] if self.task else content)

    def has_its_task(self, folder: Path) -> bool:
        return self.task is None or (is_visible(folder / TASK) and sha256_file(folder / TASK) == self.task.sha256)

    def write(self, folder: Path) -> None:
        """Complete a folder whose shards are written."""
        self.fingerprint = self.content_hash()
        for split in SPLITS:
            sync_to_disk(folder / split)
        write_json(folder / MANIFEST, self.model_dump(mode="json"))
        sync_to_disk(folder)


def read_manifest(folder: str | Path) -> Manifest:
    folder = Path(folder).expanduser()
    path = folder / MANIFEST
    if not is_visible(path):
        if is_visible(folder / WORK):
            raise UserError(f"{folder}: the data is incomplete; run the same `looped data prepare` again to finish it")
        problem = f"has no {MANIFEST}" if folder.is_dir() else "no such data folder"
        raise UserError(f"{folder}: {problem}; make it with `looped data prepare`")
    try:
        manifest = Manifest.model_validate(read_json(path, FORMAT_VERSION))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path}: '{key}' is missing or damaged; restore the file or prepare the data again") from error
    if manifest.fingerprint != manifest.content_hash():
        raise UserError(
            f"{path}: altered, as it no longer matches its fingerprint; restore it or prepare the data again"
        )
    return manifest
