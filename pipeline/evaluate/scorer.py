"""Log-probabilities at many loop counts. Only one state is alive at a time, however many counts there are."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.evaluate.queries import Tree, grow_trees, in_batches
from pipeline.evaluate.work import UNIT_TOKENS, ByDepth
from pipeline.generate.decoder import Decoder, MaskRows
from pipeline.inference.batches import MicroBatch
from pipeline.inference.depths import Depth, ReadOut, Stepwise, counts_loops, in_passes, read_outs
from pipeline.inference.heldout import HeldOut, log_probabilities, losses_of
from pipeline.model import Context, LoopedLM
from pipeline.model.cost import as_run
from pipeline.runtime.devices import Precision, autocast, chunk_rows, expect_changing_shapes, resolve_precision

_CPU_BATCH_TOKENS = 1024
_CPU_CACHE_BYTES = 2**31
_STEPWISE_ROWS = 512


class Scorer:
    def __init__(self, model: LoopedLM, precision: Precision = "auto", batch_tokens: int | None = None) -> None:
        self.model, self.precision = model, precision
        self.device = model.embed_tokens.weight.device
        self.chosen_batch_tokens = batch_tokens
        self.batch_tokens = batch_tokens or (UNIT_TOKENS if self.device.type == "cuda" else _CPU_BATCH_TOKENS)
        expect_changing_shapes()

    def rows_in_cache(self, depths: Sequence[Depth], length: int) -> int:
        """The most rows whose cache, which serves all of `depths`, fits in a third of a GPU's memory."""
        config, device, layout = self.model.config, self.device, as_run(self.model.config)
        if isinstance(depth := depths[0], Stepwise):
            blocks = layout.cached_depth(depth.loops, depth.kv_budget)
        else:
            counts = [depth for depth in depths if isinstance(depth, int)] or range(1, layout.loops + 1)
            blocks = layout.executed_depth(max(counts)) + (len(counts) - 1) * layout.coda
        width = 2 if resolve_precision(self.precision, device) == "bf16" else 4
        room = torch.cuda.get_device_properties(device).total_memory // 3 if device.type == "cuda" else _CPU_CACHE_BYTES
        in_a_token = 2 * blocks * config.num_key_value_heads * config.head_dim * width + 16 * config.hidden_size
        positions = room // in_a_token
        return max(min(positions, self.chosen_batch_tokens or positions) // length, 1)

    @torch.no_grad()
    def sequence_losses(self, heldout: HeldOut, sequences: range, depths: Sequence[Depth]) -> ByDepth:
        """[sequences, 2] at each depth: the mean loss, and the state's mean norm or, at an exit, the mean loops."""
        parts: dict[Depth, list[Tensor]] = {depth: [] for depth in depths}
        for together in in_passes(depths):
            size = max(self.batch_tokens // heldout.seq_len, 1)
            size = self.rows_in_cache(together, heldout.seq_len) if isinstance(together[0], Stepwise) else size
            for start in range(0, len(sequences), size):
                batch = heldout.batch(sequences[start : start + size], self.device)
                with autocast(self.precision, self.device):
                    found = self._read_outs(batch.inputs, together, batch.context(), _within_documents(batch))
                    for depth, hidden, state, loops in found:
                        norms = state.norm(dim=-1)
                        beside = batch.mean_over_tokens(norms) if loops is None else batch.mean_over_targets(loops)
                        parts[depth].append(torch.stack((losses_of(self.model, hidden, batch), beside.double()), dim=1))
        return dict(zip(parts, torch.stack([torch.cat(own) for own in parts.values()]).cpu().numpy(), strict=True))

    def logprobs(self, trees: Sequence[Tree], depths: Sequence[Depth], greedy: bool = False) -> ByDepth:
        """One log-probability for each of the trees' queries, in order, at each depth.

        `greedy` adds a column: how many of the query's tokens were not the likeliest. An exit adds a last one: the
        loops that those tokens took.
        """
        found: ByDepth = {}
        for together in in_passes(depths):
            if isinstance(together[0], Stepwise):
                found[together[0]] = self._stepwise_logprobs(trees, together[0], greedy)
                continue
            batches = in_batches(trees, self.batch_tokens, self.batch_tokens // 32)
            parts = [self._score_batch(batch, together, greedy) for batch in batches]
            found |= {depth: np.concatenate([part[depth] for part in parts]) for depth in together}
        return found

    def _stepwise_logprobs(self, trees: Sequence[Tree], depth: Stepwise, greedy: bool) -> np.ndarray:
        """Each pass takes one token a row, so large trees are cut into many rows."""
        queries = [query for tree in trees for query in tree.queries]
        rows = grow_trees(queries, sum(map(len, trees)) // _STEPWISE_ROWS)
        tokens = self.rows_in_cache([depth], len(rows[0])) * len(rows[0])
        batches = in_batches(rows, tokens, min(tokens, sum(map(len, rows))) // 4)
        scores = np.concatenate([self._score_batch(batch, [depth], greedy)[depth] for batch in batches])
        places = {query: at for at, query in enumerate(query for row in rows for query in row.queries)}
        return scores[[places[query] for query in queries]]

    def _read_outs(
        self, input_ids: Tensor, depths: Sequence[Depth], context: Context, mask: MaskRows | None
    ) -> Iterator[ReadOut]:
        """`mask` is the context's, a row at a time."""
        if isinstance(depths[0], Stepwise):
            yield Decoder.new(self.model, depths[0], *input_ids.shape).walk(input_ids, context.positions, mask)
        else:
            yield from read_outs(self.model, input_ids, depths, context)

    @torch.no_grad()
    def _score_batch(self, trees: Sequence[Tree], depths: Sequence[Depth], greedy: bool) -> ByDepth:
        input_ids, context, mask = _rows(trees, self.device, whole_mask=not isinstance(depths[0], Stepwise))
        targets = _Targets(
            trees, input_ids.shape[1], chunk_rows(self.model.config.vocab_size, self.device), self.device
        )
        # Allocate once: small tensors kept between one count's logits and the next's would fragment a CPU's memory.
        sizes = [1 + greedy + counts_loops(depth) for depth in depths]
        results = torch.empty(sum(sizes), len(targets), device=self.device)
        places = dict(zip(depths, results.split(sizes), strict=True))
        with autocast(self.precision, self.device):
            for each in self._read_outs(input_ids, depths, context, mask):
                targets.measure(self.model, each, greedy, out=places[each.depth])
        # Copy only now, so that a GPU does not have to synchronise at every loop count.
        measured = zip(depths, results.cpu().split(sizes), strict=True)
        return {depth: targets.sum_by_query(rows.numpy()) for depth, rows in measured}


def _within_documents(batch: MicroBatch) -> MaskRows | None:
    documents = batch.documents
    return None if documents is None else lambda at: documents[:, : at + 1] == documents[:, at, None]


def _rows(trees: Sequence[Tree], device: torch.device, whole_mask: bool) -> tuple[Tensor, Context, MaskRows | None]:
    """Token ids, and a context in which each node has its own sequence's position and sees only its ancestors."""
    width = max(map(len, trees))
    columns = np.zeros((3, len(trees), width), dtype=np.int64)
    # Padding attends to itself, because a fully masked row gives NaN in some kernels.
    columns[2] = np.arange(1, width + 1)
    for row, tree in enumerate(trees):
        columns[:, row, : len(tree)] = tree.tokens, tree.positions, tree.ends
    input_ids, positions, ends = torch.from_numpy(columns).to(device)
    if all(tree.positions[-1] == len(tree) - 1 for tree in trees):
        return input_ids, Context(), None  # nothing branches, so the faster causal kernel serves
    nodes = torch.arange(width, device=device)
    mask = (nodes <= nodes[:, None]) & (nodes[:, None] < ends[:, None, None, :]) if whole_mask else None
    return input_ids, Context(positions=positions, mask=mask), lambda at: at < ends[:, : at + 1]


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

    def measure(self, model: LoopedLM, read_out: ReadOut, greedy: bool, out: Tensor) -> None:
        """A row of `out` for each of: a token's log-probability, whether another was likelier, and its loops."""
        states = read_out.hidden.flatten(0, 1)
        for (nodes, rows, tokens), part in zip(self._chunks, out.split(self._sizes, dim=1), strict=True):
            logprobs = log_probabilities(model, states[nodes])
            part[0] = logprobs[rows, tokens]
            if greedy:
                part[1] = logprobs.argmax(-1)[rows] != tokens
            if read_out.loops is not None:
                part[-1] = read_out.loops.flatten()[nodes[rows]]

    def sum_by_query(self, measured: np.ndarray) -> np.ndarray:
        sums = [np.bincount(self._owners, weights=row) for row in measured]
        return sums[0] if len(sums) == 1 else np.stack(sums, axis=1)
