"""Packed samples as text, to check by eye what a model will read and what it must predict."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.text import Text

from data_prep.chat import any_of
from data_prep.manifest import IGNORE
from data_prep.reader import ShardReader
from data_prep.tokenizer import special_tokens
from data_prep.vocabulary import Vocabulary
from looped_common.errors import UserError

LEGEND = r"⟦targets⟧  ⟦→a target that is not the next token⟧  \ before text that only spells a special token"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CONTEXT = 4  # tokens, which hold the longest character


def show_samples(folder: Path, split: str, start: int, count: int) -> Iterator[Text]:
    """A heading for each sample, and then each of its documents."""
    reader, decoder = ShardReader(folder, split), _Decoder(Vocabulary.open(folder))
    if start >= len(reader):
        raise UserError(f"{folder}: its {split} split has {len(reader):,} samples, so there is none at {start:,}")
    for index in range(start, min(start + count, len(reader))):
        inputs, labels, documents = (each[0] for each in reader.samples([index]))
        counts = f"{len(inputs):,} tokens, {np.count_nonzero(labels != IGNORE):,} targets"
        yield Text(f"═══ {split} sample {index:,} of {len(reader):,}: {counts} ═══", "bold")
        # Plain text predicts across the ends of its documents, so look at the whole sample.
        is_next = np.append(labels[:-1] == inputs[1:], False)
        if reader.manifest.has_labels:
            is_next[:-1] &= documents[:-1] == documents[1:]
        is_target, other_labels = np.append(False, is_next[:-1]), np.where(is_next, IGNORE, labels)
        for number in np.unique(documents):
            own = documents == number
            if reader.manifest.has_labels and (labels[own] == IGNORE).all():
                yield Text(f"─── padding: {own.sum():,} tokens ───", "dim")
            else:
                yield Text(f"─── document {number + 1} ───", "dim")
                yield decoder.document(inputs[own].tolist(), is_target[own].tolist(), other_labels[own].tolist())


class _Decoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer, special = vocabulary.tokenizer, special_tokens(vocabulary.tokenizer)
        self._special_ids, self._ambiguous = (
            set(map(self._tokenizer.token_to_id, special)),
            any_of([*special, "⟦", "⟧"]),
        )

    def document(self, ids: list[int], is_target: list[bool], other_labels: list[int]) -> Text:
        text, stretches = Text(), np.cumsum([0, *(label != IGNORE for label in other_labels)])
        for (marked, _), group in itertools.groupby(range(len(ids)), lambda at: (is_target[at], stretches[at])):
            places = list(group)
            words = self._text(ids, places)
            text.append(f"⟦{words}⟧" if marked else words, "green" if marked else None)
            if (label := other_labels[places[-1]]) != IGNORE:
                text.append(f"⟦→{self._text([label], [0])}⟧", "green")
        return text

    def _text(self, ids: list[int], places: list[int]) -> str:
        pieces = []
        for is_special, group in itertools.groupby(places, lambda at: ids[at] in self._special_ids):
            first, *rest = group
            # Decode after the tokens before, since a decoder may drop the space that starts a text.
            lead, stop = max(first - _CONTEXT, 0), first + len(rest) + 1
            before, whole = (self._tokenizer.decode(ids[lead:end], skip_special_tokens=False) for end in (first, stop))
            piece = whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode(ids[first:stop], False)
            pieces.append(piece if is_special else self._ambiguous.sub(r"\\\g<0>", piece))
        return _CONTROL.sub(lambda found: ascii(found[0]).strip("'"), "".join(pieces))
