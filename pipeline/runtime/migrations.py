"""Reading the runs and results of earlier releases. Each function gives what today's code would have written.

Nothing is rewritten on disk, and no other module of this package knows that files were ever different.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.yaml_files import read_yaml
from pipeline.runtime.experiment import LENGTHS
from pipeline.runtime.provenance import only_code

Record = dict[str, Any]

# Keys that count but came after 0.1.0, each with the value that a run without it had. Add a new key here too.
_LATER_KEYS: Record = {
    "model.loop_norm": False,
    "model.residual_scale": 1.0,
    "model.options": {},
    "model.qkv_bias": False,
    "model.sliding_window": None,
    "model.layer_types": None,
    "train.loop_ramp": 0.0,
    "train.objective": "final",
    "train.loop_weights": "uniform",
    "train.entropy_weight": 0.1,
    "train.trainable": None,
    "train.teacher": None,
    "train.teacher_loops": None,
    "train.distill_weight": 1.0,
    "train.distill_temperature": 1.0,
    "optim.schedule": "wsd",
    "optim.final_lr": 0.0,
    "optim.groups": [],
    "data.mix": None,
    "data.mask_documents": False,
    "plugins": [],
}
# What the probes of `pipeline.train.probe` and `pipeline.inference.probe` give for 0.1.0 and 0.2.0, which kept none.
RELEASED_TRAINING_CODE = {
    "the loss": "16.181 1.1607 -0.55388",
    "train.objective final": "11.514 10.564",
    "train.objective every_loop": "7.6132 7.2697",
    "train.objective exit_gate": "7.2892 -5.4818",
    "optim.name muon": "-0.40166 -0.53813",
    "optim.name adamw": "-3.5092 -2.8631",
    "optim.schedule wsd": "0.5 1 0.775 0.325",
    "optim.schedule cosine": "0.5 0.8682 0.37779 0.13425",
}
RELEASED_SCORING_CODE = "13.098 11.707 0.049159 -0.071828 0.41212 0.20138"


def upgrade_recipe(recipe: Mapping[str, Any]) -> Record:
    return _LATER_KEYS | dict(recipe)


def is_unused(key: str, value: Any) -> bool:
    """Whether `key` is a later key at the value that earlier runs had. Leaving such keys out keeps arms' names."""
    return (key, value) in (_LATER_KEYS | {"train.flops": None}).items()


def upgrade_run(info: Record) -> Record:
    """Upgrade run.json, as far as that needs no other file."""
    return (
        {"code": RELEASED_TRAINING_CODE, "parent": None, "teacher": None}
        | info
        | {"recipe": upgrade_recipe(info.get("recipe", {}))}
    )


def length_of(info: Record, run: Path) -> Record:
    """How the run's config gave its length. Before 0.3.0, only config.yaml said."""
    if "length" in info:
        return info["length"]
    train = read_yaml(run / "config.yaml")["train"]
    return {key: train.get(key.removeprefix("train.")) for key in LENGTHS}


def sources_of(info: Record, run: Path) -> list[Record]:
    """The run's data. 0.1.0 had no mixtures, and kept only the manifest."""
    if "sources" in info:
        return info["sources"]
    manifest, location = read_json(run / "data_manifest.json"), read_yaml(run / "config.yaml")["data"]["path"]
    source = {"name": Path(location).name, "location": location, "weight": 1.0, "fingerprint": manifest["fingerprint"]}
    source["source"] = {key: manifest["source"][key] for key in ("dataset", "revision")}
    return [source | {"sequences": {split: manifest[split]["sequences"] for split in ("train", "val")}}]


def upgrade_attempt(attempt: Record) -> Record:
    """Before 0.3.0, the diff covered every file of the checkout, and a profile there may hold a key."""
    return attempt | {"code": attempt["code"] | {"diff": only_code(attempt["code"].get("diff"))}}


def runs_behind(lineage: Mapping[str, Any], model: Path) -> Iterator[tuple[Path, Record]]:
    """The folder and run.json of the run that trained `model`, then its parent's and so on, while they can be found.

    Before 0.3.0, a model's lineage said too little of its training, so the rest is read from these runs.
    """
    run_id, places, seen = lineage.get("run_id"), [model.resolve(), Path(lineage.get("run_dir", model))], set()
    while run_id and run_id not in seen and (found := _find_run(run_id, places)):
        seen.add(run_id)
        yield found
        parent = found[1]["parent"] or {}
        run_id, places = parent.get("run_id"), [Path(parent.get("path", model)), found[0]]


