"""What is measured, and how its numbers are written."""

import math
from dataclasses import dataclass, field

from pipeline.runtime.scores import VALIDATION, Score

_TITLES = {
    VALIDATION: "Validation loss",
    "overall": "Overall",
    "knowledge": "Knowledge",
    "reasoning": "Reasoning",
    "sciq": "SciQ",
    "arc_easy": "ARC-Easy",
    "piqa": "PIQA",
    "arc_challenge": "ARC-Challenge",
    "winogrande": "WinoGrande",
    "openbookqa": "OpenBookQA",
    "hellaswag": "HellaSwag",
    "commonsense_qa": "CommonsenseQA",
    "proofwriter": "ProofWriter",
    "clutrr": "CLUTRR",
    "bbh": "BBH",
    "text": "Held-out text",
}

_SHORT_TITLES = {
    "arc_easy": "ARC-E",
    "arc_challenge": "ARC-C",
    "winogrande": "WinoG.",
    "openbookqa": "OBQA",
    "hellaswag": "HellaS.",
    "commonsense_qa": "CSQA",
    "proofwriter": "ProofW.",
}


@dataclass(frozen=True)
class Measure:
    """The validation loss, or the headline metric of a task or a group of tasks. Measures compare by task alone."""

    task: str  # its name in scores.csv
    unit: str = field(default="%", compare=False)
    lower_is_better: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, score: Score) -> "Measure":
        unit = "%" if score.scale == 100 else "nats" if score.metric == "loss" else score.metric.replace("_", " ")
        return cls(score.task, unit, score.lower_is_better)

    @property
    def is_loss(self) -> bool:
        return self.task.partition("/")[0] == VALIDATION

    @property
    def is_share(self) -> bool:
        return self.unit == "%"

    @property
    def name(self) -> str:
        return self.task.replace(VALIDATION, "validation_loss", 1).replace("/", "_") if self.is_loss else self.task

    @property
    def title(self) -> str:
        source = self.task.partition("/")[2] if self.is_loss else ""
        return f"{_TITLES[VALIDATION]} on {source}" if source else _TITLES.get(self.task, self.task)

    @property
    def short_title(self) -> str:
        """A title for a column among accuracies, so it names any other unit."""
        title = _SHORT_TITLES.get(self.task, self.title)
        return title if self.is_share else f"{title} ({self.unit}, {self.better} is better)"

    @property
    def seed_note(self) -> str:
        return f"Intervals over {self.items} leave out the variance between training seeds."

    @property
    def label(self) -> str:
        return f"{self.title} ({self.unit})"

    @property
    def difference_unit(self) -> str:
        return "points" if self.is_share else self.unit

    @property
    def items(self) -> str:
        return "sequences" if self.is_loss else "items"

    @property
    def scale(self) -> int:
        """The factor from the unit on disk to the report's."""
        return 100 if self.is_share else 1

    @property
    def direction(self) -> int:
        """The sign of an improvement."""
        return -1 if self.lower_is_better else 1

    @property
    def better(self) -> str:
        return "lower" if self.lower_is_better else "higher"

    def format(self, value: float, signed: bool = False, brief: bool = False) -> str:
        if not math.isfinite(value):
            return "not finite"
        decimals = (2 if self.is_share else 4) - brief
        # A model that blows up beyond K can reach any size.
        precision = ".3g" if abs(value) >= 1e4 else f".{decimals}f"
        return format(value, ("+z" if signed else "z") + precision).replace("-", "\N{MINUS SIGN}")


LOSS, OVERALL = Measure(VALIDATION, "nats", lower_is_better=True), Measure("overall")
HEADLINES = (LOSS, OVERALL, Measure("knowledge"), Measure("reasoning"))
