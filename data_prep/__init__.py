"""Text in, token shards out, and the reader of those shards. Never imports torch."""

from typing import TYPE_CHECKING, Any

from data_prep.manifest import Manifest, read_manifest
from data_prep.recipe import Recipe

if TYPE_CHECKING:
    from data_prep.documents import read_texts
    from data_prep.reader import ShardReader, verify
    from data_prep.steps import fetch, finish, prepare, prepare_part
    from data_prep.tokenizer import load_tokenizer, tokenizer_hash

__all__ = [
    "Manifest",
    "Recipe",
    "ShardReader",
    "fetch",
    "finish",
    "load_tokenizer",
    "prepare",
    "prepare_part",
    "read_manifest",
    "read_texts",
    "tokenizer_hash",
    "verify",
]

# These bring in NumPy, Arrow or tokenizers, so they load on first use.
_HOMES = {
    "ShardReader": "reader",
    "fetch": "steps",
    "finish": "steps",
    "load_tokenizer": "tokenizer",
    "prepare": "steps",
    "prepare_part": "steps",
    "read_texts": "documents",
    "tokenizer_hash": "tokenizer",
    "verify": "reader",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module 'data_prep' has no attribute '{name}'")
        return getattr(import_module(f"data_prep.{_HOMES[name]}"), name)
