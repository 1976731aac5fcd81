"""A multiple-choice task as text."""

from dataclasses import dataclass

from looped_common.files import sha256_json


@dataclass(frozen=True)
class Item:
    pairs: list[tuple[str, str]]  # a context and a continuation for each choice
    lengths: list[int]  # what acc_norm divides by: each choice's characters
    golds: list[int]  # the right choices; none if the label names no choice
    difficulty: int | None = None


@dataclass(frozen=True)
class Task:
    name: str
    items: list[Item]
    partial: bool  # a limit, a short file or too few BBH subtasks left items out
    headline: str
    answer_is_fixed: bool  # the definition puts the right choice in one place, as SciQ's does
    sha256: str  # of the whole split's rows

    def prompt_hash(self) -> str:
        """Of the items as worded, since two task files can make different questions of the same rows."""
        return sha256_json([[item.pairs, item.lengths, item.golds] for item in self.items])
