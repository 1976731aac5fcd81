"""The scores under each way to spend less at inference: an exit gate, an exit by KL divergence, or a shared cache."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from looped_common.files import atomic_file
from pipeline.evaluate.figures import draw_budgets, draw_exits
from pipeline.evaluate.results import with_loops
from pipeline.evaluate.task_requests import Results, TaskRequests
from pipeline.evaluate.validation import Validation
from pipeline.inference.depths import Depth, Exit, Stepwise, counts_loops, within_budget
from pipeline.model import Layout
from pipeline.model.cost import Cost
from pipeline.runtime import scores as files
from pipeline.runtime.scores import ExitScore, Score, StepwiseScore, write_scores

FILES = (
    *(files.EXIT_SCORES, files.EXIT_ITEMS, files.EXIT_CURVES),
    *(files.BUDGET_SCORES, files.BUDGET_ITEMS, files.BUDGET_CURVES),
    *(files.KL_SCORES, files.KL_ITEMS, files.KL_CURVES),
)


def depths_of(savings: Sequence[Stepwise]) -> list[Depth]:
    return [each if counts_loops(each) else within_budget(each.loops, each.kv_budget) for each in savings]


@dataclass(frozen=True)
class SavingsWriter:
    out: Path
    validation: Validation | None
    tasks: Sequence[TaskRequests]
    schema: pa.Schema
    results: Results
    layout: Layout
    plain: Sequence[Score]

    def write_gate(self, exits: Sequence[Exit]) -> None:
        layout, scores, tables = self.layout, [], list[pa.Table]()
        in_a_loop = (layout.executed_depth() - layout.executed_depth(0)) / layout.loops
        for each in exits:
            for score, loops in self._grade(each, layout.loops, tables, threshold=each.threshold):
                depth = layout.executed_depth(0) + loops * in_a_loop
                scores.append(ExitScore(**asdict(score), threshold=each.threshold, mean_loops=loops, mean_depth=depth))
        self._write(scores, tables, files.EXIT_SCORES, files.EXIT_ITEMS)
        draw_exits(scores, self.plain, self.out / files.EXIT_CURVES, "exit gate")

    def write_budgets(self, budgets: Sequence[Stepwise], cost: Cost) -> None:
        tables: list[pa.Table] = []
        scores = [score for each in budgets for score in self._priced(each, cost, tables, kv_budget=each.kv_budget)]
        self._write(scores, tables, files.BUDGET_SCORES, files.BUDGET_ITEMS)
        draw_budgets(scores, self.plain, self.layout.loops, self.out / files.BUDGET_CURVES)

    def write_kl_exits(self, exits: Sequence[Stepwise], cost: Cost) -> None:
        tables: list[pa.Table] = []
        scores = [score for each in exits for score in self._priced(each, cost, tables, threshold=each.threshold)]
        self._write(scores, tables, files.KL_SCORES, files.KL_ITEMS)
        draw_exits(scores, self.plain, self.out / files.KL_CURVES, "early exit")

    def _grade(self, depth: Depth, loops: int, tables: list[pa.Table], **label: object) -> list[tuple[Score, float]]:
        """Each score with its mean loops. The items go into `tables`."""
        found = self.validation.with_loops(self.results, depth, loops, self.layout) if self.validation else []
        graded = [asked.grade(self.results, depth) for asked in self.tasks]
        taken = [
            asked.loops_taken(self.results, depth)
            if counts_loops(depth)
            else np.full((len(asked.task.items), 2), (1.0 * loops, 1))
            for asked in self.tasks
        ]
        for task, own in zip(graded, taken, strict=True):
            table = task.table(loops, self.schema).append_column("mean_loops", pa.array(own[:, 0]))
            tables += [table.append_column(name, pa.repeat(value, len(own))) for name, value in label.items()]
        return found + with_loops(graded, taken, loops, self.layout)

    def _priced(self, saving: Stepwise, cost: Cost, tables: list[pa.Table], **label: object) -> Iterator[StepwiseScore]:
        for score, loops in self._grade(depths_of([saving])[0], saving.loops, tables, **label):
            plain = [each for each in self.plain if (each.task, each.metric) == (score.task, score.metric)]
            flops = cost.early_exit_flops(loops) if counts_loops(saving) else cost.forward_flops(saving.loops)
            yield StepwiseScore(
                **asdict(score),
                kv_budget=saving.kv_budget,
                threshold=saving.threshold,
                mean_loops=loops,
                cached_depth=self.layout.cached_depth(saving.loops, saving.kv_budget),
                flops_per_token=flops,
                plain_at_loops=_between(loops, [each.loops for each in plain], plain),
                plain_at_flops=_between(flops, [cost.forward_flops(each.loops) for each in plain], plain),
            )

    def _write(self, scores: Sequence[Score], tables: Sequence[pa.Table], scores_name: str, items_name: str) -> None:
        if tables:
            with atomic_file(self.out / items_name) as temporary:
                pq.write_table(pa.concat_tables(tables), temporary)
        write_scores(self.out, scores, scores_name)


def _between(cost: float, costs: Sequence[int], scores: Sequence[Score]) -> float | None:
    """The score at this cost, on the line between the nearest two. None beyond those that were scored."""
    is_inside = costs[0] * (1 - 1e-9) <= cost <= costs[-1] * (1 + 1e-9)
    return float(np.interp(cost, costs, [each.value for each in scores])) if is_inside else None
