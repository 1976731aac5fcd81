"""Batches of documents to ids: with gigatoken while it agrees with `tokenizers`, and otherwise with `tokenizers`."""

import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import gigatoken
import numpy as np
from tokenizers import Tokenizer

from data_prep.documents import Batch

_CHECKED_SHARE = 1 / 512  # of the bytes; `tokenizers` is so slow that even this share takes a tenth of the time
_EXCERPT_CHARACTERS = 1 << 16
_CACHE_LIFE_BYTES = 1 << 29
_CACHED_WORDS = 200_000  # `tokenizers` caches only its first 10,000 words, which costs a tenth of its speed

_CHUNK_CHARACTERS = 1 << 18  # characters
_CONTEXT = 1024
_WORD_END = re.compile(r"(?<=\w)(?=[^\w'’])|(?<=\n)(?=\S)|(?<=\S)(?= \S)")
_TRIES = 32

_PROBES = (
    "",
    "The quick brown fox's friends can't, WON'T and wouldn't've; they'Re 'tis I'M o’clock.",
    " leading space",
    "trailing space ",
    "\n\nlines\r\nof\rall \n kinds\t\ttabs   three spaces\x0b\x0c\x1c\x85\xa0\u2028\u2029\u3000end \n\n ",
    "1 12 123 1234 12345678901234567890 3.14159 1,000,000 ٣٤٥ ½ ² Ⅷ 2nd x86_64",
    "def f(x):\n    return {'a': [x ** 2]}  # ...!!!\n\n\n\t</div>/\n// https://example.org/a?b=c&d=%20",
    "café cafe\u0301 Å \u212b ﬁ İı ß ǅ ſ 'ſ Ａｂ \u1112\u1161\u11ab CamelCase HTTPServer",
    "日本語のテキスト。中文，한국어 Русский Ελληνικά עברית العَرَبِيَّة हिन्दी ไทย",
    "👩‍👩‍👧 🇳🇴 ❤️ 𝔘𝔫𝔦 \x00\x01\x7f\u200b\ufeff\ufffd\ue000\U0010ffff ▁ Ġ",
    "a" * 700 + " " * 300 + "=" * 300 + "\n" * 70,
)


class Encoded(NamedTuple):
    ids: np.ndarray  # every document's, end to end
    lengths: np.ndarray

    @classmethod
    def of(cls, documents: list[np.ndarray]) -> "Encoded":
        return cls(np.concatenate(documents), np.array([len(ids) for ids in documents], np.int64))


class FastPathError(Exception):
    """Why gigatoken must not be used."""


class ReferenceEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        if resize_cache := getattr(tokenizer.model, "_resize_cache", None):
            resize_cache(_CACHED_WORDS)

    def encode(self, batch: Batch) -> Encoded:
        return Encoded.of([reference_ids(self._tokenizer, batch.text(row)) for row in range(len(batch))])


