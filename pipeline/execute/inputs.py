"""The data that a run needs: shards to train on, and the tasks."""

from typing import TYPE_CHECKING

from data_prep import Recipe
from looped_common.bundled import find_config
from looped_common.settings import merge, read_tree, validate
from pipeline.evaluate import EvalRequest

if TYPE_CHECKING:  # it would bring torch into `looped data prepare --cluster`
    from pipeline.train.config import RunConfig

TASK_DATA = "task-data"  # among the runs


def data_recipe(config: "RunConfig") -> Recipe | None:
    """`data.recipe`, a recipe's name or one written in place, aimed at `data.path`."""
    given = config.data.recipe
    if given is None or config.data.path is None:
        return None
    tree = dict(given) if isinstance(given, dict) else {"extends": given}
    parent = tree.pop("extends", None)
    tree = merge(read_tree(find_config(parent)) if parent else {}, tree | {"out": config.data.path})
    return validate(Recipe, tree, "data.recipe")


def snapshot_tasks(request: EvalRequest, download: bool) -> None:
    """Check the tasks now rather than after training and, if asked, copy their data from the Hub."""
    if request.task_names and request.task_data:
        from pipeline.evaluate.lookup import find_definitions
        from pipeline.evaluate.sources import check_files, fetch_tasks

        definitions = find_definitions(request.task_names, request.bbh_subtasks)
        (fetch_tasks if download else check_files)(definitions, request.task_data)
