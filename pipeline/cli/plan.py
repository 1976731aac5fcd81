"""`looped plan`."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from looped_common.errors import UserError
from looped_common.progress import format_bytes, format_count, warn
from looped_common.tables import print_table
from pipeline.cli.shared import Overrides, from_options

if TYPE_CHECKING:
    from pipeline.study.plan import Plan

app = typer.Typer()
_OPTIMIZERS = {"muon": "Muon", "adamw": "AdamW"}


@app.command()
def plan(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="CONFIG_OR_STUDY", help="A file, a built-in name or an arm's name.")],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    gpus: Annotated[int | None, typer.Option(help="GPUs in each run. Default: 8.")] = None,
    mfu: Annotated[float, typer.Option(help="The share of the peak rate that GPU-hours assume.")] = 0.4,
    gpu: Annotated[str, typer.Option(help="Their kind, such as A100, H200, B200 or GB200.")] = "H100",
    peak_tflops: Annotated[float | None, typer.Option(help="One GPU's peak. Default: that of --gpu.")] = None,
    memory_gb: Annotated[float | None, typer.Option(help="One GPU's memory. Default: that of --gpu.")] = None,
    device: Annotated[str, typer.Option(help="Estimate memory for cuda or cpu.")] = "cuda",
) -> None:
    """Show a config's or a study's sizes and costs, without data and without building the model."""
    from looped_common.settings import find_config, parse_overrides
    from pipeline.study.arms import is_study, load_study
    from pipeline.study.lookup import load_config
    from pipeline.study.plan import Hardware, plan_run, plan_study

    hardware, changes, path = from_options(Hardware, context.params), parse_overrides(overrides or []), None
    with suppress(UserError):  # `name` may be an arm's name
        path = find_config(name)
    if path and is_study(path):
        found = plan_study(load_study(name, changes), hardware)
    else:
        found = plan_run(load_config(name, changes), hardware)
    if as_json:
        print(json.dumps(found, indent=2))
    elif "arms" in found:
        _show_study(found)
    else:
        _show_run(found)
    for warning in found["warnings"]:
        warn(warning)


def _show_run(run: "Plan") -> None:
    memory = ", ".join(f"{part.replace('_', ' ')} {format_bytes(size)}" for part, size in run["memory"].items() if size)
    rows = {
        "layout": f"{run['layout']}: physical depth {run['physical_depth']}, executed depth {run['executed_depth']}",
        "parameters": "{parameters:,}: trunk {trunk_parameters:,}, adapters {adapter_parameters:,}".format(**run),
        "trained by": ", ".join(
            f"{_OPTIMIZERS.get(name, name)} {count:,}" for name, count in run["trained_by"].items()
        ),
        "FLOPs a token": f"{run['flops_per_token']:.3g} in training, {run['inference_flops_per_token']:.3g} forward",
        "batch": f"{run['global_batch']:,} sequences of {run['seq_len']:,} tokens = {run['gpus']} GPUs x "
        f"{run['accumulation']} micro-batches x {run['micro_batch']}",
        "memory a GPU": f"about {format_bytes(run['memory_bytes'])} at {run['most_loops']} loops: {memory}",
        "checkpoint": format_bytes(run["checkpoint_bytes"]),
    }
    if frozen := run["parameters"] - run["trainable_parameters"]:
        rows["trained by"] += f"; frozen {frozen:,}"
    if run["teacher_flops_per_token"]:
        rows["FLOPs a token"] += f"; training includes the teacher's {run['teacher_flops_per_token']:.3g}"
    if run["steps"]:
        rows["length"] = f"{run['steps']:,} steps, {format_count(run['tokens'])} tokens, {run['flops']:.3g} FLOPs"
        rows["data"] = format_bytes(run["data_bytes"])
        for number, source in enumerate(run["sources"], 1):
            epochs = "not prepared yet" if source["epochs"] is None else f"{source['epochs']:.3g} epochs"
            rows[f"source {number}"] = f"{source['location']}: {format_count(source['tokens'])} tokens, {epochs}"
        rows["GPU-hours"] = f"{run['gpu_hours']:,.1f} {_assumed(run)}"
    print(run["name"])
    for label, text in (rows | {"run folder": run["run_dir"]}).items():
        print(f"  {label:<14} {text}")


def _show_study(study: "Plan") -> None:
    print_table(
        {
            "arm": arm["name"],
            "baseline": arm["baseline"] or "",
            "layers": arm["physical_depth"],
            "executed": arm["executed_depth"],
            "parameters": f"{arm['parameters']:,}",
            "adapters": f"{arm['adapter_parameters']:,}",
            "FLOPs/token": format_count(arm["flops_per_token"]).replace("B", "G"),
            "tokens": format_count(arm["tokens"] or 0),
            "FLOPs": f"{arm['flops'] or 0:.3g}",
            "memory": format_bytes(arm["memory_bytes"]),
            "GPU-hours": f"{arm['gpu_hours'] or 0:,.1f}",
        }
        for arm in study["arms"]
    )
    first = study["arms"][0]
    trials = f" ({study['trials']} of them trials for tuning)" if study["trials"] else ""
    print(f"{study['runs']} runs{trials}, {study['gpu_hours']:,.1f} GPU-hours {_assumed(first)}.")
    if more := study["most_extra_trials"]:
        print(
            f"Where a best value lies at the edge, that list is extended by at most {study['extend_tuning']} values: "
            f"up to {more} more trials, and {study['most_extra_gpu_hours']:,.1f} more GPU-hours at the first's price."
        )
    print(f"Memory is for each of {first['gpus']} GPUs. `looped plan ARM` gives a built-in arm in full.")


def _assumed(run: "Plan") -> str:
    return f"at {run['mfu']:.0%} of {run['peak_tflops']:g} TFLOP/s"
