"""Text in, token shards out, and the reader of those shards. Plain packing never imports torch."""

from typing import TYPE_CHECKING, Any

from data_prep.generators import DataGenerator
from data_prep.manifest import IGNORE, Manifest, read_manifest
from data_prep.recipe import Recipe

if TYPE_CHECKING:
    from data_prep.documents import read_texts
    from data_prep.generated import Level, read_task
    from data_prep.reader import Samples, ShardReader, verify
    from data_prep.remote import is_url, local_folder
    from data_prep.steps import fetch, finish, prepare, prepare_part, warn_if_outdated, why_outdated
    from data_prep.tokenizer import load_tokenizer, tokenizer_hash
    from data_prep.vocabulary import Vocabulary

__all__ = [
    "IGNORE",
    "DataGenerator",
    "Level",
    "Manifest",
    "Recipe",
    "Samples",
    "ShardReader",
    "Vocabulary",
    "fetch",
    "finish",
    "is_url",
    "load_tokenizer",
    "local_folder",
    "prepare",
    "prepare_part",
    "read_manifest",
    "read_task",
    "read_texts",
    "tokenizer_hash",
    "verify",
    "warn_if_outdated",
    "why_outdated",
]

# These names bring in NumPy, Arrow or tokenizers, so they load on first use.
_LAZY_MODULES = {
    "Level": "generated",
    "Samples": "reader",
    "ShardReader": "reader",
    "Vocabulary": "vocabulary",
    "fetch": "steps",
    "finish": "steps",
    "is_url": "remote",
    "load_tokenizer": "tokenizer",
    "local_folder": "remote",
    "prepare": "steps",
    "prepare_part": "steps",
    "read_task": "generated",
    "read_texts": "documents",
    "tokenizer_hash": "tokenizer",
    "verify": "reader",
    "warn_if_outdated": "steps",
    "why_outdated": "steps",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        from importlib import import_module

        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'data_prep' has no attribute '{name}'")
        return getattr(import_module(f"data_prep.{_LAZY_MODULES[name]}"), name)
