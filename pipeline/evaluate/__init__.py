"""Evaluation at many loop counts: lm-eval's tasks, and the loss on data and text. Importing this loads no torch."""

from pipeline.evaluate.catalog import GROUPS, TASKS, roll_up
from pipeline.evaluate.request import EvalRequest, is_up_to_date
from pipeline.runtime.scores import (
    Score,
    read_checkpoint_scores,
    read_exit_scores,
    read_item_scores,
    read_record,
    read_scores,
    read_stepwise_scores,
)

__all__ = [
    "GROUPS",
    "TASKS",
    "EvalRequest",
    "Score",
    "evaluate",
    "is_up_to_date",
    "read_checkpoint_scores",
    "read_exit_scores",
    "read_item_scores",
    "read_record",
    "read_scores",
    "read_stepwise_scores",
    "roll_up",
]


def evaluate(request: EvalRequest) -> list[Score]:
    """Score what `request.out` does not hold yet, and write the results there.

    It runs in this process, as one of the ranks if a launcher started it. Only rank 0 writes and returns scores.
    """
    from pipeline.evaluate.run import run

    return run(request)
