"""`train.teacher`: the model whose distribution a run learns. Each rank holds all of it, outside DeepSpeed."""

from pathlib import Path
from typing import Any

from looped_common.errors import UserError
from pipeline.inference.loading import identify_model, open_parent, refuse_hidden_state
from pipeline.model import LoopedLM, ModelError, ModelFolder, load_model
from pipeline.model.cost import model_cost
from pipeline.train.config import RunConfig


def has_teacher(config: RunConfig) -> bool:
    """Whether the run names a teacher that is there. A plan may be made before it is."""
    return bool(config.train.teacher and identify_model(config.train.teacher))


def open_teacher(config: RunConfig) -> ModelFolder:
    """The teacher, with its plugins loaded. Those that the run uses itself need no further trust."""
    try:
        folder = open_parent(str(config.train.teacher))
    except (UserError, ModelError) as error:
        raise UserError(f"train.teacher: {error}") from error
    foreign = [str(file) for code, file in folder.plugin_files().items() if code not in config.codes]
    if foreign and not config.run.trust_code:
        raise UserError(
            f"train.teacher: needs to run {', '.join(foreign)}; read it, and if you trust it, set run.trust_code=true"
        )
    folder.load_plugins(trust_code=True)
    return folder


def describe_teacher(config: RunConfig, seq_len: int) -> dict[str, Any]:
    """The teacher as run.json holds it."""
    folder, path = open_teacher(config), str(config.train.teacher)
    loops = config.train.teacher_loops or folder.config.shape.loops
    return {
        "path": str(Path(path).expanduser()),
        "run_id": folder.lineage.get("run_id"),
        "step": folder.lineage.get("step"),
        "loops": loops,
        "content_sha256": identify_model(path),
        "flops_per_token": model_cost(folder.config, seq_len).forward_flops(loops),
    }


def load_teacher(config: RunConfig) -> LoopedLM:
    folder = open_teacher(config)
    teacher = load_model(folder.path, trust_code=True, allow_changed_code=config.run.allow_changed_code)
    refuse_hidden_state(teacher, folder)
    return teacher.requires_grad_(False)
