"""What is measured, and how its numbers are written."""

import math
from dataclasses import dataclass

from pipeline.evaluate.catalog import VALIDATION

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
    """The validation loss in nats, or the accuracy in % of a task or a group of tasks."""

    task: str  # its name in scores.csv

    @property
    def is_loss(self) -> bool:
        return self.task == VALIDATION

    @property
    def name(self) -> str:
        return "validation_loss" if self.is_loss else self.task

    @property
    def title(self) -> str:
        return _TITLES.get(self.task, self.task)

    @property
    def short_title(self) -> str:
        return _SHORT_TITLES.get(self.task, self.title)

    @property
    def seed_note(self) -> str:
        return f"Intervals over {self.items} leave out the variance between training seeds."

    @property
    def label(self) -> str:
        return f"{self.title} ({'nats' if self.is_loss else '%'})"

    @property
    def difference_unit(self) -> str:
        return "nats" if self.is_loss else "points"

    @property
    def items(self) -> str:
        return "sequences" if self.is_loss else "items"

    @property
    def scale(self) -> int:
        """From the unit on disk to the report's."""
        return 1 if self.is_loss else 100

    @property
    def direction(self) -> int:
        """The sign of an improvement."""
        return -1 if self.is_loss else 1

    def format(self, value: float, signed: bool = False) -> str:
        if not math.isfinite(value):
            return "not finite"
        # A model that blows up beyond K can reach any size.
        precision = ".3g" if abs(value) >= 1e4 else ".4f" if self.is_loss else ".2f"
        return format(value, "+" * signed + "z" + precision).replace("-", "\N{MINUS SIGN}")


LOSS, OVERALL = Measure(VALIDATION), Measure("overall")
HEADLINES = (LOSS, OVERALL, Measure("knowledge"), Measure("reasoning"))
