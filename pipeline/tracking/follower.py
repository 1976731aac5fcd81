"""Syncing one folder again and again, at little cost while nothing changes."""

from pathlib import Path

from pipeline.tracking.sources import Source, find_sources
from pipeline.tracking.store import EmbeddedStore, Store
from pipeline.tracking.syncing import Outcome, mirror_sources

INTERVAL_SECONDS = 30.0


class Follower:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._stamps: dict[Source, object] = {}

    def catch_up(self, store: Store) -> Outcome | None:
        """Mirror what has changed since the last call that succeeded; None if nothing has."""
        if isinstance(store, EmbeddedStore) and not store.exists():
            self._stamps.clear()
        stamps = {source: source.stamp() for source in find_sources(self._folder)}
        changed = [source for source, stamp in stamps.items() if stamp != self._stamps.get(source)]
        outcome = mirror_sources(changed, store) if changed else None
        self._stamps = stamps
        return outcome
