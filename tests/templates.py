"""Chat templates in the shapes that the field uses, and tokenizers to go with them."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

EOS, BOS = "<|endoftext|>", "<s>"
SPECIAL = [EOS, BOS, "<|open|>", "<|close|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|call|>"]


def _each(body, prompt, before=""):
    return (
        before
        + "{% for m in messages %}"
        + body
        + "{% endfor %}{% if add_generation_prompt %}"
        + prompt
        + "{% endif %}"
    )


_OPEN, _CLOSE = "{{ '<|open|>' + m.role + '\\n' }}", "{{ '<|close|>\\n' }}"
_PROMPT = "{{ '<|open|>assistant\\n' }}"
_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}{{ '<|open|>tools\\n' }}{{ tools | tojson }}" + _CLOSE + "{% endif %}"
_LAST_QUESTION = (
    "{% set last = namespace(at=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.at = loop.index0 %}{% endif %}{% endfor %}"
)
_REASONING = (
    "{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.index0 > last.at %}"
    "<think>{{ parts[0].split('<think>')[-1] if parts | length > 1 else '' }}</think>{% endif %}"
    "{{ parts[-1] if m.role == 'assistant' else m.content }}"
)
TEMPLATES = {
    "chatml": _each(_OPEN + "{{ m.content }}" + _CALLS + _CLOSE, _PROMPT, _TOOLS),
    # Like Llama 3's, with marks that leave out the token that ends the turn.
    "marked": _each(
        _OPEN + "{% generation %}{{ m.content | trim }}{% endgeneration %}<|close|>", _PROMPT, "{{ bos_token }}"
    ),
    # Like Qwen3's: only the answers to the last question keep their reasoning.
    "thinking": _each(_OPEN + _REASONING + _CALLS + _CLOSE, _PROMPT, _LAST_QUESTION),
    "prompted to think": _each(_OPEN + _REASONING + _CLOSE, _PROMPT + "<think>", _LAST_QUESTION),
    # Like GLM's: the next role's tag ends a turn.
    "tags": _each("<|{{ m.role }}|>{{ '\\n' + m.content }}" + _CALLS, "<|assistant|>"),
    "lines": _each("{{ m.role | capitalize }}: {{ m.content + '\\n' }}", "Assistant:"),
    # Like Mistral's: no generation prompt, and the system prompt moves to the question that ends the conversation.
    "moving": _each(
        "{% if m.role == 'user' %}[Q] {% if loop.last %}{{ messages[0].content }}: {% endif %}{{ m.content }} [A]"
        "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}",
        "",
    ),
    # Like Phi-3's: one more token closes the whole conversation.
    "closed": _each("<|{{ m.role }}|>{{ m.content }}<|close|>", "<|assistant|>{% else %}{{ eos_token }}"),
    # Like gpt-oss's: a call, the last answer and an earlier answer each end with a token of their own.
    "three ends": _each(
        _OPEN + "{{ m.content }}" + _CALLS + "{% if m.tool_calls %}<|call|>"
        "{% elif m.role == 'assistant' and loop.last %}{{ eos_token }}{% else %}<|close|>{% endif %}",
        _PROMPT,
    ),
    # Like Gemma 4's: a tool's result stands inside the assistant's turn.
    "inline": _each(
        "{% if m.role == 'tool' %}{{ m.content }};{% else %}"
        "{% if loop.first or loop.previtem.role != 'tool' %}" + _OPEN + "{% endif %}"
        "{{ m.content }}" + _CALLS + "{{ '<|tool|>' if m.tool_calls else '<|close|>' }}{% endif %}",
        "{% if messages[-1].role != 'tool' %}" + _PROMPT + "{% endif %}",
    ),
    "no prompt": _each(_OPEN + "{{ m.content }}" + _CLOSE, ""),
}


def byte_level():
    """A token for each byte, and a few that straddle the places where answers start and end."""
    merges = [("Ġ", "4"), ("Ċ", "Ċ"), (".", "Ċ")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(legacy):
    """It puts a space before a text and, if `legacy`, after each special token too."""
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "4", "▁4"]
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "4")], unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def write_tokenizer(folder, template, tokenizer=None, special=SPECIAL, adds_bos=False, **settings):
    tokenizer = tokenizer or byte_level()
    tokenizer.add_special_tokens(
        [AddedToken(each, normalized=False) if isinstance(each, str) else each for each in special]
    )
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", None, [(BOS, tokenizer.token_to_id(BOS))])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS, "bos_token": BOS}
    config |= {"chat_template": TEMPLATES.get(template, template) if isinstance(template, str) else template} | settings
    (folder / "tokenizer_config.json").write_text(
        json.dumps({key: each for key, each in config.items() if each is not None})
    )
    return folder


def turns(*texts, system=None):
    """The user and the assistant in turn."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]
