"""Reading the runs and checkpoints of earlier releases, which did not record what their weights had cost."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from looped_common.errors import UserError
from looped_common.files import read_json
from looped_common.settings import validate
from pipeline.model import ModelFolder
from pipeline.model.cost import Cost, model_cost
from pipeline.runtime.migrations import runs_behind, upgrade_recipe
from pipeline.runtime.run_folder import RunFolder
from pipeline.train.config import RunConfig
from pipeline.train.cost import mean_flops_per_token

_PRICED_KEYS: tuple[str, ...] = ("train.loop_sampling", "train.loop_ramp", "train.backprop_loops", "train.objective")
_PRICED_KEYS += ("train.trainable", "train.teacher", "train.teacher_loops")


def flops_of_run(run: RunFolder) -> int:
    """The FLOPs of a run's final weights, with the steps that a fork inherits."""
    info = run.info()
    return info.get("flops") or _add_up(list(runs_behind({"run_id": info["id"]}, run.path)), info["steps"])


def flops_of_checkpoint(checkpoint: ModelFolder, fork: RunConfig, seq_len: int) -> int:
    lineage = checkpoint.lineage
    if "flops" in lineage:
        return lineage["flops"]
    if runs := list(runs_behind(lineage, checkpoint.path)):
        return _add_up(runs, lineage["step"])
    trained = upgrade_recipe(lineage["recipe"])
    as_parent = fork.updated({key: trained[key] for key in _PRICED_KEYS} | {"model.layout": checkpoint.config.layout})
    return lineage["tokens"] * mean_flops_per_token(as_parent, seq_len)


def cost_of(run: RunFolder) -> Cost:
    """A run's `Cost`. 0.1.0 recorded none, but had no plugins either, so its models can be built."""
    info = run.info()
    if "cost" not in info:
        return model_cost(_config(run).model, _seq_len(run))
    if "loops" in (cost := dict(info["cost"])):
        return Cost(**cost)
    # 0.2.0 kept one loop's work, and that of each lag of the history in reach.
    loop, lag, window = (cost.pop(key) for key in ("loop", "lag", "history_window"))
    return Cost(**cost, loops=[loop + lag * min(window, max(done - 1, 0)) for done in range(2 * window + 4)], passes=[])


def recount_flops(run: RunFolder, describe: Callable[[], dict[str, Any]]) -> None:
    """0.2.0 counted each of a plugin's matrices as used once a loop. Correct a run's record if that was wrong."""
    info = run.info() if run.exists() else {}
    if (
        "lag" in info.get("cost", {})
        and info["recipe"]["plugins"]
        and not (info["parent"] or {}).get("sequences_taken")
    ):
        now, loops = describe(), range(1, len(cost_of(run).loops))
        if [*map(Cost(**now["cost"]).forward_flops, loops)] != [*map(cost_of(run).forward_flops, loops)]:
            run.update({key: now[key] for key in ("cost", "flops", "flops_per_token")})


def check_no_earlier_schedule(config: RunConfig) -> None:
    """The paper's built-in configs decayed to zero in 0.1.0, so the same command would now mean another run."""
    if config.optim.final_lr != 0.1 or config.run.dir or config.run.beside_earlier:
        return
    root, settings = Path(config.run.root).expanduser(), (config, config.updated({"optim.final_lr": 0}))
    now, earlier = (RunFolder(root / each.experiment().folder_name) for each in settings)
    if not now.exists() and earlier.has_begun() and "cost" not in earlier.info():
        raise UserError(
            f"{earlier.path}: is this run with a learning rate that decays to zero, where the config now ends at "
            "0.1 of the peak; add optim.final_lr=0 to go on with it, or run.beside_earlier=true to start the new one"
        )


def _add_up(runs: Sequence[tuple[Path, dict[str, Any]]], step: int) -> int:
    """The cost by `step` of the first of `runs`, each of which started from the next."""
    run, info = RunFolder(runs[0][0]), runs[0][1]
    fork = info["parent"] if info["parent"] and info["parent"]["kind"] == "fork_from" else {"step": 0}
    tokens = info["recipe"]["train.global_batch"] * _seq_len(run)
    rate = info.get("flops_per_token") or mean_flops_per_token(_config(run), _seq_len(run))
    if "flops_per_token" in fork:  # 0.2.0 averaged the parent's rate into the run's
        rate = (rate * info["steps"] - fork["flops_per_token"] * fork["step"]) / (info["steps"] - fork["step"])
    if fork["step"] and runs[1:]:
        inherited = _add_up(runs[1:], fork["step"])
    else:
        inherited = fork["step"] * tokens * fork.get("flops_per_token", rate)
    return round(inherited + (step - fork["step"]) * tokens * rate)


def _config(run: RunFolder) -> RunConfig:
    return validate(RunConfig, run.config(), str(run.path))


def _seq_len(run: RunFolder) -> int:
    return read_json(run.path / "data_manifest.json")["seq_len"]
