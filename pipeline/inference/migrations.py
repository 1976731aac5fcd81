"""Reading the lineage of a model from before 0.3.0, which did not say what the model was trained on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from data_prep import Manifest, ShardReader, Vocabulary, is_url, read_manifest
from data_prep.generators import build_generator
from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.progress import warn_once
from pipeline.inference.training_data import TrainedOn, describe_training_data, find_overlap, short_hash
from pipeline.runtime.migrations import never_trained_exit_gate, runs_behind, sources_of
from pipeline.runtime.requests import ModelRequest
from pipeline.runtime.results import Status
from pipeline.runtime.weights import CONFIG


def upgrade_lineage(lineage: Mapping[str, Any], model: Path, at_hand: Sequence[Path] = ()) -> dict[str, Any]:
    """Add `trained_on` and `has_untrained_exit_gate`. `at_hand` lists folders that may be the training data, moved."""
    if "trained_on" in lineage or "recipe" not in lineage:
        return {"trained_on": [], "has_untrained_exit_gate": False} | dict(lineage)
    found = {each["fingerprint"]: each for each in _trained_on(lineage, model, at_hand)}
    gate = never_trained_exit_gate(lineage, model)
    return dict(lineage) | {"trained_on": list(found.values()), "has_untrained_exit_gate": gate}


def warn_if_early_import(model: Path, lineage: Mapping[str, Any]) -> None:
    if "imported_from" in lineage and "vocabulary" not in read_json(model / CONFIG):
        revision = f" --revision {lineage['revision']}" if lineage.get("revision") else ""
        warn_once(
            f"{model}: was imported before 0.3.0, without any start token or chat template that its source has; to get "
            f"them, run `looped import {lineage['imported_from']} NEW_FOLDER{revision}` with its other options again"
        )


def with_chat_template(vocabulary: Vocabulary, lineage: Mapping[str, Any], model: Path) -> Vocabulary:
    """Before 0.3.0, a model that was trained on conversations left their template with its data."""
    if vocabulary.conventions.chat or "trained_on" in lineage:
        return vocabulary
    paths = [run / "data_manifest.json" for run, _ in runs_behind(lineage, model)]
    paths += [Path(location, "manifest.json") for location in lineage.get("sources", {}).values()]
    for path in filter(Path.is_file, paths):
        record = Manifest.model_validate(read_json(path)).tokenizer
        if record.chat and record.hash == vocabulary.hash:
            return vocabulary.with_conventions(chat=record.chat).with_turn_ends()
    return vocabulary


def with_overlap_checked(status: Status, record: Mapping[str, Any], request: ModelRequest) -> Status:
    """Earlier releases scored validation text without asking whether the model had trained on it."""
    if not (status.holds and "fault" in record):
        return status
    trained_on = upgrade_lineage(record["lineage"], request.model_folder, list(request.sources))["trained_on"]
    if any(find_overlap(trained_on, ShardReader(data, "val")) for data in request.sources):
        return Status("out of date", "was made on text that the model may have been trained on")
    return status


def _trained_on(lineage: Mapping[str, Any], model: Path, at_hand: Sequence[Path]) -> Iterator[TrainedOn]:
    """Descriptions of each source, from the least detailed to the most."""
    sources, copies = dict(lineage.get("sources", {})), {}
    for run, info in runs_behind(lineage, model):
        with suppress(UserError, ValueError, KeyError):
            sources |= {source["fingerprint"]: source["location"] for source in sources_of(info, run)}
            copy = Manifest.model_validate(read_json(run / "data_manifest.json"))
            copies[copy.fingerprint] = copy
    for fingerprint, location in sources.items():
        name, place = Path(location).name, short_hash(str(Path(location).resolve()))
        # With nothing else known, other data at the same path is suspect.
        yield {"name": name, "fingerprint": fingerprint, "val_fraction": 0, "unit": None, "hashes": place}
        if manifest := copies.get(fingerprint):
            yield describe_training_data(name, manifest, None) | _task_of(manifest)
        for folder in [*at_hand, *([] if is_url(location) else [Path(location).absolute()])]:
            with suppress(UserError):
                if (manifest := read_manifest(folder)).fingerprint == fingerprint:
                    yield describe_training_data(name, manifest, ShardReader(folder, "train"))
                    break


def _task_of(manifest: Manifest) -> dict[str, Any]:
    """The task and its hardest trained difficulty, from the generator's settings, since task.json may be gone."""
    with suppress(UserError, ValueError):  # a plugin's generator may not be loaded
        if manifest.task:
            keys = {key: value for key, value in manifest.settings["generator"].items() if key != "plugin_code"}
            return {"task": manifest.task.name, "hardest": max(build_generator(keys, 0).trained())}
    return {}