def _find_run(run_id: str, places: list[Path]) -> tuple[Path, Record] | None:
    """Find a run at or above one of `places` or, since a folder of runs may have moved as a whole, beside the last."""
    above = (folder / "run.json" for place in places for folder in (place, *place.parents[:2]))
    for path in (*above, *places[-1].parent.glob("*/run.json")):
        with suppress(UserError):
            if path.is_file() and (info := read_json(path)).get("id") == run_id:
                return path.parent, upgrade_run(info)
    return None


def weights_first_scored(info: Record, run: Path) -> str | None:
    """Before 0.3.0, run.json did not name the final weights. Once a run is pruned, only its evaluations may."""
    for path in sorted(run.glob("*/evaluation.json"), key=lambda path: path.stat().st_mtime):
        with suppress(UserError, KeyError):
            record = read_json(path)
            if (record["lineage"]["run_id"], record["lineage"]["step"]) == (info["id"], info["steps"]):
                return record["weights_sha256"]
    return None


def never_trained_exit_gate(lineage: Mapping[str, Any], model: Path) -> bool:
    """For a model from before 0.3.0: whether it and all its parents had an objective that ignores the gate."""
    recipes = [info["recipe"] for _, info in runs_behind(lineage, model)] or [upgrade_recipe(lineage["recipe"])]
    began_at_random = not (recipes[-1].get("train.init_from") or recipes[-1].get("train.fork_from"))
    return began_at_random and all(recipe["train.objective"] in ("final", "every_loop") for recipe in recipes)


def upgrade_result(record: Record, kind: str, folder: Path) -> Record:
    """The record of an evaluation, an analysis or a timing. `fault` says what its release got wrong in it."""
    if "code" in record:
        return record
    added: Record = {"code": RELEASED_SCORING_CODE, "changed_code": None, "lineage": {}, "inputs": {}}
    added |= {"sources": {}, "mask_documents": False, "files": []}
    if kind == "evaluation":
        added |= {"groups": {}, "hardest_trained": {}, "exit_thresholds": [], "model_hashes": None}
        added |= {"chat": False, "system": None, "kv_budgets": [], "kl_thresholds": [], "exit_min_loops": None}
        # 0.1.0 scored every task zero-shot, whatever its definition said.
        added |= {"shots": dict.fromkeys(record.get("tasks", []), 0), "ignored_shots": "shots" not in record}
    record = added | record
    return record | {"fault": None if kind == "latency" else _find_fault(record, kind, folder)}


def unlike_released_work(record: Mapping[str, Any]) -> list[str]:
    """Extra parts for the key of stored work. Empty where the work of 0.1.0 and 0.2.0 is still valid, to reuse it."""
    marks = {"fp32": record["precision"] == "bf16", record["code"]: record["code"] != RELEASED_SCORING_CODE}
    return [mark for mark, applies in marks.items() if applies]


def _find_fault(record: Record, kind: str, folder: Path) -> str | None:
    lineage, scored = record["lineage"], record.get("data_fingerprint")
    recipe, trained = upgrade_recipe(lineage.get("recipe", {})), list(lineage.get("sources", []))
    is_in_its_run = (folder.parent / "run.json").is_file()
    if record.get("precision") == "bf16":
        return "was made from logits rounded to bf16"
    if scored and recipe["data.mask_documents"]:
        return "ignored data.mask_documents"
    if is_in_its_run and len(trained) > 1 and scored == trained[0]:
        return "covers only the heaviest source of the mixture"
    if kind == "analysis":
        return "counted padding in its means" if _has_labels(record, folder) else None
    if record["hardest_trained"] and "run_id" in lineage and scored not in (lineage.get("data_fingerprint"), *trained):
        return "took the hardest trained difficulty from the data that it scored"
    if record["exit_thresholds"] and "recipe" in lineage and never_trained_exit_gate(lineage, Path(record["model"])):
        return "has exits from a gate that was never trained"
    return None


def _has_labels(analysis: Record, folder: Path) -> bool:
    for path in (folder.parent / "data_manifest.json", Path(analysis.get("data", folder), "manifest.json")):
        with suppress(UserError):
            if (manifest := read_json(path))["fingerprint"] == analysis["data_fingerprint"]:
                return manifest.get("has_labels", False)
    return False
