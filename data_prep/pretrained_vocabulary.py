"""Reading a vocabulary from where it was published. transformers spreads one over half a dozen files."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from data_prep.manifest import TOKENIZER, ChatTemplate, Conventions, TokenizerRecord
from data_prep.recipe import Recipe
from data_prep.tokenizer import (
    is_hub_name,
    load_tokenizer,
    made_safe,
    special_tokens,
    tokenizer_file,
    word_tokenizer,
)
from data_prep.vocabulary import Vocabulary
from looped_common.errors import UserError
from looped_common.files import read_json, read_text, write_json, write_text
from looped_common.progress import note, warn

FileFinder = Callable[[str], Path | None]  # from a file's name to where it is, if it exists

SETTINGS, CHAT_TEMPLATE, GENERATION = "tokenizer_config.json", "chat_template.jinja", "generation_config.json"
_SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
_TOKEN_FILES = (SETTINGS, _SPECIAL_TOKENS, _ADDED_TOKENS)
_CHAT_FILES = (CHAT_TEMPLATE, "additional_chat_templates/tool_use.jinja")
OLDER_FILES = ("vocab.json", "merges.txt", "tokenizer.model")  # in place of tokenizer.json
_WELL_KNOWN_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOS>", "<|eos|>")
SAMPLE = " Loops, 1234 of them: naïve 循环 🙂\n\n1. Don't\n\tend.  "  # for comparing two tokenizers


def resolve_vocabulary(recipe: Recipe, has_conversations: bool) -> tuple[Vocabulary, TokenizerRecord]:
    """The recipe's vocabulary, downloaded if need be, with its separator and its start token settled."""
    if recipe.generator:
        tokenizer = word_tokenizer(recipe.build_generator().vocabulary())
        vocabulary = Vocabulary(recipe.tokenizer, tokenizer, special_tokens(tokenizer)[0])
        return vocabulary, vocabulary.record()
    name, origin = recipe.tokenizer, {}
    extras = [*_TOKEN_FILES, *((*_CHAT_FILES, GENERATION) if has_conversations else ())]
    if is_hub_name(name):
        from data_prep.hub import download_tokenizer

        path, commit = download_tokenizer(name, recipe.tokenizer_revision, extras)
        origin = {"requested_revision": recipe.tokenizer_revision, "revision": commit}
    else:
        path = tokenizer_file(name)
    files = {extra: path.parent / extra for extra in extras if (path.parent / extra).is_file()} | {TOKENIZER: path}

    is_ours = path.name == TOKENIZER and Vocabulary.is_stored_in(path.parent)
    own = Vocabulary.open(path.parent) if is_ours else Vocabulary(name, load_tokenizer(path), None)
    eos_token = recipe.eos_token or own.eos_token or _named_eos(files)
    found = replace(own, name=name)
    # transformers takes seconds to start, so plain text does without it unless it would change some id.
    needs_more = has_conversations or (recipe.bos and not own.start_ids)
    if (needs_more and (len(files) > 1 or not is_ours)) or any(
        _unknown_tokens(own.tokenizer, files, eos_token, recipe)
    ):
        found = read_vocabulary(name, files.get)
        found = replace(found.joined(own), tokenizer=found.tokenizer) if is_ours else found
    found = with_separator(found, eos_token or found.eos_token or _well_known_eos(found))
    if found.separator in found.tokenizer.encode(str(found.eos_token)).ids:
        warn(f"{name}: '{found.eos_token}' is also a word of its vocabulary, so a document's text can read as it")

    starts_with_bos = bool(own.start_ids) if recipe.bos is None else recipe.bos
    if starts_with_bos and found.bos_id is None:
        raise UserError(f"{name}: names no bos_token, which bos=true needs; name one in its {SETTINGS}")
    if has_conversations:
        found = _for_conversations(found, recipe.chat_date).with_conventions(starts_with_bos=starts_with_bos)
    else:
        bos_token = found.conventions.bos_token if starts_with_bos else None
        found = replace(found, conventions=Conventions(bos_token=bos_token, starts_with_bos=starts_with_bos))
    return found, found.record(**origin)


