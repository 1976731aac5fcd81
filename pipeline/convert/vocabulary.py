"""A vocabulary from a transformers checkpoint's files, and back into such files."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, processors

from data_prep import Vocabulary
from data_prep.chat import ChatError
from data_prep.pretrained_vocabulary import (
    CHAT_TEMPLATE,
    GENERATION,
    OLDER_FILES,
    SAMPLE,
    SETTINGS,
    read_vocabulary,
    with_separator,
)
from looped_common.errors import UserError
from looped_common.files import read_json, write_json, write_text
from looped_common.progress import warn
from pipeline.convert.pretrained import Pretrained
from pipeline.model.folder import TOKENIZER


def import_vocabulary(pretrained: Pretrained, size: int, eos_token: str | None, bos: bool) -> Vocabulary | None:
    """None if the checkpoint has no tokenizer. Without `bos`, no text gets a start token."""
    name, generation = pretrained.name, read_json(path) if (path := pretrained.file(GENERATION)) else {}
    harmless = ("_", "transformers_version", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache")
    if ignored := sorted(key for key, value in generation.items() if value and not key.startswith(harmless)):
        warn(f"{name}: {GENERATION}'s {', '.join(ignored)}: left out; Looped is greedy by default")
    if not any(map(pretrained.file, (TOKENIZER, *OLDER_FILES))):
        warn(f"{name} has no {TOKENIZER}, so the model can be trained but cannot evaluate or generate text")
        return None
    found = read_vocabulary(name, pretrained.file, size)
    if not (eos_token := eos_token or next(iter(found.end_tokens), None)):
        raise UserError(f"{name}: names no end-of-text token; give one with --eos-token")
    ends = list(dict.fromkeys([eos_token, *found.end_tokens]))
    found = with_separator(found.with_conventions(end_tokens=ends), eos_token).with_turn_ends()
    return found if bos else found.with_conventions(starts_with_bos=False)


def token_settings(vocabulary: Vocabulary | None) -> dict[str, Any]:
    """The ids that config.json and generation_config.json both name."""
    ends = vocabulary.end_ids if vocabulary else []
    return {
        "bos_token_id": vocabulary and vocabulary.bos_id,
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }


def export_vocabulary(folder: Path, vocabulary: Vocabulary, context_length: int) -> None:
    tokenizer, chat = Tokenizer.from_str(vocabulary.tokenizer.to_str()), vocabulary.conventions.chat
    bos_token = vocabulary.conventions.bos_token
    if vocabulary.start_ids:
        start = {"id": "start", "ids": vocabulary.start_ids, "tokens": [bos_token]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", "start $A start:1 $B:1", [start])
    tokenizer.save(str(folder / TOKENIZER))
    settings: dict[str, Any] = {
        # The generic class takes tokenizer.json as it is, where Llama's or Qwen's would impose their own pipeline.
        "tokenizer_class": "PreTrainedTokenizerFast",
        **({"bos_token": bos_token} if bos_token else {}),
        "eos_token": vocabulary.eos_token,
        "pad_token": vocabulary.eos_token,
        **(chat.tokens if chat else {}),
        "padding_side": "left",
        "split_special_tokens": False,  # templates, and trainers that end a text, spell out special tokens
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context_length,
    }
    if chat and isinstance(chat.template, str):
        write_text(folder / CHAT_TEMPLATE, chat.template)
    elif chat and isinstance(chat.template, dict):
        settings["chat_template"] = [{"name": name, "template": text} for name, text in chat.template.items()]
    write_json(folder / SETTINGS, settings)


def check_exported_vocabulary(folder: Path, vocabulary: Vocabulary) -> None:
    from transformers import AutoTokenizer

    exported, chat = AutoTokenizer.from_pretrained(folder, trust_remote_code=True), vocabulary.conventions.chat
    is_same = [exported(SAMPLE, verbose=False).input_ids] == vocabulary.encode([SAMPLE])
    if chat and "strftime_now" not in str(chat.template):  # transformers takes today's date
        messages = [{"role": "user", "content": SAMPLE}]
        with suppress(ChatError):  # a template may need more, such as a system prompt
            ours = vocabulary.chat.ids([vocabulary.chat.prompt(messages)])
            is_same &= [exported.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)] == ours
    if not is_same:
        raise UserError("transformers tokenizes differently with the exported tokenizer, so nothing was written")
