"""What a run's scores lead back to: its data sets, its model and its files."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModel, LoggedModelInput, LoggedModelOutput, Run
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from looped_common.yaml_files import dump_yaml
from pipeline.tracking.entry import Entry

_CONTEXT = "mlflow.data.context"
_EXTERNAL = "mlflow.model.isExternal"
_REPLACED_WHOLE = ("eval", "report")


def has_other_data(run: Run, entry: Entry) -> bool:
    """Whether `run` names data that the entry does not. The same data under another name is no contradiction."""
    return not _held_data(run) <= {(each.context, each.digest) for each in entry.datasets}


def _held_data(run: Run) -> set[tuple[str, str]]:
    ours = (each for each in run.inputs.dataset_inputs if any(tag.key == "looped" for tag in each.tags))
    return {(tag.value, each.dataset.digest) for each in ours for tag in each.tags if tag.key == _CONTEXT}


def log_datasets(client: MlflowClient, run: Run, entry: Entry) -> None:
    inputs = [
        DatasetInput(
            Dataset(each.name, each.digest, "local", json.dumps({"uri": each.path}), profile=json.dumps(each.profile)),
            [InputTag(_CONTEXT, each.context), InputTag("looped", "true")],
        )
        for each in entry.datasets
        if (each.context, each.digest) not in _held_data(run)
    ]
    if inputs:
        client.log_inputs(run.info.run_id, inputs)


def logged_models(client: MlflowClient, run: Run) -> list[LoggedModel]:
    models = client.search_logged_models([run.info.experiment_id], f"source_run_id = '{run.info.run_id}'")
    return [model for model in models if "looped.model" in model.tags]


def log_model(client: MlflowClient, run: Run, entry: Entry, params: Mapping[str, str]) -> str | None:
    """An external model, in MLflow's terms: it names the folder, and the weights stay there."""
    if entry.model is None:
        return None
    run_id, tags = run.info.run_id, {_EXTERNAL: "true", "looped.model": entry.model.path}
    model = next(iter(logged_models(client, run)), None) or client.create_logged_model(
        run.info.experiment_id, re.sub(r"[/:.%\"']", "_", entry.name), run_id, tags, dict(params), "LoopedLM"
    )
    if model.status == "READY" and model.tags["looped.model"] == entry.model.path:
        return model.model_id
    with TemporaryDirectory() as folder:
        card = {"model_id": model.model_id, "run_id": run_id, "flavors": {}}
        card["metadata"] = {_EXTERNAL: True, "folder": entry.model.path}
        Path(folder, "MLmodel").write_text(dump_yaml(card), encoding="utf-8")
        client.log_model_artifacts(model.model_id, folder)
    links = client.get_run(run_id)
    if model.model_id not in {link.model_id for link in (*links.inputs.model_inputs, *links.outputs.model_outputs)}:
        if entry.kind == "run":
            client.log_outputs(run_id, [LoggedModelOutput(model.model_id, entry.model.step)])
        else:
            client.log_inputs(run_id, models=[LoggedModelInput(model.model_id)])
    client.set_logged_model_tags(model.model_id, tags)
    client.finalize_logged_model(model.model_id, "READY")
    return model.model_id


def log_artifacts(client: MlflowClient, run: Run, artifacts: Mapping[str, bytes]) -> None:
    for old in client.list_artifacts(run.info.run_id):
        if old.path in _REPLACED_WHOLE:
            with suppress(MlflowException, NotImplementedError):  # not every artifact store can delete
                get_artifact_repository(run.info.artifact_uri, client.tracking_uri).delete_artifacts(old.path)
    with TemporaryDirectory() as folder:
        for name, content in artifacts.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        client.log_artifacts(run.info.run_id, folder)
