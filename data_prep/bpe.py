"""A small tokenizer for small models, whose compute a real vocabulary's head would swallow."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from data_prep.documents import read_texts
from looped_common.errors import UserError
from looped_common.files import write_text

_SEPARATOR = "<|endoftext|>"
_SAMPLE_CHARACTERS = 8_000_000


def train_tokenizer(inputs: Iterable[str | Path], vocab_size: int, out: Path) -> None:
    """Byte-level BPE, learnt from the start of the input."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise UserError(f"--vocab-size: must be above {len(alphabet)}, to hold every byte and the separator")
    if out.exists():
        raise UserError(f"{out}: exists, and shards may depend on it; choose another --out")
    sample = list(_first(read_texts(inputs), _SAMPLE_CHARACTERS))
    if not sample:
        raise UserError("--input: holds no text")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_SEPARATOR], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sample, trainer)
    write_text(out, tokenizer.to_str())


def _first(texts: Iterable[str], characters: int) -> Iterator[str]:
    for text in texts:
        yield text[:characters]
        characters -= len(text)
        if characters <= 0:
            return
