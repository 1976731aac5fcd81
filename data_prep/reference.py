"""The ids that `tokenizers` gives, which are the right ones by definition, in bounded memory.

The library needs about 150 bytes for each byte of a text, so a long document goes through it in stretches.
"""

import itertools
import re
from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer

_STRETCH = 1 << 18  # characters
_CONTEXT = 1024
_WORD_END = re.compile(r"(?<=\w)(?=[^\w'’])|(?<=\n)(?=\S)|(?<=\S)(?= \S)")
_TRIES = 32


def reference_ids(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """`tokenizer.encode(text).ids`."""
    if len(text) <= _STRETCH:
        return _encode(tokenizer, text)
    stretches = []
    for start, stop in itertools.pairwise([0, *_cuts(tokenizer, text), len(text)]):
        # Led in by what precedes it, so that whatever a tokenizer does at the start of a text happens only once.
        lead = text[max(start - _CONTEXT, 0) : start]
        stretches.append(_encode(tokenizer, lead + text[start:stop])[len(_encode(tokenizer, lead)) :])
    return np.concatenate(stretches)


def _cuts(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Ends of words, a stretch apart, at which this tokenizer is seen to break whatever comes after."""
    for mark in range(_STRETCH, len(text), _STRETCH):
        for found in itertools.islice(_WORD_END.finditer(text, mark, mark + _STRETCH - _CONTEXT), _TRIES):
            cut = found.start()
            before = _encode(tokenizer, text[cut - _CONTEXT : cut])
            around = _encode(tokenizer, text[cut - _CONTEXT : cut + _CONTEXT])
            if np.array_equal(before, around[: len(before)]):
                yield cut
                break


def _encode(tokenizer: Tokenizer, text: str) -> np.ndarray:
    # The batch method is the only one that skips character offsets.
    return np.array(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.uint32)
