"""From text to queries, and from queries to prefix trees, so that what sequences share is computed once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from data_prep import Vocabulary

# The row length at which attention costs about as much as the rest of a block, at the families' widths.
_ATTENTION_PARITY = 2048
# This bounds the size of the square attention mask.
_MAX_NODES = 4096
_PAIRS_AT_ONCE = 1024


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


def grow_trees(queries: Iterable[Query], most_nodes: int = _MAX_NODES) -> list[Tree]:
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
            or joined > max(most_nodes, 2 * len(inputs))
            or _cost(joined) > _cost(len(tree)) + _cost(len(inputs))
        ):
            tree, shared = Tree(), 0
            trees.append(tree)
        tree.add(query, shared)
    return sorted(trees, key=len, reverse=True)


def in_batches(trees: Sequence[Tree], tokens: int, padding: int) -> Iterator[list[Tree]]:
    """Batches of `trees`, given longest first, of at most `tokens` positions, with at most `padding` of them padded."""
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


@dataclass(frozen=True)
class Encoder:
    """Splits text into contexts and continuations exactly as lm-evaluation-harness does."""

    vocabulary: Vocabulary
    context_length: int
    is_chat: bool = False  # whether contexts come from the vocabulary's chat template

    def tokens(self, contexts: Sequence[str]) -> list[tuple[int, ...]]:
        if not self.is_chat:
            return list(map(tuple, self.vocabulary.encode(contexts)))
        # Unlike transformers, the harness puts BOS before a conversation whose template writes none.
        start = self.vocabulary.start_ids
        return [tuple(ids if ids[: len(start)] == start else start + ids) for ids in self.vocabulary.chat.ids(contexts)]

    def continuations(self, pairs: Sequence[tuple[str, str]]) -> Iterator[tuple[Query, bool]]:
        """Each pair's query, and whether it was truncated. `scored` is 0 if the continuation adds no token."""
        as_text = self.vocabulary.chat.as_text if self.is_chat else str
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            # Trailing spaces go to the continuation. Its tokens are those of the whole text after the context's.
            batch = [(one.rstrip(), one + as_text(other)) for one, other in pairs[start : start + _PAIRS_AT_ONCE]]
            texts = list({text for pair in batch for text in pair})
            ids = dict(zip(texts, self.tokens(texts), strict=True))
            for context, whole in batch:
                continuation = ids[whole][len(ids[context]) :]
                tokens = (ids[context] or (self.prefix,)) + continuation
                # The last token is never read, so one more than the context length fits.
                query = Query(tokens[-self.context_length - 1 :], min(len(continuation), self.context_length))
                yield query, len(query.tokens) < len(tokens)

    def windows(self, text: str, as_harness: bool) -> list[Query]:
        """Queries that score each token of `text` once, after what stood before a document in training.

        The harness scores a tokenizer's start token too, as a part of the text, after another one.
        """
        from lm_eval.utils import get_rolling_token_windows

        (tokens,), start = self.vocabulary.encode([text], start=as_harness), self.vocabulary.start_ids
        prefix = self.prefix if as_harness or start else self.vocabulary.separator
        windows = get_rolling_token_windows(tokens, prefix, self.context_length, context_len=1)
        return [Query((*inputs, targets[-1]), len(targets)) for inputs, targets in windows]

    @property
    def prefix(self) -> int:
        """What stands in for a missing context."""
        return self.vocabulary.separator if self.vocabulary.bos_id is None else self.vocabulary.bos_id
