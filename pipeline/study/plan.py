"""What a run will be and what it will cost, from its config alone."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from data_prep import read_manifest
from data_prep.manifest import id_type
from data_prep.shards import RecordFormat
from looped_common.settings import Settings
from pipeline.devices import PEAK_TFLOPS
from pipeline.execute.jobs import data_recipe
from pipeline.model.cost import count_parameters, forward_flops_per_token, skeleton
from pipeline.study.arms import Study
from pipeline.study.running import check_study
from pipeline.train.batches import BatchShape
from pipeline.train.config import RunConfig, arm_name, run_dir
from pipeline.train.cost import estimate_memory, optimizer_state_bytes, training_flops_per_token
from pipeline.train.draws import draw_paths
from pipeline.train.optimizer import parameter_groups

Plan = dict[str, Any]
_SAMPLED_STEPS = 200
_DEFAULT_SEQ_LEN = 2048


class Hardware(Settings):
    """What the estimates assume."""

    gpus: PositiveInt | None = None  # by default 8, or as many as divide the batch
    device: Literal["cuda", "cpu"] = "cuda"
    mfu: float = Field(0.4, gt=0, le=1)
    peak_tflops: PositiveFloat = PEAK_TFLOPS["H100"]


def plan_run(config: RunConfig, hardware: Hardware) -> Plan:
    model, layout, train = skeleton(config.model), config.model.shape, config.train
    gpus = hardware.gpus or max(count for count in range(1, 9) if train.global_batch % count == 0)
    shape, seq_len = BatchShape.derive(train, gpus), _seq_len(config)
    steps = config.total_steps(seq_len)
    tokens = steps and steps * train.global_batch * seq_len
    is_random = train.loop_sampling != "fixed" or config.model.variant == "loopformer"
    paths = [draw_paths(config, step + 1) for step in range(_SAMPLED_STEPS if is_random else 1)]
    flops = round(fmean(training_flops_per_token(model, seq_len, path, train.backprop_loops) for path in paths))
    groups = parameter_groups(model, config.optim)
    parameters, adapters = count_parameters(model), count_parameters(*model.adapters)
    memory = estimate_memory(model, config, seq_len, gpus, hardware.device)
    return {
        "name": arm_name(config),
        "run_dir": str(run_dir(config)),
        "family": config.model.family,
        "layout": config.model.layout,
        "physical_depth": layout.executed_depth(1),
        "executed_depth": layout.executed_depth(layout.loops),
        "parameters": parameters,
        "trunk_parameters": parameters - adapters,
        "adapter_parameters": adapters,
        **{f"{name}_parameters": sum(p.numel() for p in groups.get(name, {}).values()) for name in ("muon", "adamw")},
        "flops_per_token": flops,
        "inference_flops_per_token": forward_flops_per_token(model, seq_len),
        "seq_len": seq_len,
        "global_batch": train.global_batch,
        "steps": steps,
        "tokens": tokens,
        **hardware.model_dump(),
        "gpus": gpus,
        "micro_batch": shape.micro_batch,
        "accumulation": shape.accumulation,
        "memory_bytes": memory.total,
        "memory": asdict(memory),
        "checkpoint_bytes": 4 * parameters + optimizer_state_bytes(model, config),
        "data_bytes": steps
        and steps * train.global_batch * RecordFormat(seq_len, id_type(config.model.vocab_size)).size,
        "gpu_hours": tokens and tokens * flops / (hardware.mfu * hardware.peak_tflops * 1e12) / 3600,
        "warnings": config.cautions(),
    }


def plan_study(study: Study, hardware: Hardware) -> Plan:
    check_study(study)
    arms: dict[str, Plan] = {
        arm.name: plan_run(arm.config, hardware) | {"name": arm.name, "baseline": arm.baseline} for arm in study.arms
    }
    runs = [arm.name for arm, _ in study.runs()]
    cautions = [f"{name}: {caution}" for name, plan in arms.items() for caution in plan["warnings"]]
    return {
        "study": study.name,
        "seeds": study.settings.seeds,
        "runs": len(runs),
        "gpu_hours": sum(arms[name]["gpu_hours"] or 0 for name in runs),
        "arms": list(arms.values()),
        "warnings": [*_inequalities(arms), *cautions],
    }


def _inequalities(arms: Mapping[str, Plan]) -> list[str]:
    """What would make a comparison of the arms unfair."""
    warnings = []
    for key in ("tokens", "executed_depth"):
        groups: dict[int, list[str]] = {}
        for name, plan in arms.items():
            groups.setdefault(plan[key] or 0, []).append(name)
        if len(groups) > 1:
            listed = "; ".join(f"{value:,} in {', '.join(names)}" for value, names in groups.items())
            warnings.append(f"the arms differ in {key.replace('_', ' ')}: {listed}")
    return warnings


def _seq_len(config: RunConfig) -> int:
    """The data's, if it is there yet."""
    recipe = data_recipe(config)
    if config.data.path and (Path(config.data.path).expanduser() / "manifest.json").is_file():
        return read_manifest(config.data.path).seq_len
    return recipe.seq_len if recipe else config.model.max_position_embeddings or _DEFAULT_SEQ_LEN
