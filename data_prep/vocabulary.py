"""How text becomes a model's tokens. Packing, training, evaluation, generation and export all ask `Vocabulary`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tokenizers import Tokenizer

from data_prep.chat import Chat
from data_prep.manifest import MANIFEST, TOKENIZER, Conventions, TokenizerRecord, read_manifest
from data_prep.migrations import conventions_of_model
from data_prep.tokenizer import content_hash, load_tokenizer
from looped_common.errors import UserError
from looped_common.files import read_json

_MODEL_CONFIG = "config.json"


@dataclass(frozen=True)
class Vocabulary:
    name: str  # for messages
    tokenizer: Tokenizer  # as `load_tokenizer` gives it
    eos_token: str | None  # the separator of documents
    conventions: Conventions = field(default_factory=Conventions)

    @classmethod
    def open(cls, folder: Path) -> "Vocabulary":
        """The vocabulary of a data folder or a model folder."""
        tokenizer = load_tokenizer(folder / TOKENIZER)
        if not (folder / _MODEL_CONFIG).is_file():
            return replace(cls.of_record(tokenizer, read_manifest(folder).tokenizer), name=str(folder))
        config = read_json(folder / _MODEL_CONFIG)
        try:
            conventions = Conventions.model_validate(conventions_of_model(config, tokenizer))
        except ValidationError as error:
            raise UserError(f"{folder / _MODEL_CONFIG}: 'vocabulary' is damaged; restore the file") from error
        return cls(str(folder), tokenizer, config.get("eos_token"), conventions)

    @staticmethod
    def is_stored_in(folder: Path) -> bool:
        """Whether Looped made the folder. The same file names occur in other programs' folders."""
        own_keys = {_MODEL_CONFIG: "lineage", MANIFEST: "fingerprint"}
        name = next((name for name in own_keys if (folder / name).is_file()), None)
        with suppress(UserError):
            return name is not None and {"format_version", own_keys[name]} <= read_json(folder / name).keys()
        return False

    @classmethod
    def of_record(cls, tokenizer: Tokenizer, record: TokenizerRecord) -> "Vocabulary":
        conventions = Conventions(**{key: getattr(record, key) for key in Conventions.model_fields})
        return cls(record.name, tokenizer, record.eos_token, conventions)

    def record(self, **origin: Any) -> TokenizerRecord:
        """What a manifest says of it."""
        sizes = {"hash": self.hash, "vocab_size": self.size, "eos_token": self.eos_token, "eos_id": self.separator}
        return TokenizerRecord.model_validate({"name": self.name} | origin | sizes | dict(self.conventions))

    def with_conventions(self, **changes: Any) -> "Vocabulary":
        return replace(self, conventions=self.conventions.model_copy(update=changes))

    @cached_property
    def hash(self) -> str:
        return content_hash(self.tokenizer)

    @cached_property
    def size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    @property
    def separator(self) -> int:
        if (token := self.tokenizer.token_to_id(self.eos_token or "")) is None or self.eos_token is None:
            raise UserError(f"{self.name}: has no token to separate documents; save the model with eos_token=")
        return token

    @property
    def bos_id(self) -> int | None:
        return self.tokenizer.token_to_id(bos) if (bos := self.conventions.bos_token) else None

    @property
    def start_ids(self) -> list[int]:
        """What stands before each plain text: BOS, or nothing."""
        return [self.bos_id] if self.conventions.starts_with_bos and self.bos_id is not None else []

    @property
    def end_tokens(self) -> list[str]:
        """Every token that ends a generation."""
        return list(dict.fromkeys(filter(None, (self.eos_token, *self.conventions.end_tokens))))

    @property
    def end_ids(self) -> list[int]:
        return [id_ for id_ in map(self.tokenizer.token_to_id, self.end_tokens) if id_ is not None]

    def encode(self, texts: Sequence[str], start: bool = True) -> list[list[int]]:
        """Plain texts' ids, after `start_ids`. A special token's spelling stays text."""
        before = self.start_ids if start else []
        return [before + each.ids for each in self.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]

    @cached_property
    def chat(self) -> Chat:
        if self.conventions.chat is None:
            raise UserError(
                f"{self.name}: has no chat template; a model gets one by training on conversations, or with its import"
            )
        return Chat(self.conventions.chat, self.tokenizer, self.end_tokens)

    def with_turn_ends(self) -> "Vocabulary":
        """With the tokens that end its chat template's answers among the end tokens."""
        return self.with_conventions(end_tokens=self.chat.end_tokens) if self.conventions.chat else self

    def agrees_with(self, other: "Vocabulary") -> bool:
        """Whether each id means the same to both. One may have more added tokens, or split text differently."""
        if self.hash == other.hash:
            return True
        (pieces, added), (other_pieces, other_added) = self._meaning, other._meaning
        return pieces == other_pieces and (added <= other_added or other_added <= added)

    @cached_property
    def _meaning(self) -> tuple[list[Any], set[tuple[int, str]]]:
        """The tokens and merges that were learned, and the tokens that were added to them."""
        content, learned = json.loads(self.tokenizer.to_str()), self.tokenizer.get_vocab(with_added_tokens=False)
        added = {
            (token["id"], token["content"]) for token in content["added_tokens"] if token["content"] not in learned
        }
        return [content["model"].get(key) for key in ("vocab", "merges")], added

    def joined(self, other: "Vocabulary") -> "Vocabulary":
        """The vocabulary of a model that knows both, which must agree. Where only one can hold, this one's does."""
        ours, theirs = self.conventions, other.conventions
        # A template needs the tokenizer that came with it, unless that lacks tokens.
        fullest = max(self, other, key=lambda each: (each.size, bool(each.conventions.chat)))
        ends = [*ours.end_tokens, *(other.end_tokens if ours.chat or theirs.chat or theirs.end_tokens else ())]
        conventions = Conventions(
            bos_token=ours.bos_token or theirs.bos_token,
            starts_with_bos=ours.starts_with_bos or theirs.starts_with_bos,
            end_tokens=list(dict.fromkeys(ends)),
            chat=ours.chat or theirs.chat,
        )
        return Vocabulary(self.name, fullest.tokenizer, self.eos_token, conventions)
