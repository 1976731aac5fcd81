"""The data that a training config asks for."""

from data_prep import Recipe
from looped_common.bundled import find_config
from looped_common.settings import merge, read_tree, validate
from pipeline.train.config import RunConfig


def data_recipe(config: RunConfig) -> Recipe | None:
    """`data.recipe`, a recipe's name or one written in place, aimed at `data.path`."""
    given = config.data.recipe
    if given is None or config.data.path is None:
        return None
    tree = dict(given) if isinstance(given, dict) else {"extends": given}
    parent = tree.pop("extends", None)
    tree = merge(read_tree(find_config(parent)) if parent else {}, tree | {"out": config.data.path})
    return validate(Recipe, tree, "data.recipe")
