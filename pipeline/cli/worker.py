"""The training worker as launch/accelerate.sh starts it, which accepts every name that `looped train` does."""

from typing import TYPE_CHECKING

from looped_common.processes import exit_at_once
from looped_common.settings import Tree
from pipeline.train.worker import main

if TYPE_CHECKING:
    from pipeline.train.config import RunConfig


def _load_config(name: str, overrides: Tree) -> "RunConfig":
    from pipeline.study.lookup import load_config  # brings torch, so not before the worker handles signals

    return load_config(name, overrides)


if __name__ == "__main__":
    exit_at_once(main(_load_config))
