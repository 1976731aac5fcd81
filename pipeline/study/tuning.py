"""Extending a list of tuned numbers past the edge at which its best value lies."""

import math
from collections.abc import Iterator, Mapping, Sequence

from looped_common.settings import Tree
from pipeline.runtime.study_folder import are_numbers, edge_of

EXTENSIONS = 3  # the most values that a list gains, unless the study says otherwise


def beyond_the_edge(given: Sequence[Tree], tried: Sequence[tuple[Tree, float]], most: int) -> Iterator[list[Tree]]:
    """For each key whose best value is at an edge, the trials that add one value to the grid there."""
    best = min(tried, key=lambda trial: trial[1])[0]
    for key, values in _lists([point for point, _ in tried]).items():
        losses = [(point[key], loss) for point, loss in tried]
        if (edge := edge_of(best[key], losses)) and len(values) - len(_lists(given)[key]) < most:
            outer, inner = values[:2] if edge == "lowest" else values[:-3:-1]
            further = outer * (outer / inner if inner * outer > 0 else 2)
            further = round(further) if all(isinstance(each, int) for each in values) else float(f"{further:.6g}")
            if further and further not in values:
                yield [point | {key: further} for point, _ in tried if point[key] == outer]


def most_trials(given: Sequence[Tree], most: int) -> int:
    """The size of the grid if every list gains `most` values."""
    growth = ((len(values) + most) / len(values) for values in _lists(given).values())
    return round(len(given) * math.prod(growth))


def _lists(points: Sequence[Tree]) -> Mapping[str, list[float]]:
    """The keys that have two numbers or more, and nothing else."""
    lists = {key: [point[key] for point in points] for key in (points[0] if points else ())}
    numeric = {key: sorted({*each}) for key, each in lists.items() if are_numbers(each)}
    return {key: values for key, values in numeric.items() if len(values) > 1}
