"""From a row of a data file to a document: plain text as it is, and any other kind as JSON in one layout."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from data_prep.manifest import IGNORE
from data_prep.recipe import Reading

Message = dict[str, Any]

_TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_CONVERSATION_COLUMNS = ("tools", "chat_template_kwargs", "system")
# These columns are read too, where a row has them.
_OPTIONAL_COLUMNS = {
    "text": (),
    "answers": _CONVERSATION_COLUMNS,
    "messages": _CONVERSATION_COLUMNS,
    "ids": ("labels", "attention_mask", *_TARGET_MASKS),
}
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"ai": "assistant"} | {role: role for role in ("system", "user", "assistant", "tool")}
_SHAREGPT_TOOL_ROLES = ("observation", "function_response")


def choose_columns(columns: Iterable[str], reading: Reading) -> dict[str, str]:
    """The file's name for each column to read. It may differ in case or spacing. Raises LookupError."""
    names, chosen = list(columns), {}
    for key, wanted in reading.columns.items():
        near = [name for name in names if name == wanted]
        near = near or [name for name in names if name.strip().lower() == wanted.strip().lower()]
        if names.count(wanted) > 1:
            raise LookupError(f"has {len(near)} columns named '{wanted}'; keep one")
        if len(near) != 1:
            found = ", ".join(repr(name[:40]) for name in names[:30]) or "none"
            raise LookupError(f"no column '{wanted}' (columns found: {found}); choose one with {key}=NAME")
        chosen[wanted] = near[0]
    others = {name.strip().lower(): name for name in names if name not in chosen.values()}
    return chosen | {name: others[name] for name in _OPTIONAL_COLUMNS[reading.kind] if name in others}


def as_document(row: Mapping[str, Any], reading: Reading) -> str | None:
    """`row` has the columns that `choose_columns` chose. None if it is empty. Raises ValueError.

    A prompt with its answer becomes a list of two texts, and ids a list of numbers, or `ids` and `is_target`. A
    conversation becomes a list of messages, or `messages` and the template's `variables`.
    """
    if reading.kind == "text":
        return _text(row, reading.text_column)
    document: Any
    if reading.ids_column:
        document = _ids(row, reading.ids_column, reading.labels_column or "labels")
    elif reading.messages_column:
        document = _conversation(row, [], _messages(row[reading.messages_column], reading.messages_column))
    else:
        document = _prompt_and_answer(row, str(reading.prompt_column), reading.text_column)
    return json.dumps(document, ensure_ascii=False, default=str) if document else None


def is_conversation(document: Any) -> bool:
    """Of a parsed document that is not plain text."""
    return "messages" in document if isinstance(document, dict) else bool(document) and isinstance(document[0], dict)


def _text(row: Mapping[str, Any], column: str) -> str | None:
    if not isinstance(value := row[column], str | None):
        raise _type_error(column, value, "a string")
    return value


def _type_error(column: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"'{column}' holds {json.dumps(value, default=str)[:40]}, which is not {expected}")


