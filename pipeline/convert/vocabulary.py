"""A checkpoint's tokenizer and end tokens, which transformers spreads over half a dozen files."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from data_prep import load_tokenizer
from looped_common.errors import UserError, some_of
from looped_common.files import read_json, write_json
from looped_common.progress import warn
from pipeline.convert.pretrained import Pretrained
from pipeline.model.folder import TOKENIZER

_SETTINGS = "tokenizer_config.json"
_FILES = (TOKENIZER, _SETTINGS, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_OLDER_FILES = ("vocab.json", "merges.txt", "tokenizer.model")  # in place of tokenizer.json
_SAMPLE = "Loops, 1234 of them: naïve 循环 🙂\n\n\tdon't end."


def read_tokenizer(
    pretrained: Pretrained, vocab_size: int, eos_token: str | None
) -> tuple[Tokenizer | None, str | None, list[int]]:
    """The tokenizer, the document separator, and the ids of the other tokens that end a generation."""
    name, end_ids = pretrained.name, _end_ids(pretrained)
    path = pretrained.file(TOKENIZER)
    files = [file for each in (_FILES if path else _FILES + _OLDER_FILES) if (file := pretrained.file(each))]
    if path is None and not any(file.name in _OLDER_FILES for file in files):
        warn(f"{name} has no {TOKENIZER}, so the model can be trained but cannot evaluate or generate text")
        return None, eos_token, end_ids
    plain = load_tokenizer(path) if path else None  # refuses a damaged file
    theirs = _as_transformers_reads(name, files)
    # The model was trained with the file's pipeline, which transformers' classes may replace with their own.
    tokenizer = Tokenizer.from_file(str(path)) if path else Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    tokenizer.no_padding()
    for number, token in sorted(theirs.added_tokens_decoder.items()):
        # A special token that has an id already would change nothing but the tokenizer's hash.
        if number < vocab_size and not (token.special and tokenizer.token_to_id(token.content) is not None):
            tokenizer.add_tokens([token])
    listed = read_json(file).get("added_tokens_decoder", {}) if (file := pretrained.file(_SETTINGS)) else {}
    for number, token in listed.items():
        if int(number) < vocab_size and (found := tokenizer.token_to_id(token["content"])) != int(number):
            warn(f"{name}: added_tokens_decoder gives {token['content']} the id {number}, but it gets {found}")

    if added := theirs.convert_ids_to_tokens(theirs.encode("")) or tokenizer.encode("").tokens:
        warn(f"{name}'s tokenizer adds {' '.join(added)} to each text; Looped adds nothing, so scores may differ")
    if plain and plain.encode(_SAMPLE).ids != theirs.encode(_SAMPLE, add_special_tokens=False):
        settings = f"tokenizer_class, add_prefix_space or legacy in {_SETTINGS}"
        warn(f"{name}: {settings} make transformers split text otherwise than {TOKENIZER}, which Looped follows")
    eos_token = eos_token or theirs.eos_token or next(filter(None, map(tokenizer.id_to_token, end_ids)), None)
    if eos_token is None:
        raise UserError(f"{name}: names no end-of-text token; give one with --eos-token")
    if theirs.chat_template:
        special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        warn(f"{name}: the chat template is left out, since Looped reads special tokens ({some_of(special)}) as text")
    return tokenizer, eos_token, [each for each in end_ids if each != tokenizer.token_to_id(eos_token)]


def _as_transformers_reads(name: str, files: list[Path]) -> Any:
    """Load the tokenizer from copies of just these files, so that none of the checkpoint's code can run."""
    from transformers import AutoTokenizer

    with TemporaryDirectory() as folder:
        for file in files:
            shutil.copyfile(file, Path(folder, file.name))
        settings = read_json(path) if (path := Path(folder, _SETTINGS)).is_file() else {}
        if settings.pop("auto_map", None):
            warn(f"{name}: the tokenizer's own code (auto_map in {_SETTINGS}) is not run")
            settings.pop("tokenizer_class", None)
        write_json(path, {"tokenizer_class": "PreTrainedTokenizerFast"} | settings)
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (ValueError, TypeError, KeyError, OSError, ImportError) as error:
            raise UserError(f"{name}: transformers cannot read its tokenizer ({str(error).splitlines()[0]})") from error


def _end_ids(pretrained: Pretrained) -> list[int]:
    generation = read_json(path) if (path := pretrained.file("generation_config.json")) else {}
    harmless = ("_", "transformers_version", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache")
    if ignored := sorted(key for key, value in generation.items() if value and not key.startswith(harmless)):
        warn(f"{pretrained.name}: generation_config.json's {', '.join(ignored)}: left out; Looped is greedy by default")
    ids = generation.get("eos_token_id", pretrained.settings.get("eos_token_id"))
    return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]
