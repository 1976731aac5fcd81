"""`python -m pipeline.tracking.worker FOLDER [SECONDS]`: sync every SECONDS, and once when standard input ends."""

import os
import select
import sys
import traceback
from pathlib import Path

from looped_common.errors import UserError
from pipeline.tracking.connection import load_mlflow
from pipeline.tracking.follower import Follower
from pipeline.tracking.sources import kind_of
from pipeline.tracking.store import EmbeddedStore, find_store


def main(folder: Path, interval: float | None) -> str | None:
    """What went wrong in the last sync."""
    follower = Follower(folder)
    if interval is not None:
        load_mlflow()  # now, so that the last sync is quick however short the run
        # The first sync may have a store to create, so it comes as soon as there is a run.
        while not _input_ends_within(min(interval, 1)) and not kind_of(folder):
            pass
        while not _input_ends_within(0):
            _catch_up(follower, folder)
            _input_ends_within(interval)
    return _catch_up(follower, folder)


def _input_ends_within(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _catch_up(follower: Follower, folder: Path) -> str | None:
    try:
        store = find_store(folder)
        if isinstance(store, EmbeddedStore) and store.ui_elsewhere():
            return None
        outcome = follower.catch_up(store)
    except Exception as error:
        traceback.print_exc()
        return str(error) if isinstance(error, UserError) else f"the sync failed ({error!r})"
    return next(iter(outcome.skipped.values()), None) if outcome else None


if __name__ == "__main__":
    if problem := main(Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else None):
        print(" ".join(problem.split()), flush=True)
    os._exit(bool(problem))  # unloading MLflow takes most of a second