def _parsed(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON or, if pandas wrote it, as Python or as a NumPy array."""
    for parse in (json.loads, ast.literal_eval, _parse_array) if isinstance(value, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip() or "null")
    return value


def _parse_array(text: str) -> Any:
    return ast.literal_eval(text.replace("}\n {", "}, {"))  # NumPy puts a line break where a list has a comma


# Ready-made ids


def _ids(row: Mapping[str, Any], column: str, labels_column: str) -> list[int] | dict[str, Any]:
    ids = _parsed(row[column]) or []
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        raise _type_error(column, ids, "a list of token ids")

    def by_token(name: str) -> list[Any] | None:
        values = _parsed(row.get(name))
        if isinstance(values, list) and len(values) != len(ids):
            raise ValueError(f"'{name}' has {len(values)} entries and '{column}' {len(ids)}; give one for each token")
        return values if isinstance(values, list) else None  # a data set for classification has one label a row

    masks = [mask for name in _TARGET_MASKS if (mask := by_token(name))]
    is_real = by_token("attention_mask")
    kept = [at for at, real in enumerate(is_real) if real] if is_real else range(len(ids))
    if labels := by_token(labels_column):
        if any(labels[at] not in (ids[at], IGNORE) for at in kept):
            advice = "do not shift them, or set labels_column=none to ignore them"
            raise ValueError(f"'{labels_column}' must repeat each id in its place or be {IGNORE}; {advice}")
        masks.append([label != IGNORE for label in labels])
    ids = [ids[at] for at in kept] if is_real else ids
    is_target = [int(all(mask[at] for mask in masks)) for at in kept] if masks else []
    return ids if all(is_target[1:]) else {"ids": ids, "is_target": is_target}


# Conversations


def _prompt_and_answer(row: Mapping[str, Any], prompt_column: str, answer_column: str) -> Any:
    def as_list(value: Any) -> Any:
        """A list of messages, if `value` is one or a table's cell that spells one."""
        if not isinstance(value, str):
            return value
        parsed = _parsed(value) if value.startswith("[{") else None
        return parsed if isinstance(parsed, list) and all(map(_is_message, parsed)) else value

    prompt, answer = row[prompt_column], row[answer_column]
    if isinstance(prompt, str | None) and isinstance(answer, str | None):
        if not (isinstance(as_list(prompt), list) and isinstance(as_list(answer), list)):
            return answer and [prompt, answer]
        prompt, answer = as_list(prompt), as_list(answer)
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(answer, str):
        answer = answer and [{"role": "assistant", "content": answer}]
    return _conversation(row, _messages(prompt, prompt_column), _messages(answer, answer_column))


def _conversation(row: Mapping[str, Any], given: list[Message], rest: list[Message]) -> Any:
    """No answer among the `given` messages takes a loss."""
    if not rest:
        return None
    stored = [*given, *rest]
    # A JSON file that was written from a table gives each object all its column's keys, as nulls.
    is_padded = len({tuple(each) for each in stored}) == 1 and any(None in each.values() for each in stored)
    messages = [_message(_without_nulls(each) if is_padded else each) for each in stored]
    for message in messages[: len(given)]:
        message |= {"weight": 0} if message["role"] == "assistant" else {}
    if "from" in stored[0] and row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(row, "system")})
    variables = _parsed(row.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise _type_error("chat_template_kwargs", variables, "an object")
    variables = {key: value for key, value in variables.items() if value is not None}
    if tools := _objects(row.get("tools"), "tools"):
        variables["tools"] = _without_nulls(tools, keep=() if is_padded else ("default",))
    return {"messages": messages, "variables": variables} if variables else messages


def _objects(value: Any, column: str) -> list[dict[str, Any]]:
    """A list of objects, however it is stored."""
    found = _parsed(value) or []
    if isinstance(found, dict):
        # `datasets` stores a Sequence of objects as an object of lists.
        is_transposed = all(isinstance(each, list) for each in found.values())
        columns = found.values() if is_transposed else ([each] for each in found.values())
        found = [dict(zip(found, values, strict=True)) for values in zip(*columns, strict=True)]
    objects = list(map(_parsed, found if isinstance(found, list) else [found]))
    if not all(isinstance(each, dict) for each in objects):
        raise _type_error(column, value, "a list of objects")
    return objects


def _messages(value: Any, column: str) -> list[Message]:
    with suppress(ValueError):
        if all(map(_is_message, messages := _objects(value, column))):
            return messages
    raise _type_error(column, value, 'a list of {"role": "...", "content": "..."}')


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role") or value.get("from"), str):
        return False
    return bool(value.keys() & {"content", "value", "tool_calls"}) or value.keys() <= {"role", "from", "weight"}


def _message(stored: Message) -> Message:
    """A message in transformers' layout. Its `weight` is 0 if it takes no loss."""
    message = {"content": ""} | {key: value for key, value in stored.items() if value is not None}
    if "role" not in message:
        message |= {"role": message.pop("from"), "content": message.pop("value", message["content"])}
        if message["role"] == "function_call":
            calls = [{"type": "function", "function": call} for call in _objects(message["content"], "function_call")]
            message |= {"role": "assistant", "content": "", "tool_calls": calls}
        elif message["role"] in _SHAREGPT_TOOL_ROLES:
            message["role"] = "tool"
    message["role"] = _ROLES.get(message["role"].strip().lower(), message["role"])
    message["content"] = _content(message["content"], message["role"])
    if "tool_calls" in message:
        message["tool_calls"] = _objects(message["tool_calls"], "tool_calls")
        if not message["tool_calls"]:
            del message["tool_calls"]
    if message.get("weight", 1) not in (0, 1):
        raise _type_error("weight", message["weight"], "0 or 1")
    return message


def _content(content: Any, role: str) -> Any:
    if isinstance(content, list):
        parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts) and (role != "tool" or str not in map(type, content)):
            return "".join(parts)
    if isinstance(content, str) or role == "tool":  # a tool's result may be any value
        return content
    if type(content) in (int, float):  # `datasets` reads the text "12" in a Json column as a number
        return str(content)
    raise _type_error("content", content, "a text or a list of text parts")


def _without_nulls(value: Any, keep: Iterable[str] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return [_without_nulls(item, keep) for item in value] if isinstance(value, list) else value
