"""Log-probabilities at many loop counts. Only one state is alive at a time, however many counts there are."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.devices import Precision, autocast, chunk_rows, expect_changing_shapes
from pipeline.evaluate.queries import Tree, in_batches
from pipeline.evaluate.work import PIECE_TOKENS, ByLoops
from pipeline.heldout import loss_by_depth
from pipeline.model import Context, LoopedLM

_CPU_BATCH_TOKENS = 1024


class Scorer:
    def __init__(self, model: LoopedLM, precision: Precision = "auto", batch_tokens: int | None = None) -> None:
        self.model, self.precision = model, precision
        self.device = model.embed_tokens.weight.device
        self.chosen_batch_tokens = batch_tokens
        self.batch_tokens = batch_tokens or (PIECE_TOKENS if self.device.type == "cuda" else _CPU_BATCH_TOKENS)
        expect_changing_shapes()

    def sequence_losses(self, sequences: Tensor, loop_counts: Sequence[int]) -> ByLoops:
        """[sequences, 2] at each loop count: the mean loss, and the mean norm of the state."""
        parts: dict[int, list[Tensor]] = {loops: [] for loops in loop_counts}
        for batch in sequences.to(self.device).split(max(self.batch_tokens // sequences.shape[1], 1)):
            for result in loss_by_depth(self.model, batch, loop_counts, self.precision):
                parts[result.loops].append(torch.stack((result.loss, result.state_norm.double()), dim=1))
        return {loops: torch.cat(values).cpu().numpy() for loops, values in parts.items()}

    def logprobs(self, trees: Sequence[Tree], loop_counts: Sequence[int], greedy: bool = False) -> ByLoops:
        """One log-probability for each of the trees' queries, in order, at each loop count.

        With `greedy`, [queries, 2]: beside it, how many of the query's tokens were not the likeliest.
        """
        batches = in_batches(trees, self.batch_tokens, padding=self.batch_tokens // 32)
        parts = [self._score_batch(batch, loop_counts, greedy) for batch in batches]
        return {loops: np.concatenate([part[loops] for part in parts]) for loops in loop_counts}

    @torch.no_grad()
    def _score_batch(self, trees: Sequence[Tree], loop_counts: Sequence[int], greedy: bool) -> ByLoops:
        input_ids, context = _rows(trees, self.device)
        targets = _Targets(
            trees, input_ids.shape[1], chunk_rows(self.model.config.vocab_size, self.device), self.device
        )
        # Made once: small tensors kept between one count's logits and the next's would stop a CPU reusing that memory.
        results = torch.empty(len(loop_counts), 1 + greedy, len(targets), device=self.device)
        with autocast(self.precision, self.device):
            for state in self.model.sweep(input_ids, loop_counts, context):
                targets.measure(self.model, self.model.read_out(state), out=results[loop_counts.index(state.loop)])
        # Copied only now, so that a GPU is not made to wait at every loop count.
        return dict(zip(loop_counts, map(targets.sum_by_query, results.cpu().numpy()), strict=True))


def _rows(trees: Sequence[Tree], device: torch.device) -> tuple[Tensor, Context]:
    """Token ids, and a context in which each node has its own sequence's position and sees only its ancestors."""
    width = max(map(len, trees))
    columns = np.zeros((3, len(trees), width), dtype=np.int64)
    # Padding sees itself, because a row with nothing to see gives NaN in some kernels.
    columns[2] = np.arange(1, width + 1)
    for row, tree in enumerate(trees):
        columns[:, row, : len(tree)] = tree.tokens, tree.positions, tree.ends
    input_ids, positions, ends = torch.from_numpy(columns).to(device)
    if all(tree.positions[-1] == len(tree) - 1 for tree in trees):
        return input_ids, Context()  # nothing branches, so the faster causal kernel serves
    nodes = torch.arange(width, device=device)
    mask = (nodes <= nodes[:, None]) & (nodes[:, None] < ends[:, None, None, :])
    return input_ids, Context(positions=positions, mask=mask)


class _Targets:
    """The tokens that a batch scores. A node's logits are computed once, however many choices branch from it."""

    def __init__(self, trees: Sequence[Tree], width: int, chunk: int, device: torch.device) -> None:
        queries = [query for tree in trees for query in tree.queries]
        tokens = np.array([token for query in queries for token in query.tokens[-query.scored :]])
        nodes = [row * width + node for row, tree in enumerate(trees) for path in tree.predictors for node in path]
        distinct, rows = np.unique(nodes, return_inverse=True)
        order = np.argsort(rows, kind="stable")
        self._owners = np.repeat(np.arange(len(queries)), [query.scored for query in queries])[order]
        self._sizes = sizes = np.bincount(rows // chunk).tolist()
        self._chunks = list(
            zip(
                torch.from_numpy(distinct).to(device).split(chunk),
                torch.from_numpy(rows[order] % chunk).to(device).split(sizes),
                torch.from_numpy(tokens[order]).to(device).split(sizes),
                strict=True,
            )
        )

    def __len__(self) -> int:
        return len(self._owners)

    def measure(self, model: LoopedLM, hidden: Tensor, out: Tensor) -> None:
        """Each token's log-probability in `out[0]`; in `out[1]`, if there is one, whether another was likelier."""
        states = hidden.flatten(0, 1)
        for (nodes, rows, tokens), part in zip(self._chunks, out.split(self._sizes, dim=1), strict=True):
            logits = model.lm_head(states[nodes])
            part[0] = logits.float().log_softmax(-1)[rows, tokens]
            if len(part) > 1:
                part[1] = logits.argmax(-1)[rows] != tokens

    def sum_by_query(self, measured: np.ndarray) -> np.ndarray:
        sums = [np.bincount(self._owners, weights=row) for row in measured]
        return sums[0] if len(sums) == 1 else np.stack(sums, axis=1)
