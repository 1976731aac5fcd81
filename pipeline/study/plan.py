"""What a run will be and what it will cost, from its config alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from data_prep import Manifest, local_folder, read_manifest
from data_prep.manifest import id_type
from data_prep.shards import RecordFormat
from looped_common.settings import Settings, Tree
from pipeline.execute.jobs import data_recipe
from pipeline.model.cost import as_run, count_parameters, forward_flops_per_token
from pipeline.report.arms import SAME_BUDGET
from pipeline.runtime.devices import GPUS
from pipeline.runtime.run_folder import RunFolder
from pipeline.study.arms import Study
from pipeline.study.pending import PendingWork, check_study
from pipeline.study.tuning import most_trials
from pipeline.train.config import RunConfig
from pipeline.train.cost import mean_flops_per_token, teacher_flops, training_flops
from pipeline.train.freezing import count_trainable
from pipeline.train.job import count_steps, run_dir
from pipeline.train.memory import fit_batch, optimizer_state_bytes
from pipeline.train.optimizers import assign_rules
from pipeline.train.parents import inherited_by
from pipeline.train.probe import describe_untrained
from pipeline.train.teacher import has_teacher

Plan = dict[str, Any]
_DEFAULT_SEQ_LEN = 2048


class Hardware(Settings):
    """What the estimates assume."""

    gpus: PositiveInt | None = None  # by default 8, or as many as divide the batch
    device: Literal["cuda", "cpu"] = "cuda"
    mfu: float = Field(0.4, gt=0, le=1)
    gpu: str = "H100"  # supplies `peak_tflops` and `memory_gb`, unless they are given
    peak_tflops: PositiveFloat = GPUS["H100"].peak_tflops
    memory_gb: PositiveFloat = GPUS["H100"].memory_gb

    @model_validator(mode="before")
    @classmethod
    def _look_up_gpu(cls, given: Tree) -> Tree:
        names = {name.lower(): name for name in GPUS}
        if (name := names.get(str(given.get("gpu", "H100")).lower())) is None:
            raise ValueError(f"--gpu: choose from {', '.join(GPUS)}, or give --peak-tflops and --memory-gb instead")
        return GPUS[name]._asdict() | given | {"gpu": name}


def plan_run(config: RunConfig, hardware: Hardware) -> Plan:
    model, layout, train = config.skeleton(), as_run(config.model), config.train
    gpus = hardware.gpus or max(count for count in range(1, 9) if train.global_batch % count == 0)
    seq_len, run = sequence_length(config), RunFolder(run_dir(config))
    steps, inherited = count_steps(config, run, seq_len), inherited_by(config, seq_len)
    tokens = steps and steps * train.global_batch * seq_len
    total = steps and training_flops(config, seq_len, steps, inherited)
    flops, trained_by = mean_flops_per_token(config, seq_len), Counter({"muon": 0, "adamw": 0})
    for name, rule in assign_rules(model, config.optim, config.codes).items():
        trained_by[rule.name] += model.get_parameter(name).numel()
    parameters, adapters = count_parameters(model), count_parameters(*model.adapters)
    capacity = hardware.memory_gb * 1e9
    fit = fit_batch(config, seq_len, steps or 1, gpus, hardware.device, capacity)
    shape, memory = fit.shape, fit.memory
    warnings = [*config.cautions(), describe_untrained(config)]
    if memory.total > capacity:
        warnings.append(fit.describe_excess(capacity))
    if train.fork_from and not inherited.steps:
        warnings.append("train.fork_from: is no checkpoint yet, so every step is priced as one of this run's")
    if train.teacher and not has_teacher(config):
        warnings.append("train.teacher: is no model folder yet, so its FLOPs and its memory are left out")
    return {
        "name": config.experiment().name,
        "run_dir": str(run.path),
        "family": config.model.family,
        "layout": config.model.layout,
        "physical_depth": layout.physical_depth,
        "executed_depth": layout.executed_depth(layout.loops),
        "parameters": parameters,
        "trunk_parameters": parameters - adapters,
        "adapter_parameters": adapters,
        "trainable_parameters": count_trainable(model),
        **{f"{name}_parameters": count for name, count in trained_by.items()},
        "trained_by": dict(trained_by),
        "flops_per_token": flops,
        "teacher_flops_per_token": teacher_flops(config, seq_len),
        "inference_flops_per_token": forward_flops_per_token(model, seq_len),
        "seq_len": seq_len,
        "global_batch": train.global_batch,
        "steps": steps,
        "tokens": tokens,
        "flops": total,
        **hardware.model_dump(),
        "gpus": gpus,
        "micro_batch": shape.micro_batch,
        "accumulation": shape.accumulation,
        "most_loops": fit.paths.loops,
        "sources": _sources(config, (steps or 0) * train.global_batch, seq_len),
        "memory_bytes": memory.total,
        "memory": asdict(memory),
        "checkpoint_bytes": 4 * parameters + optimizer_state_bytes(model, config),
        "data_bytes": steps
        and steps * train.global_batch * RecordFormat(seq_len, id_type(config.model.vocab_size)).size,
        "gpu_hours": total and (total - inherited.flops) / (hardware.mfu * hardware.peak_tflops * 1e12) / 3600,
        "warnings": list(filter(None, warnings)),
    }


def plan_study(study: Study, hardware: Hardware) -> Plan:
    check_study(study)
    arms: dict[str, Plan] = {
        arm.name: plan_run(arm.config, hardware) | {"name": arm.name, "baseline": arm.baseline} for arm in study.arms
    }
    # The best trial is the arm's first seed, so it is not counted twice.
    runs = [arm.name for arm, _ in study.runs()] + [arm.name for arm in study.arms for _ in arm.tune[1:]]
    contests = [question.baselines for question in study.questions] or [{arm.name: arm.baseline for arm in study.arms}]
    unfair = [_inequalities({name: arms[name] for name in each}) for each in contests if any(each.values())]
    cautions = [f"{name}: {caution}" for name, plan in arms.items() for caution in plan["warnings"]]
    extensions = PendingWork(study).extensions if study.is_tuned else 0
    more = {arm.name: most_trials(arm.tune, extensions) - len(arm.tune) for arm in study.arms}
    return {
        "study": study.name,
        "seeds": study.settings.seeds,
        "runs": len(runs),
        "trials": sum(len(arm.tune) for arm in study.arms),
        "gpu_hours": sum(arms[name]["gpu_hours"] or 0 for name in runs),
        "extend_tuning": extensions,
        "most_extra_trials": sum(more.values()),
        "most_extra_gpu_hours": sum(count * (arms[name]["gpu_hours"] or 0) for name, count in more.items()),
        "arms": list(arms.values()),
        "warnings": [*(warning for warnings in unfair for warning in warnings), *cautions],
    }


def _inequalities(arms: Mapping[str, Plan]) -> list[str]:
    """What would make a comparison of the arms unfair. Equal FLOPs make it fair, whatever the tokens and depths."""
    flops = [plan["flops"] or 0 for plan in arms.values()]
    if min(flops) > (1 - SAME_BUDGET) * max(flops):
        return []
    warnings = []
    for key in ("tokens", "executed_depth"):
        groups: dict[int, list[str]] = {}
        for name, plan in arms.items():
            groups.setdefault(plan[key] or 0, []).append(name)
        if len(groups) > 1:
            listed = "; ".join(f"{value:,} in {', '.join(names)}" for value, names in groups.items())
            warnings.append(f"the arms differ in {key.replace('_', ' ')}: {listed}")
    return warnings


def sequence_length(config: RunConfig) -> int:
    """The data's sequence length or, if the data is not there yet, the configured one."""
    recipe = data_recipe(config)
    if manifest := config.data.main and _manifest(config.data.main, config):
        return manifest.seq_len
    return recipe.seq_len if recipe else config.model.max_position_embeddings or _DEFAULT_SEQ_LEN


def _sources(config: RunConfig, sequences: int, seq_len: int) -> list[Plan]:
    """What the run takes from each source. `epochs` is known only once the data is there."""
    sources, weights = [], config.data.weights
    for location, weight in weights.items():
        share, manifest = weight / sum(weights.values()), _manifest(location, config)
        epochs = manifest and share * sequences / max(manifest.sequences("train"), 1)
        sources.append(
            {"location": location, "share": share, "tokens": round(share * sequences) * seq_len, "epochs": epochs}
        )
    return sources


def _manifest(location: str, config: RunConfig) -> Manifest | None:
    folder = local_folder(location, config.data.cache, shards=False)
    return read_manifest(folder) if (folder / "manifest.json").is_file() else None
