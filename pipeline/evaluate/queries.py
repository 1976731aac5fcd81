"""From text to queries, and from queries to prefix trees, so that what sequences share is computed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenizers import Tokenizer

from looped_common.errors import UserError
from looped_common.files import sha256_json

# The row length at which attention costs about as much as the rest of a block, at the families' widths.
_ATTENTION_PARITY = 2048
# Bounds the mask, which is square.
_MAX_NODES = 4096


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


class Query(NamedTuple):
    """Asks for the log-probability of the last `scored` of `tokens`."""

    tokens: tuple[int, ...]
    scored: int


@dataclass
class Tree:
    """One row of a batch. Nodes are in depth-first order, so a node's descendants directly follow it."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # one past each node's last descendant
    queries: list[Query] = field(default_factory=list)
    predictors: list[list[int]] = field(default_factory=list)  # for each query, the node before each scored token
    _path: list[int] = field(default_factory=list)  # from the root to the newest leaf

    def __len__(self) -> int:
        return len(self.tokens)

    def shared_with(self, inputs: Sequence[int]) -> int:
        for count, (node, token) in enumerate(zip(self._path, inputs, strict=False)):
            if self.tokens[node] != token:
                return count
        return min(len(self._path), len(inputs))

    def add(self, query: Query, shared: int) -> None:
        """Queries must come in the order of their inputs. The last token is only predicted, so it gets no node."""
        new = query.tokens[shared:-1]
        self._path[shared:] = range(len(self), len(self) + len(new))
        self.tokens += new
        self.positions += range(shared, shared + len(new))
        self.ends += [0] * len(new)
        for node in self._path:
            self.ends[node] = len(self)
        self.queries.append(query)
        self.predictors.append(self._path[-query.scored :])


def _cost(nodes: int) -> float:
    return nodes * (1 + nodes / _ATTENTION_PARITY)


def grow_trees(queries: Iterable[Query]) -> list[Tree]:
    """The distinct queries as trees, longest first.

    Sorting brings an item's choices together, and also items that begin alike, such as questions on one theory.
    Equal queries are scored once, so equal choices tie exactly.
    """
    trees: list[Tree] = []
    for query in sorted(set(queries), key=lambda query: (query.tokens[:-1], query)):
        inputs = query.tokens[:-1]
        tree = trees[-1] if trees else Tree()
        shared = tree.shared_with(inputs)
        joined = len(tree) + len(inputs) - shared
        if (
            not shared
            or joined > max(_MAX_NODES, 2 * len(inputs))
            or _cost(joined) > _cost(len(tree)) + _cost(len(inputs))
        ):
            tree, shared = Tree(), 0
            trees.append(tree)
        tree.add(query, shared)
    return sorted(trees, key=len, reverse=True)


def in_batches(trees: Sequence[Tree], tokens: int, padding: int) -> Iterator[list[Tree]]:
    """Runs of `trees`, given longest first, that fill at most `tokens` positions, `padding` of them in vain."""
    batch: list[Tree] = []
    wasted = 0
    for tree in trees:
        if batch:
            wasted += len(batch[0]) - len(tree)
            if (len(batch) + 1) * len(batch[0]) > tokens or wasted > padding:
                yield batch
                batch, wasted = [], 0
        batch.append(tree)
    if batch:
        yield batch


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
