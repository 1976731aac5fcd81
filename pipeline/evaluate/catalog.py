"""The study's eleven tasks and how they are grouped."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, TypeVar

from pipeline.runtime.scores import VALIDATION as VALIDATION

T = TypeVar("T")

GROUPS = {
    "knowledge": ("sciq", "arc_easy", "piqa"),
    "reasoning": (
        "arc_challenge",
        "winogrande",
        "openbookqa",
        "hellaswag",
        "commonsense_qa",
        "proofwriter",
        "clutrr",
        "bbh",
    ),
}
TASKS = GROUPS["knowledge"] + GROUPS["reasoning"]
# The mean of all eleven is (3·Knowledge + 8·Reasoning)/11.
GROUPS["overall"] = TASKS

TEXT = "text"

# Every file here is part of an evaluation's `inputs_sha256`, so any edit makes all stored evaluations stale.
DEFINITIONS = Path(__file__).with_name("definitions")

# The subtasks with lettered options, less the three that track shuffled objects.
BBH_DEFAULT = (
    "date_understanding",
    "disambiguation_qa",
    "geometric_shapes",
    "hyperbaton",
    "logical_deduction_five_objects",
    "logical_deduction_seven_objects",
    "logical_deduction_three_objects",
    "movie_recommendation",
    "penguins_in_a_table",
    "reasoning_about_colored_objects",
    "ruin_names",
    "salient_translation_error_detection",
    "snarks",
    "temporal_sequences",
)
# The other four of BBH's 27 have free-form answers.
BBH_MULTIPLE_CHOICE = (
    *BBH_DEFAULT,
    "boolean_expressions",
    "causal_judgement",
    "formal_fallacies",
    "navigate",
    "sports_understanding",
    "tracking_shuffled_objects_five_objects",
    "tracking_shuffled_objects_seven_objects",
    "tracking_shuffled_objects_three_objects",
    "web_of_lies",
)

# What a task's `difficulty` measures.
DIFFICULTY = {"proofwriter": "depth", "clutrr": "length"}

# The harness's own definitions, under lm_eval/tasks. Listing them avoids indexing its thousands of files.
HARNESS_FILES = {
    "sciq": "sciq/sciq.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "piqa": "piqa/piqa.yaml",
    "arc_challenge": "arc/arc_challenge.yaml",
    "winogrande": "winogrande/default.yaml",
    "openbookqa": "openbookqa/openbookqa.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "commonsense_qa": "commonsense_qa/default.yaml",
}

# The rows in each published split. ProofWriter is left out, because studies sample it in different ways.
SIZES = {
    "sciq": 1000,
    "arc_easy": 2376,
    "piqa": 1838,
    "arc_challenge": 1172,
    "winogrande": 1267,
    "openbookqa": 500,
    "hellaswag": 10042,
    "commonsense_qa": 1221,
    "clutrr": 1048,
    **{f"bbh/{subtask}": 250 for subtask in BBH_MULTIPLE_CHOICE},
} | {"bbh/causal_judgement": 187, "bbh/penguins_in_a_table": 146, "bbh/snarks": 178}

# Each task's required columns and types. A template would print a null as "None" or a list in brackets, and a text
# in place of a list would give one choice for each character.
COLUMNS: dict[str, dict[str, type | UnionType]] = {
    "sciq": dict.fromkeys(("support", "question", "distractor1", "distractor2", "distractor3", "correct_answer"), str),
    "arc_easy": {"question": str, "choices": dict, "answerKey": str},
    "piqa": {"goal": str, "sol1": str, "sol2": str, "label": int},
    "arc_challenge": {"question": str, "choices": dict, "answerKey": str},
    "winogrande": {"sentence": str, "option1": str, "option2": str, "answer": str},
    "openbookqa": {"question_stem": str, "choices": dict, "answerKey": str},
    "hellaswag": {"activity_label": str, "ctx_a": str, "ctx_b": str, "endings": list, "label": str | int},
    "commonsense_qa": {"question": str, "choices": dict, "answerKey": str},
    "proofwriter": {"theory": str, "question": str, "answer": str, "QDep": str | int},
    "clutrr": {"story": str, "query": str | list, "target_text": str, "task_name": str},
    "bbh": {"input": str, "target": str},
}


class Group(NamedTuple):
    """One of lm-evaluation-harness's groups."""

    name: str
    metrics: tuple[str, ...]  # the metrics that the group averages
    by_size: bool  # whether a task weighs by its number of items


def _mean(values: Sequence[Any], weights: Collection[float] = ()) -> Any:
    weights = weights or [1.0] * len(values)
    return sum(weight * value for weight, value in zip(weights, values, strict=True)) / sum(weights)


def roll_up(
    tasks: Mapping[str, T],
    combine: Callable[[Sequence[T]], T] = _mean,
    groups: Mapping[str, Mapping[str, float]] | None = None,
) -> dict[str, T]:
    """`tasks`, with `bbh` as the mean of the `bbh/...` subtasks, and every group whose tasks are all there.

    A value may be a number, or an array such as one mean for each bootstrap resample. `combine` replaces the mean.
    `groups` adds the groups of an evaluation's record, which weigh their tasks.
    """
    scores: dict[str, Any] = dict(tasks)
    subtasks = [name for name in tasks if name.startswith("bbh/")]
    even = {group: dict.fromkeys(members, 1.0) for group, members in {"bbh": subtasks, **GROUPS}.items()}
    for group, weights in {**even, **(groups or {})}.items():
        if weights and all(member in scores for member in weights):
            values = [scores[member] for member in weights]
            scores[group] = _mean(values, weights.values()) if combine is _mean else combine(values)
    return scores