def read_vocabulary(name: str, find: FileFinder, vocab_size: int | None = None) -> Vocabulary:
    """The vocabulary as transformers reads it, without the added tokens from `vocab_size` up, which a model lacks."""
    path = find(TOKENIZER)
    tokenizer = load_tokenizer(path) if path else None  # refuses a damaged file
    names = (TOKENIZER, *_TOKEN_FILES, *_CHAT_FILES, *(() if path else OLDER_FILES))
    theirs = _load_with_transformers(name, {each: file for each in names if (file := find(each))})
    added = {id_: token for id_, token in theirs.added_tokens_decoder.items() if id_ < (vocab_size or id_ + 1)}
    content = json.loads(theirs.backend_tokenizer.to_str())
    content["added_tokens"] = [token for token in content["added_tokens"] if token["id"] in added]
    backend = made_safe(Tokenizer.from_str(json.dumps(content)))
    tokenizer = _choose_pipeline(name, _with_tokens(tokenizer, added), backend) if tokenizer else backend
    listed = read_json(file).get("added_tokens_decoder", {}) if (file := find(SETTINGS)) else {}
    for id_, token in listed.items():
        if int(id_) < (vocab_size or int(id_) + 1) and (given := tokenizer.token_to_id(token["content"])) != int(id_):
            warn(f"{name}: added_tokens_decoder gives {token['content']} the id {id_}, but it gets {given}")

    named = {key: token for key, token in theirs.special_tokens_map.items() if tokenizer.token_to_id(token) is not None}
    around, text = theirs.encode("a"), theirs.encode("a", add_special_tokens=False)
    start = around[:1] if around[1 : len(text) + 1] == text else []
    if len(around) > len(start) + len(text):
        extra = " ".join(theirs.convert_ids_to_tokens([each for each in around[len(start) :] if each not in text]))
        warn(f"{name}'s tokenizer adds {extra} to each text; Looped adds only a start token, so scores may differ")
    day = date.today() if "strftime_now" in str(theirs.chat_template) else None
    conventions = Conventions(
        bos_token=tokenizer.id_to_token(start[0]) if start else named.get("bos_token"),
        starts_with_bos=bool(start),
        end_tokens=list(filter(None, map(tokenizer.id_to_token, _end_ids(find)))),
        chat=ChatTemplate(template=theirs.chat_template, tokens=named, day=day) if theirs.chat_template else None,
    )
    return Vocabulary(name, tokenizer, named.get("eos_token"), conventions)


def _end_ids(find: FileFinder) -> list[int]:
    """The ids at which transformers' `generate` stops."""
    settings = [read_json(path) for name in (GENERATION, "config.json") if (path := find(name))]
    ids = next((each["eos_token_id"] for each in settings if "eos_token_id" in each), None)
    return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int) and each >= 0]


def with_separator(vocabulary: Vocabulary, eos_token: str) -> Vocabulary:
    """`eos_token` separates documents. The tokenizer's own end token still ends a conversation's turns."""
    tokenizer, chat = vocabulary.tokenizer, vocabulary.conventions.chat
    if (id_ := tokenizer.token_to_id(eos_token)) is None:
        raise UserError(f"{vocabulary.name}: has no token '{eos_token}'; {_eos_advice(tokenizer)}")
    if (chat or id_ in tokenizer.get_added_tokens_decoder()) and eos_token not in special_tokens(tokenizer):
        tokenizer.add_special_tokens([eos_token])  # otherwise its spelling would end a document early
    if chat:
        chat = chat.model_copy(update={"tokens": {"eos_token": eos_token} | chat.tokens})
        vocabulary = vocabulary.with_conventions(chat=chat, end_tokens=vocabulary.end_tokens)
    return replace(vocabulary, eos_token=eos_token)


def _for_conversations(vocabulary: Vocabulary, day: date | None) -> Vocabulary:
    if (chat := vocabulary.conventions.chat) is None:
        advice = f"choose a tokenizer that has one, or put a {CHAT_TEMPLATE} beside its {TOKENIZER}"
        raise UserError(f"{vocabulary.name}: has no chat template, which conversations need; {advice}")
    return vocabulary.with_conventions(chat=chat.model_copy(update={"day": day or chat.day})).with_turn_ends()


