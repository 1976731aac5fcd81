"""An export's README.md: what the model is, how to load it, where it came from and how it scored."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from looped_common.errors import UserError
from looped_common.files import read_json, read_text
from looped_common.progress import warn
from looped_common.settings import flatten
from pipeline.model import LoopedLM, ModelFolder
from pipeline.model.cost import count_parameters
from pipeline.runs.run_folder import RunFolder

# By loop count, then by column heading.
Scores = dict[int, dict[str, str]]

_EVALUATION_VERSION = 1
_KINDS = ("group", "validation", "task")


def find_scores(model: ModelFolder, weights_sha256: str, given: Path | None) -> Scores:
    """The headline scores in `given`, or else in the run's eval/ folder; never those of other weights."""
    folder = given or RunFolder(model.path.resolve().parent).evaluation
    if not (folder / "evaluation.json").is_file():
        if given is None:
            return {}
        raise UserError(f"{folder}: has no evaluation.json; give a folder that `looped eval` has finished writing")
    if read_json(folder / "evaluation.json", _EVALUATION_VERSION).get("weights_sha256") != weights_sha256:
        problem = f"{folder}: scores other weights than those in {model.path}"
        if given is not None:
            raise UserError(f"{problem}; evaluate this model, or leave out --scores")
        warn(f"{problem}, so the model card gives no scores")
        return {}
    return _read_scores(folder / "scores.csv")


def _read_scores(path: Path) -> Scores:
    scores: Scores = {}
    try:
        rows = csv.DictReader(io.StringIO(read_text(path), newline=""))
        shown = [row for row in rows if row["kind"] in _KINDS and row["headline"].lower() == "true"]
        for row in sorted(shown, key=lambda row: _KINDS.index(row["kind"])):
            value, is_partial = float(row["value"]), row["partial"].lower() == "true"
            heading = f"{row['task']} ({row['metric']}{', partial' * is_partial})"
            cell = f"{value:.4f}" if row["kind"] == "validation" else f"{100 * value:.2f}"
            scores.setdefault(int(row["loops"]), {})[heading] = cell
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: missing, or not as `looped eval` wrote it; run that again") from error
    return scores


def model_card(name: str, model: ModelFolder, weights_sha256: str, loops: int, unrolled: bool, scores: Scores) -> str:
    config, layout = model.config, model.config.shape
    with torch.device("meta"):
        parameters = count_parameters(LoopedLM(config))
    facts = {
        "Family": config.family,
        "Variant": config.variant,
        "Layout (prelude + core x loops + coda)": config.layout,
        "Initial-state injection": config.initial,
        "History injection": config.history + f", window {config.history_window}" * (config.history != "none"),
        "Time conditioning": config.time,
        "Parameters of the looped model": f"{parameters:,}",
        "Context, in tokens": config.context_length,
    }
    lineage = flatten(model.lineage) | {"sha256 of the original weights": weights_sha256}
    sections = [
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags:\n- looped\n---",
        f"# {_as_text(name)}",
        f"A looped language model: its {layout.core} core layers share their weights across loops, and its training "
        f"loop count is {layout.loops}. It is a base model, which continues text.",
        _table(("Property", "Value"), facts.items()),
        "## Use",
        _usage(name, loops, layout.executed_depth(loops), unrolled),
        "## Lineage",
        _table(("Key", "Value"), lineage.items()),
        "## Scores",
        _scores({count: row for count, row in scores.items() if count == loops or not unrolled}),
    ]
    return "\n\n".join(sections) + "\n"


def _usage(name: str, loops: int, depth: int, unrolled: bool) -> str:
    if unrolled:
        text, trust, setting = f"This is a stock checkpoint: {loops} loops written out as {depth} layers.", "", ""
    else:
        text = f"`loops` sets how often the core runs, by default {loops}. It needs transformers 5.27 or later."
        trust, setting = ", trust_remote_code=True", f", loops={loops}"
    return f"""{text} The tokenizer adds no start token, as in training.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = {json.dumps(name, ensure_ascii=False)}
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = AutoModelForCausalLM.from_pretrained(folder{trust}{setting})
output = model.generate(**tokenizer("The water cycle", return_tensors="pt"), max_new_tokens=32)
print(tokenizer.decode(output[0]))
```"""


def _scores(scores: Scores) -> str:
    if not scores:
        return "No evaluation of this model was at hand when it was exported."
    headings = list(dict.fromkeys(heading for row in scores.values() for heading in row))
    rows = [(loops, *(row.get(heading, "") for heading in headings)) for loops, row in sorted(scores.items())]
    legend = "From `looped eval`. Accuracies are in %, loss in nats. A partial score covers only some of the items."
    return f"{legend}\n\n{_table(('Loops', *headings), rows)}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["| " + " | ".join(_as_text(cell) for cell in row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def _as_text(value: Any) -> str:
    """On one line, with nothing that Markdown or HTML would act on. An underscore within a word is harmless."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))
