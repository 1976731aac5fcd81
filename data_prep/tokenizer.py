"""Finding a tokenizer, making it safe for packing, and hashing its content."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tokenizers.models import BPE

from data_prep.manifest import TOKENIZER, ChatTemplate, TokenizerRecord
from data_prep.recipe import Recipe
from looped_common.errors import UserError
from looped_common.files import is_visible, read_json, read_text, write_text
from looped_common.lock import WriterLock
from looped_common.progress import warn

CONFIG = "tokenizer_config.json"
_CHAT_TEMPLATE = "chat_template.jinja"
_SEPARATOR = "<|endoftext|>"  # of the tokenizers that Looped makes
_SAMPLE_CHARACTERS = 8_000_000
_WELL_KNOWN_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOS>", "<|eos|>")


def load_tokenizer(path: str | Path) -> Tokenizer:
    """A tokenizer.json that neither truncates, pads nor adds tokens, and reads special tokens' spellings as text.

    Pickling loses that last property, so call this in each process.
    """
    path = _file(path)
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{path}: not a tokenizer.json that `tokenizers` can load ({error})") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.post_processor = None
    if isinstance(tokenizer.model, BPE):
        tokenizer.model.dropout = None  # dropout would make the ids random
    tokenizer.encode_special_tokens = True
    return tokenizer


def tokenizer_hash(path: str | Path) -> str:
    """A hash of a tokenizer.json's content: formatting, truncation, padding and the post-processor do not count."""
    return _content_hash(load_tokenizer(path))


def is_hub_name(name: str) -> bool:
    looks_like_one = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not name.lower().endswith(".json")
    return bool(looks_like_one) and not Path(name).exists()


def resolve_tokenizer(recipe: Recipe) -> tuple[Tokenizer, TokenizerRecord]:
    """The recipe's tokenizer, downloaded if need be, with its separator settled."""
    if recipe.generator:
        return _word_tokenizer(recipe.tokenizer, recipe.build_generator().vocabulary())
    name, requested, revision = recipe.tokenizer, None, None
    if is_hub_name(name):
        from data_prep.hub import download_tokenizer

        requested = recipe.tokenizer_revision
        extras = [CONFIG, _CHAT_TEMPLATE] if recipe.messages_column else [] if recipe.eos_token else [CONFIG]
        path, revision = download_tokenizer(name, requested, extras)
    else:
        path = _file(name)
    tokenizer = load_tokenizer(path)
    eos_token = recipe.eos_token or _infer_eos(tokenizer, path.with_name(CONFIG), name)
    eos_id = tokenizer.token_to_id(eos_token)
    added = tokenizer.get_added_tokens_decoder()
    if eos_id is None:
        raise UserError(f"{name}: has no token '{eos_token}'; {_eos_advice(tokenizer)}")
    if eos_id in added and not added[eos_id].special:
        tokenizer.add_special_tokens([eos_token])  # otherwise its spelling would end a document early
    if eos_id in tokenizer.encode(eos_token).ids:
        warn(f"{name}: '{eos_token}' is also a word of its vocabulary, so that text in a document reads as a separator")
    record = TokenizerRecord(
        name=name,
        requested_revision=requested,
        revision=revision,
        hash=_content_hash(tokenizer),
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        eos_token=eos_token,
        eos_id=eos_id,
        chat=_chat_template(path.parent, name) if recipe.messages_column else None,
    )
    return tokenizer, record


def _word_tokenizer(name: str, words: list[str]) -> tuple[Tokenizer, TokenizerRecord]:
    """A generator's words in their order, and then the separator, which also pads and stands for unknown words."""
    ids = {word: id_ for id_, word in enumerate([*words, _SEPARATOR])}
    if len(ids) <= len(words) or any(not isinstance(word, str) or word.split() != [word] for word in words):
        raise UserError("the generator's vocabulary must be different strings, without spaces")
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=_SEPARATOR))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([_SEPARATOR])
    record = TokenizerRecord(
        name=name, hash=_content_hash(tokenizer), vocab_size=len(ids), eos_token=_SEPARATOR, eos_id=len(words)
    )
    return tokenizer, record


def _file(name: str | Path) -> Path:
    path = Path(name).expanduser()
    path = path / TOKENIZER if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"{path}: no such file; a tokenizer is a Hub name, a {TOKENIZER} or a folder that holds one")
    return path


def _content_hash(tokenizer: Tokenizer) -> str:
    # The library's own writer normalises the file: it orders the vocabulary, spells merges one way and adds defaults.
    return hashlib.sha256(tokenizer.to_str().encode()).hexdigest()


def _declared_tokens(config: Path) -> dict[str, str]:
    content = read_json(config) if config.is_file() else {}
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in content.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def _chat_template(folder: Path, name: str) -> ChatTemplate:
    config, file = folder / CONFIG, folder / _CHAT_TEMPLATE
    template = read_text(file) if file.is_file() else config.is_file() and read_json(config).get("chat_template")
    if isinstance(template, list):
        template = next((each.get("template") for each in template if each.get("name") == "default"), None)
    if not isinstance(template, str):
        advice = f"choose a tokenizer that has one, or put a {_CHAT_TEMPLATE} beside its {TOKENIZER}"
        raise UserError(f"{name}: has no chat template, which messages_column needs; {advice}")
    return ChatTemplate(template=template, tokens=_declared_tokens(config))


def _infer_eos(tokenizer: Tokenizer, config: Path, name: str) -> str:
    if declared := _declared_tokens(config).get("eos_token"):
        return declared
    found = [spelling for spelling in _WELL_KNOWN_EOS if tokenizer.token_to_id(spelling) is not None]
    # Qwen's vocabulary has "</s>" as plain text; a special token outranks it.
    found = [spelling for spelling in found if spelling in special_tokens(tokenizer)] or found
    if len(found) != 1:
        raise UserError(f"{name}: cannot tell which token separates documents; {_eos_advice(tokenizer)}")
    return found[0]


def special_tokens(tokenizer: Tokenizer) -> list[str]:
    return [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items()) if token.special]


def _eos_advice(tokenizer: Tokenizer) -> str:
    special = special_tokens(tokenizer)
    listed = ", ".join(special[:8]) + (", ..." if len(special) > 8 else "")
    return f"name one with --eos-token (special tokens: {listed or 'none'})"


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
