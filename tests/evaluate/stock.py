"""Stock lm-evaluation-harness on a transformers model: the oracle of the tests and the peer of the benchmark."""

import json
from pathlib import Path

import datasets
import lm_eval
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import pipeline.evaluate

_FOLDERS = ("sciq", "arc", "piqa", "winogrande", "openbookqa", "hellaswag", "commonsense_qa")
_SHAPE = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")


def stock_tasks(names, task_data, scratch):
    """The harness's task objects under Looped's names, changed only in where their data is."""
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    folders = [Path(lm_eval.tasks.__file__).with_name(folder) for folder in _FOLDERS]
    folders.append(Path(pipeline.evaluate.__file__).with_name("definitions"))
    manager = TaskManager(include_path=folders, include_defaults=False)
    tasks = {}
    for name in names:
        entry = manager.task_index[name.replace("bbh/", "bbh_mc_")]
        local = {
            "include": str(entry.yaml_path),
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": {"test": str(task_data / f"{name}.jsonl")}, "cache_dir": str(scratch)},
            "training_split": None,
            "validation_split": None,
            "test_split": "test",
        }
        path = scratch / f"{entry.name}.yaml"
        path.write_text(json.dumps(local))
        (tasks[name],) = manager.load([str(path)])["tasks"].values()
    return tasks


def stock_results(lm, tasks, limit=None):
    """For each task, its metrics and each item's log-probabilities."""
    by_own_name = {task.config.task: task for task in tasks.values()}
    output = lm_eval.evaluate(lm, {"tasks": by_own_name}, limit=limit, bootstrap_iters=0, log_samples=True)
    results = {}
    for name, task in tasks.items():
        metrics, samples = output["results"][task.config.task], output["samples"][task.config.task]
        results[name] = (
            {metric: metrics[f"{metric},none"] for metric in ("acc", "acc_norm") if f"{metric},none" in metrics},
            [[logprob for logprob, _ in sample["filtered_resps"]] for sample in samples],
        )
    return results


def unrolled_lm(model, loops, tokenizer_file, eos_token, batch_size):
    """A plain looped Qwen as transformers' Qwen3, with the core's layers listed `loops` times."""
    config = model.config
    twin = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(
            **{key: getattr(config, key) for key in _SHAPE},
            num_hidden_layers=len(model.blocks),
            rms_norm_eps=config.rms_norm_eps,
            rope_parameters={"rope_type": "default", "rope_theta": config.rope_theta},
            use_cache=False,
        )
    )
    twin.model.embed_tokens.load_state_dict(model.embed_tokens.state_dict())
    twin.model.norm.load_state_dict(model.norm.state_dict())
    twin.lm_head.load_state_dict(model.lm_head.state_dict())
    layers = list(twin.model.layers)
    for layer, block in zip(layers, model.blocks, strict=True):
        layer.load_state_dict(block.state_dict())
    first, last = len(model.prelude), len(model.prelude) + len(model.core)
    twin.model.layers = torch.nn.ModuleList(layers[:first] + layers[first:last] * loops + layers[last:])
    twin.config.num_hidden_layers = len(twin.model.layers)
    twin.config.layer_types = ["full_attention"] * len(twin.model.layers)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file), eos_token=eos_token)
    twin.to(model.embed_tokens.weight.device).eval()
    return HFLM(twin, tokenizer=tokenizer, batch_size=batch_size, max_length=config.context_length)
