"""Stock lm-evaluation-harness on a transformers model: the oracle of the tests and the peer of the benchmark."""

import copy
import json
from functools import cache
from pathlib import Path

import datasets
import lm_eval
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from pipeline.convert.exporting import export_model
from pipeline.evaluate.catalog import DEFINITIONS

_FOLDERS = ("sciq", "arc", "piqa", "winogrande", "openbookqa", "hellaswag", "commonsense_qa")
_FOLDERS += ("gsm8k", "lambada", "wikitext")
_SHAPE = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")


def stock_tasks(names, task_data, scratch, **changes):
    """The harness's task objects under Looped's names, changed only in where their data is, and by `changes`."""
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    manager, tasks = _manager(), {}
    for name in names:
        source = Path(name) if name.endswith(".yaml") else manager.task_index[name.replace("bbh/", "bbh_mc_")].yaml_path
        name = source.stem if name.endswith(".yaml") else name
        files = {"test": task_data / f"{name}.jsonl", "train": task_data / f"{name}.fewshot.jsonl"}
        files = {split: str(path) for split, path in files.items() if path.exists()}
        local = {
            "include": str(source),
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": files, "cache_dir": str(scratch)},
            "training_split": "train" if "train" in files else None,
            "validation_split": None,
            "test_split": "test",
        }
        path = scratch / f"stock-{source.stem}.yaml"
        path.write_text(json.dumps(local | changes))
        (tasks[name],) = manager.load([str(path)])["tasks"].values()
    return tasks


@cache
def _manager():
    folders = [Path(lm_eval.tasks.__file__).with_name(folder) for folder in _FOLDERS]
    return TaskManager(include_path=[*folders, DEFINITIONS], include_defaults=False)


def stock_results(lm, tasks, limit=None, shots=None, **more):
    """For each task, its metrics under Looped's names, and each item's log-probabilities or generated text."""
    options = {"limit": limit, "num_fewshot": shots, "bootstrap_iters": 0, "task_manager": _manager()}
    output = lm_eval.simple_evaluate(lm, tasks=list(tasks.values()), **options, **more)
    results = {}
    for name, task in tasks.items():
        found, samples = output["results"][task.config.task], output["samples"][task.config.task]
        filters = list(dict.fromkeys(sample["filter"] for sample in samples))
        keys = [key for key in found if "," in key and "_stderr" not in key]
        metrics = {key.replace(",", "/") if len(filters) > 1 else key.partition(",")[0]: found[key] for key in keys}
        responses = ([first for first, *_ in sample["resps"]] for sample in samples if sample["filter"] == filters[0])
        results[name] = metrics, [[each[0] if isinstance(each, tuple) else each for each in own] for own in responses]
    return results


def exported_lm(folder, loops, out, batch_size):
    """`looped export --unroll`, loaded as any user of the harness would."""
    export_model(folder, out, unroll=loops)
    return HFLM(str(out), dtype="float32", batch_size=batch_size, device="cuda" if torch.cuda.is_available() else "cpu")


def unrolled_lm(model, loops, tokenizer_file, eos_token, batch_size):
    """A plain looped Qwen as transformers' Qwen3, with the core's layers listed `loops` times."""
    config = model.config
    twin = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(
            **{key: getattr(config, key) for key in _SHAPE},
            num_hidden_layers=len(model.blocks),
            rms_norm_eps=config.rms_norm_eps,
            rope_parameters={"rope_type": "default", "rope_theta": config.rope_theta},
        )
    )
    twin.model.embed_tokens.load_state_dict(model.embed_tokens.state_dict())
    twin.model.norm.load_state_dict(model.norm.state_dict())
    twin.lm_head.load_state_dict(model.lm_head.state_dict())
    layers = list(twin.model.layers)
    for layer, block in zip(layers, model.blocks, strict=True):
        layer.load_state_dict(block.state_dict())
    first, last = len(model.prelude), len(model.prelude) + len(model.core)
    order = layers[:first] + layers[first:last] * loops + layers[last:]
    weights = {id(weight): weight for weight in twin.parameters()}  # shared by the copies
    twin.model.layers = torch.nn.ModuleList(copy.deepcopy(layer, dict(weights)) for layer in order)
    for index, layer in enumerate(twin.model.layers):
        layer.self_attn.layer_idx = index  # its slot in the cache
    twin.config.num_hidden_layers = len(twin.model.layers)
    twin.config.layer_types = ["full_attention"] * len(twin.model.layers)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file), eos_token=eos_token)
    twin.to(model.embed_tokens.weight.device).eval()
    return HFLM(twin, tokenizer=tokenizer, batch_size=batch_size, max_length=config.context_length)
