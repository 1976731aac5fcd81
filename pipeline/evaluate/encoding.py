"""Text to queries, split between context and continuation exactly as lm-evaluation-harness splits them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from looped_common.errors import UserError
from pipeline.evaluate.task import Item
from pipeline.evaluate.trees import Query

_ITEMS_AT_ONCE = 256


@dataclass(frozen=True)
class Encoded:
    queries: list[Query]  # one for each choice; `scored` is 0 where the continuation has no tokens of its own
    truncated: bool


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    eos_token: str | None
    context_length: int

    def encode(self, items: Sequence[Item]) -> Iterator[Encoded]:
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            batch = items[start : start + _ITEMS_AT_ONCE]
            texts = list({text for item in batch for pair in item.pairs for text in (pair[0].rstrip(), "".join(pair))})
            encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            ids = {text: tuple(encoding.ids) for text, encoding in zip(texts, encodings, strict=True)}
            for item in batch:
                # Trailing spaces belong to the continuation, whose tokens are the whole's beyond the context's.
                yield self._item([(ids[pair[0].rstrip()], ids["".join(pair)]) for pair in item.pairs])

    def _item(self, pairs: Sequence[tuple[tuple[int, ...], tuple[int, ...]]]) -> Encoded:
        queries, truncated = [], False
        for context, whole in pairs:
            continuation = whole[len(context) :]
            tokens = (context or self._empty_context()) + continuation
            # The last token is never read, so one more than the context length fits.
            truncated |= len(tokens) > self.context_length + 1
            queries.append(Query(tokens[-self.context_length - 1 :], min(len(continuation), self.context_length)))
        return Encoded(queries, truncated)

    def _empty_context(self) -> tuple[int, ...]:
        separator = None if self.eos_token is None else self.tokenizer.token_to_id(self.eos_token)
        if separator is None:
            raise UserError("an item has an empty context, which needs a separator; save the model with eos_token=")
        return (separator,)
