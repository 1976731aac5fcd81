"""Functions that the task files name. They import nothing of Looped's, so stock lm-eval can load them."""

import ast
import re
from typing import Any


def open_world_depth_five(dataset: Any) -> Any:
    return dataset.filter(lambda doc: doc.get("config") in ("depth-5", None) and "CWA" not in str(doc.get("id")))


def kinship_question(doc: dict[str, Any]) -> str:
    """The query (A, B) asks what B is to A."""
    first, second = ast.literal_eval(doc["query"]) if isinstance(doc["query"], str) else doc["query"]
    story = re.sub(r"[\[\]]", "", doc["story"]).strip()
    return f"{story}\nQuestion: How is {second} related to {first}?\nAnswer: {second} is {first}'s"


def option_letters(doc: dict[str, Any]) -> list[str]:
    """Each item's own letters, since a subtask's items differ in how many options they have."""
    return re.findall(r"^\([A-Z]\)", doc["input"].rpartition("Options:")[2], re.MULTILINE)
