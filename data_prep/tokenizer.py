"""tokenizer.json: loading it safely, hashing its content, and making a small one."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tokenizers.models import BPE

from data_prep.manifest import TOKENIZER
from looped_common.errors import UserError
from looped_common.files import is_visible, read_text, write_text
from looped_common.lock import WriterLock

_SEPARATOR = "<|endoftext|>"  # of the tokenizers that Looped makes
_SAMPLE_CHARACTERS = 8_000_000


def load_tokenizer(path: str | Path) -> Tokenizer:
    """A tokenizer.json that neither truncates, pads nor adds tokens, and reads special tokens' spellings as text.

    Pickling loses that last property, so call this in each process.
    """
    path = tokenizer_file(path)
    text = read_text(path)
    try:
        return made_safe(Tokenizer.from_str(text))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{path}: not a tokenizer.json that `tokenizers` can load ({error})") from error


def made_safe(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.post_processor = None
    if isinstance(tokenizer.model, BPE):
        tokenizer.model.dropout = None  # dropout would make the ids random
    tokenizer.encode_special_tokens = True
    return tokenizer


def tokenizer_hash(path: str | Path) -> str:
    """A hash of a tokenizer.json's content: formatting, truncation, padding and the post-processor do not count."""
    return content_hash(load_tokenizer(path))


def is_hub_name(name: str) -> bool:
    looks_like_one = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not name.lower().endswith(".json")
    return bool(looks_like_one) and not Path(name).exists()


def word_tokenizer(words: list[str]) -> Tokenizer:
    """A generator's words in their order, and then the separator, which also pads and stands for unknown words."""
    ids = {word: id_ for id_, word in enumerate([*words, _SEPARATOR])}
    if len(ids) <= len(words) or any(not isinstance(word, str) or word.split() != [word] for word in words):
        raise UserError("the generator's vocabulary must be different strings, without spaces")
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=_SEPARATOR))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([_SEPARATOR])
    return tokenizer


def tokenizer_file(name: str | Path) -> Path:
    path = Path(name).expanduser()
    path = path / TOKENIZER if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"{path}: no such file; a tokenizer is a Hub name, a {TOKENIZER} or a folder that holds one")
    return path


def content_hash(tokenizer: Tokenizer) -> str:
    # The library's own writer normalises the file: it orders the vocabulary, spells merges one way and adds defaults.
    return hashlib.sha256(tokenizer.to_str().encode()).hexdigest()


def special_tokens(tokenizer: Tokenizer) -> list[str]:
    return [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items()) if token.special]


def train_tokenizer(inputs: Iterable[str | Path], vocab_size: int, out: Path) -> None:
    """Train a byte-level BPE on the start of the input, for models so small that a full-size head would dominate."""
    from data_prep.documents import read_texts

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise UserError(f"--vocab-size: must be above {len(alphabet)}, to hold every byte and the separator")
    _refuse_to_replace(out)
    sample = list(_first(read_texts(inputs), _SAMPLE_CHARACTERS))
    if not sample:
        raise UserError("--input: holds no text")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_SEPARATOR], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sample, trainer)
    with WriterLock(lock := out.with_name(f".{out.name}.lock"), wait=True):
        _refuse_to_replace(out)  # another command may have finished meanwhile
        write_text(out, tokenizer.to_str())
        lock.unlink()


def _refuse_to_replace(out: Path) -> None:
    if is_visible(out):
        raise UserError(f"{out}: exists, and shards may depend on it; choose another --out")


def _first(texts: Iterable[str], characters: int) -> Iterator[str]:
    for text in texts:
        yield text[:characters]
        characters -= len(text)
        if characters <= 0:
            return
