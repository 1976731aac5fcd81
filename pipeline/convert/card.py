"""An export's README.md: what the model is, how to load it, where it came from and how it scored."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

from data_prep import Vocabulary
from data_prep.manifest import Conventions
from looped_common.errors import UserError
from looped_common.privacy import without_locations
from looped_common.progress import warn
from looped_common.settings import flatten
from looped_common.tables import markdown_table, markdown_text
from pipeline.inference.probe import probe_scoring
from pipeline.model import ModelFolder
from pipeline.model.cost import count_parameters, skeleton
from pipeline.runtime.results import Result
from pipeline.runtime.run_folder import RunFolder
from pipeline.runtime.scores import RECORD, Score, read_scores

_NOT_SHOWN = ("run_dir", "trained_on", "import_options")
_KINDS = ("group", "validation", "source", "task")


def find_scores(model: ModelFolder, given: Path | None, changed_code: str | None) -> list[Score]:
    """The headline scores in `given`, or else in the run's eval/ folder; never of other weights or code."""
    folder = given or RunFolder(model.path.resolve().parent).evaluation
    if not (folder / RECORD).is_file():
        if given is None:
            return []
        raise UserError(f"{folder}: has no {RECORD}; give a folder that `looped eval` has finished writing")
    status = Result(folder, "evaluation").status(of=model.path, changed_code=changed_code, code=probe_scoring())
    if not status.holds:
        problem = f"{folder}: {status.reason}"
        if given is not None:
            raise UserError(f"{problem}; evaluate this model, or leave out --scores")
        warn(f"{problem}, so the model card gives no scores")
        return []
    scores = [score for kind in _KINDS for score in read_scores(folder) if score.kind == kind and score.headline]
    record = Result(folder, "evaluation").record
    in_chat = {*record["shots"], *record["groups"], "bbh"} if record["chat"] else set()
    return [replace(each, metric=f"{each.metric}, chat") if each.task in in_chat else each for each in scores]


def model_card(
    name: str,
    model: ModelFolder,
    vocabulary: Vocabulary | None,
    weights_sha256: str,
    loops: int,
    unrolled: bool,
    scores: list[Score],
    unservable: str | None,
) -> str:
    config, layout = model.config, model.config.shape
    conventions = vocabulary.conventions if vocabulary else Conventions()
    purpose = "It has a chat template." if conventions.chat else "It is a base model, which continues text."
    notable = ("loop_norm", "residual_scale", "options", "sliding_window", *config.extensions)
    parameters = count_parameters(skeleton(config))
    facts = {
        "Family": config.family,
        "Variant": config.variant,
        "Layout (prelude + core x loops + coda)": config.layout,
        "Initial-state injection": config.initial,
        "History injection": "none"
        if config.history == "none"
        else f"{config.history}, window {config.history_window}",
        "Time conditioning": config.time,
        **{key: value for key, value in config.as_dict().items() if key in notable},
        **({"Plugins": ", ".join(path.name for path in model.plugin_files().values())} if config.plugins else {}),
        "Parameters of the looped model": f"{parameters:,}",
        "Context, in tokens": config.context_length,
    }
    lineage = flatten({key: value for key, value in model.lineage.items() if key not in _NOT_SHOWN})
    lineage["sha256 of the original weights"] = weights_sha256
    sections = [
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags:\n- looped\n---",
        f"# {markdown_text(name)}",
        f"A looped language model: its {layout.core} core layers share their weights across loops, and its training "
        f"loop count is {layout.loops}. {purpose}",
        markdown_table(("Property", "Value"), without_locations(facts).items()),
        "## Use",
        _usage(name, loops, layout.executed_depth(loops), unrolled, conventions),
        _serving(name, unrolled, unservable),
        "## Lineage",
        markdown_table(("Key", "Value"), without_locations(lineage).items()),
        "## Scores",
        _scores([score for score in scores if score.loops == loops or not unrolled]),
    ]
    return "\n\n".join(sections) + "\n"


def _usage(name: str, loops: int, depth: int, unrolled: bool, conventions: Conventions) -> str:
    if unrolled:
        text, trust, setting = f"This is a stock checkpoint: {loops} loops written out as {depth} layers.", "", ""
    else:
        text = f"`loops` sets how often the core runs, by default {loops}. It needs transformers 5.16 or later."
        trust, setting = ", trust_remote_code=True", f", loops={loops}"
    inputs = 'tokenizer("The water cycle", return_tensors="pt")'
    if conventions.chat:
        messages = '[{"role": "user", "content": "What is the water cycle?"}]'
        inputs = f'tokenizer.apply_chat_template({messages}, add_generation_prompt=True, return_tensors="pt")'
    start = "a start token" if conventions.starts_with_bos else "no start token"
    return f"""{text} The tokenizer adds {start} to plain text, as in training.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = {json.dumps(name, ensure_ascii=False)}
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = AutoModelForCausalLM.from_pretrained(folder{trust}{setting})
inputs = {inputs}
output = model.generate(**inputs, max_new_tokens=32)
print(tokenizer.decode(output[0]))
```"""


def _serving(name: str, unrolled: bool, unservable: str | None) -> str:
    if unservable:
        return f"vLLM cannot serve it, as {markdown_text(unservable)}."
    return f"```sh\nvllm serve {shlex.quote(name)}{'' if unrolled else ' --trust-remote-code'}\n```"


def _scores(scores: list[Score]) -> str:
    if not scores:
        return "No evaluation of this model was at hand when it was exported."
    columns: dict[str, dict[int, str]] = {}
    for score in scores:
        remarks = filter(
            None, (score.metric, f"{score.shots}-shot" if score.shots else "", "partial" if score.partial else "")
        )
        cell = f"{score.value:.4f}" if score.scale == 1 else f"{score.scale * score.value:.2f}"
        columns.setdefault(f"{score.task} ({', '.join(remarks)})", {})[score.loops] = cell
    counts = sorted({score.loops for score in scores})
    rows = [(loops, *(column.get(loops, "") for column in columns.values())) for loops in counts]
    legend = "From `looped eval`. Accuracies are in %, loss in nats. A partial score covers only some of the items."
    return f"{legend}\n\n{markdown_table(('Loops', *columns), rows)}"