class FastEncoder:
    """Encodes with gigatoken. Raises FastPathError if gigatoken refuses the tokenizer or differs on a checked text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        content = json.loads(tokenizer.to_str())
        spellings = [token["content"] for token in content["added_tokens"]]
        # gigatoken would turn a special token's spelling into its id.
        content["added_tokens"] = [token for token in content["added_tokens"] if not token["special"]]
        self._json = json.dumps(content)
        self._load()
        self.restart_sample()
        for probe in (*_PROBES, *(f"{token}a {token} b\n{token}{token}" for token in spellings[:512])):
            self._compare(probe, self._call(self._backend.encode, probe), f"the probe {probe[:30]!r}")

    def restart_sample(self) -> None:
        """Called for each task, so that which documents are checked does not depend on the worker."""
        self._unchecked_bytes = 0.0

    def encode(self, batch: Batch) -> Encoded:
        if self._cached_bytes > _CACHE_LIFE_BYTES:
            self._load()  # gigatoken's word cache grows without bound
        self._cached_bytes += int(batch.sizes.sum())
        # Encode one by one: encode_batch returns Awkward arrays, which cost more to import and build than they save.
        documents = self._call(list, map(self._backend.encode, map(bytes, batch.views())))
        unsettled = _rows_with_recent_characters(batch)
        for row in unsettled:
            documents[row] = reference_ids(self._tokenizer, batch.text(row))
        self._check_sample(batch, documents)
        return Encoded.of(documents)

    def _check_sample(self, batch: Batch, documents: list[np.ndarray]) -> None:
        self._unchecked_bytes += batch.sizes.sum() * _CHECKED_SHARE
        for row in batch.rows_to_sample():
            if self._unchecked_bytes <= 0:
                return
            text, found = batch.text(row), documents[row]
            if len(text) > _EXCERPT_CHARACTERS:
                text = text[:_EXCERPT_CHARACTERS]
                if any(map(_is_recent, set(text))):
                    continue
                found = self._call(self._backend.encode, text)
            self._compare(text, found, f"the document that starts {text[:30]!r}")
            self._unchecked_bytes -= len(text)

    def _compare(self, text: str, found: np.ndarray, what: str) -> None:
        if not np.array_equal(found, reference_ids(self._tokenizer, text)):
            raise FastPathError(f"gigatoken's ids differ from tokenizers' on {what}")

    def _load(self) -> None:
        self._backend = self._call(gigatoken.Tokenizer.from_json, self._json)
        self._cached_bytes = 0

    @staticmethod
    def _call(function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            raise FastPathError(f"gigatoken refuses this tokenizer ({' '.join(str(error).split())[:200]})") from error


def _rows_with_recent_characters(batch: Batch) -> set[int]:
    """The two libraries carry different editions of Unicode, and so split and normalize its newest characters
    differently. Those are too rare for a sample to find, so `tokenizers` gets every document that has one.
    """
    codes = np.frombuffer(str(batch.content[batch.content >= 0x80].data, "utf-8").encode("utf-32-le"), "<u4")
    recent = [code for code in np.flatnonzero(np.bincount(codes)).tolist() if _is_recent(chr(code))]
    if not recent:
        return set()
    starts = np.flatnonzero(batch.content >= 0xC0)[np.isin(codes, recent)]  # UTF-8's first bytes, one for each code
    return set((np.searchsorted(batch.offsets, starts, side="right") - 1).tolist())


@functools.cache
def _is_recent(character: str) -> bool:
    """Newer than Unicode 3.2. Symbols such as emoji are exempt: any edition treats them like unknown characters."""
    return unicodedata.ucd_3_2_0.category(character) == "Cn" and unicodedata.category(character)[0] not in "SP"


def reference_ids(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """`tokenizer.encode(text).ids`, which are the right ids by definition, in bounded memory.

    The library needs about 150 bytes for each byte of a text, so a long document is encoded in chunks.
    """
    if len(text) <= _CHUNK_CHARACTERS:
        return _encode(tokenizer, text)
    chunks = []
    for start, stop in itertools.pairwise([0, *_cuts(tokenizer, text), len(text)]):
        # Prepend the preceding text, so that whatever a tokenizer does at the start of a text happens only once.
        lead = text[max(start - _CONTEXT, 0) : start]
        chunks.append(_encode(tokenizer, lead + text[start:stop])[len(_encode(tokenizer, lead)) :])
    return np.concatenate(chunks)


def _cuts(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Word ends, about `_CHUNK_CHARACTERS` apart, at which the following text does not change the earlier tokens."""
    for mark in range(_CHUNK_CHARACTERS, len(text), _CHUNK_CHARACTERS):
        for found in itertools.islice(_WORD_END.finditer(text, mark, mark + _CHUNK_CHARACTERS - _CONTEXT), _TRIES):
            cut = found.start()
            before = _encode(tokenizer, text[cut - _CONTEXT : cut])
            around = _encode(tokenizer, text[cut - _CONTEXT : cut + _CONTEXT])
            if np.array_equal(before, around[: len(before)]):
                yield cut
                break


def _encode(tokenizer: Tokenizer, text: str) -> np.ndarray:
    # The batch method is the only one that skips character offsets.
    return np.array(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.uint32)
