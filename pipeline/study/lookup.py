"""From what was typed to a training config: a file, a built-in config, or an arm of a built-in study."""

import difflib

from looped_common.errors import UserError
from looped_common.settings import CONFIGS, Tree, find_config
from pipeline.study.arms import is_study, load_study
from pipeline.train.config import RunConfig, build_config
from pipeline.train.job import read_config_layers


def load_config(name: str, overrides: Tree) -> RunConfig:
    try:
        path = find_config(name)
    except UserError:
        if name.lower().endswith((".yaml", ".yml")):
            raise
        return build_config([*_built_in_arm(name), overrides], name)
    if is_study(path):
        raise UserError(f"{name}: is a study; run it with `looped study`, or name an arm that `looped plan` lists")
    layers = read_config_layers(path)
    if any("tokenizer" in layer for layer in layers):
        raise UserError(f"{name}: is a data recipe; give it to `looped data prepare`")
    return build_config([*layers, overrides], name)


def _built_in_arm(name: str) -> list[Tree]:
    """`qwen/4x7-lg` and `qwen-4x7-lg` are one name."""
    known = [path.relative_to(CONFIGS).with_suffix("").as_posix() for path in sorted(CONFIGS.rglob("*.yaml"))]
    for arm in load_study(CONFIGS / "studies" / "paper.yaml").arms:
        if arm.name == name.replace("/", "-", 1):
            return arm.layers
        known.append(arm.name)
    nearest = difflib.get_close_matches(name, known, n=1)
    advice = f"did you mean '{nearest[0]}'?" if nearest else "try qwen/4x7, or an arm from `looped plan history`"
    raise UserError(f"'{name}' is not a file, a built-in config or an arm of a built-in study; {advice}")