def _load_with_transformers(name: str, files: dict[str, Path]) -> Any:
    """Load the tokenizer from copies of just these files, so that none of the checkpoint's code can run."""
    from transformers import AutoTokenizer

    with TemporaryDirectory() as folder:
        for file_name, file in files.items():
            (copy := Path(folder, file_name)).parent.mkdir(exist_ok=True)
            if file_name == "tokenizer.model":
                shutil.copyfile(file, copy)
            else:
                write_text(copy, read_text(file))  # transformers reads only UTF-8 without a byte-order mark
        settings = read_json(files[SETTINGS]) if SETTINGS in files else {}
        if settings.pop("auto_map", None):
            warn(f"{name}: the tokenizer's own code (auto_map in {SETTINGS}) is not run")
            settings.pop("tokenizer_class", None)
        for key, token in settings.items():
            if key.endswith("_token") and isinstance(token, dict):
                token["__type"] = "AddedToken"  # older files leave it out
        write_json(Path(folder, SETTINGS), {"tokenizer_class": "PreTrainedTokenizerFast"} | settings)
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (ValueError, TypeError, KeyError, OSError, ImportError) as error:
            raise UserError(f"{name}: transformers cannot read its tokenizer ({str(error).splitlines()[0]})") from error


def _with_tokens(tokenizer: Tokenizer, added: dict[int, Any]) -> Tokenizer:
    known = tokenizer.get_added_tokens_decoder()
    for id_, token in sorted(added.items()):
        if repr(known.get(id_)) != repr(token):
            tokenizer.add_tokens([token])
    return tokenizer


def _choose_pipeline(name: str, of_file: Tokenizer, of_class: Tokenizer) -> Tokenizer:
    """A tokenizer class may split text otherwise than its tokenizer.json, as Llama's does after a special token."""
    samples = [SAMPLE, *(f"{token}a {token} b\n{token}\nc" for token in special_tokens(of_file)[:4])]

    def ids(tokenizer: Tokenizer) -> list[list[int]]:
        tokenizer.encode_special_tokens = False
        found = [tokenizer.encode(sample).ids for sample in samples]
        tokenizer.encode_special_tokens = True
        return found

    ours, theirs = ids(of_file), ids(of_class)
    one, other = (json.loads(each.to_str()) for each in (of_file, of_class))
    if ours == theirs and all(one[step] == other[step] for step in ("normalizer", "pre_tokenizer")):
        return of_file
    cause = f"{name}: tokenizer_class, add_prefix_space or legacy in {SETTINGS}"
    if of_class.decode(theirs[0]).strip() != of_file.decode(ours[0]).strip():
        warn(f"{cause} make transformers lose some text, so Looped follows {TOKENIZER}")
        return of_file
    if ours != theirs:
        note(f"{cause} make transformers split text otherwise than {TOKENIZER}; Looped follows transformers")
    return of_class


def _named_eos(files: dict[str, Path]) -> str | None:
    tokens = (read_json(files[name]).get("eos_token") for name in (SETTINGS, _SPECIAL_TOKENS) if name in files)
    return next((token.get("content") if isinstance(token, dict) else token for token in tokens if token), None)


def _unknown_tokens(tokenizer: Tokenizer, files: dict[str, Path], eos: str | None, recipe: Recipe) -> Iterator[str]:
    """The tokens that only the other files name, and that this recipe's documents could hold."""
    listed = read_json(files[SETTINGS]).get("added_tokens_decoder", {}).values() if SETTINGS in files else ()
    tokens = [token["content"] for token in listed if recipe.kind == "ids" or not token.get("special")]
    tokens += read_json(files[_ADDED_TOKENS]) if _ADDED_TOKENS in files else []
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    yield from (token for token in tokens if token not in added and recipe.added_tokens)
    if eos and len(files) > 1 and tokenizer.token_to_id(eos) is None:
        yield eos


def _well_known_eos(vocabulary: Vocabulary) -> str:
    tokenizer = vocabulary.tokenizer
    found = [spelling for spelling in _WELL_KNOWN_EOS if tokenizer.token_to_id(spelling) is not None]
    # Qwen's vocabulary has "</s>" as plain text; a special token outranks it.
    found = [spelling for spelling in found if spelling in special_tokens(tokenizer)] or found
    if len(found) != 1:
        raise UserError(f"{vocabulary.name}: cannot tell which token separates documents; {_eos_advice(tokenizer)}")
    return found[0]


def _eos_advice(tokenizer: Tokenizer) -> str:
    special = special_tokens(tokenizer)
    listed = ", ".join(special[:8]) + (", ..." if len(special) > 8 else "")
    return f"name one with --eos-token (special tokens: {listed or 'none'})"
