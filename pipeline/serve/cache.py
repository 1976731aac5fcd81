"""Keys and values of the tokens so far, in one slot for each executed block."""

import torch
from torch import Tensor

from pipeline.model import Layout, Site


class Cache:
    """A token's column is its position, so rows need no padding in front, and forgetting tokens costs nothing."""

    def __init__(self, layout: Layout, loops: int, capacity: int) -> None:
        self._first_coda_slot = layout.prelude + loops * layout.core
        self._capacity = capacity
        self._slots: dict[int, tuple[Tensor, Tensor]] = {}
        self._columns: slice | Tensor = slice(0, 0)
        self._seen = 0

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for slot in self._slots.values() for tensor in slot)

    def aim(self, columns: slice | Tensor, seen: int) -> None:
        """The next pass writes `columns` (a slice for all rows, or [batch, length]) and reads the first `seen`."""
        self._columns, self._seen = columns, seen

    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        # The coda has the same slots after whichever loop it runs.
        slot = self._first_coda_slot + site.layer if site.part == "coda" else site.depth
        if slot not in self._slots:
            # Zeros, because a masked NaN in unwritten memory would still spread.
            shape = (*keys.shape[:2], self._capacity, keys.shape[3])
            self._slots[slot] = keys.new_zeros(shape), values.new_zeros(shape)
        all_keys, all_values = self._slots[slot]
        for stored, new in ((all_keys, keys), (all_values, values)):
            if isinstance(self._columns, slice):
                stored[:, :, self._columns] = new
            else:
                stored.scatter_(2, self._columns[:, None, :, None].expand_as(new), new)
        return all_keys[:, :, : self._seen], all_values[:, :, : self._seen]

    def keep(self, rows: list[int]) -> None:
        for slot, (keys, values) in self._slots.items():
            self._slots[slot] = keys[rows], values[rows]


class ExitingCache:
    """For one token a row. A token that has left offers its last loop's keys and values at all deeper loops."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._deepest: dict[int, tuple[Site, Tensor, Tensor]] = {}  # by core layer
        self.left: Tensor | None = None  # bool [batch]

    def update(self, site: Site, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if site.part == "core":
            if self.left is not None:
                left, (_, last_keys, last_values) = self.left[:, None, None, None], self._deepest[site.layer]
                keys, values = torch.where(left, last_keys, keys), torch.where(left, last_values, values)
            self._deepest[site.layer] = site, keys, values
        return self._cache.update(site, keys, values)

    def fill(self, loops: int) -> None:
        """Write the slots of the loops that no row ran."""
        for site, keys, values in self._deepest.values():
            for further in range(1, loops - site.loop):
                deeper = site._replace(loop=site.loop + further, depth=site.depth + further * len(self._deepest))
                self._cache.update(deeper, keys, values)
