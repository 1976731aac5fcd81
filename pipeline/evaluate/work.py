"""Scoring in units that are shared out among the ranks and stored as they finish."""

import json
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from looped_common.errors import UserError
from looped_common.files import atomic_file, sha256_json
from looped_common.progress import Progress, note
from pipeline.inference.depths import Depth, Exit, Stepwise, in_passes
from pipeline.runtime.devices import Ranks

# The most work that an interruption loses on each rank. A fixed size lets the batch size and rank count change.
UNIT_TOKENS = 16_384

ByDepth = dict[Depth, np.ndarray]


@dataclass(frozen=True)
class WorkUnit:
    content: str  # a hash of the tokens read and scored
    tokens: int
    score: Callable[[Sequence[Depth]], ByDepth]
    is_stepwise: bool | None = None  # whether it is for the `Stepwise` depths or for the others; by default, for all

    def lacks(self, depths: Sequence[Depth], known: ByDepth) -> list[Depth]:
        return [each for each in depths if each not in known and self.is_stepwise in (None, isinstance(each, Stepwise))]


@dataclass(frozen=True)
class Store:
    """A unit's file is named after the scorer and the content, so stale work is never found."""

    folder: Path
    scorer: str  # a hash of the weights, the config, the tokenizer, the precision and any change of code
    force: bool = False  # ignore stored work

    def name(self, unit: WorkUnit) -> str:
        return sha256_json([self.scorer, unit.content])[:32]

    def read(self, unit: WorkUnit) -> ByDepth:
        if self.force:
            return {}
        try:
            with (self.folder / f"{self.name(unit)}.npz").open("rb") as file, np.load(file) as stored:
                return {_depth(name): stored[name] for name in stored.files}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return {}

    def write(self, unit: WorkUnit, results: ByDepth) -> None:
        with atomic_file(self.folder / f"{self.name(unit)}.npz") as temporary, temporary.open("wb") as file:
            np.savez(file, allow_pickle=False, **{_name(depth): values for depth, values in results.items()})


def _name(depth: Depth) -> str:
    if isinstance(depth, Stepwise):
        return json.dumps(astuple(depth))
    return f"exit {depth.threshold}" if isinstance(depth, Exit) else str(depth)


def _depth(name: str) -> Depth:
    if name.startswith("["):
        return Stepwise(*json.loads(name))
    return int(name) if name.isdigit() else Exit(float(name.removeprefix("exit ")))


def complete(units: Sequence[WorkUnit], depths: Sequence[Depth], store: Store, ranks: Ranks) -> dict[str, ByDepth]:
    """Every unit's results under its `content`, scoring only the depths that the store lacks.

    Results travel through the process group. The store only saves work, so a file that NFS hides costs only time.
    """
    # Sorting the largest first balances the ranks.
    ordered = sorted(
        {unit.content: unit for unit in units if unit.lacks(depths, {})}.values(), key=lambda unit: -unit.tokens
    )
    if len(set(ranks.gather(sha256_json([list(map(_name, depths)), [store.name(unit) for unit in ordered]])))) > 1:
        raise UserError("the ranks differ in their model, data, precision or options; give them all the same")

    def shared(mine: dict[str, ByDepth]) -> dict[str, ByDepth]:
        return {content: values for share in ranks.gather(mine) for content, values in share.items()}

    results = shared({unit.content: store.read(unit) for unit in ranks.share(ordered)})
    unfinished = [unit for unit in ordered if unit.lacks(depths, results[unit.content])]
    if len(unfinished) < len(ordered) and ranks.is_main:
        note(f"{len(ordered) - len(unfinished)} of {len(ordered)} pieces of work are already in {store.folder}")

    mine = ranks.share(unfinished)
    label = "tokens scored" if ranks.size == 1 else f"tokens scored by rank 0 of {ranks.size}"
    with Progress(label, sum(unit.tokens for unit in mine), quiet=not (ranks.is_main and mine)) as progress:
        for unit in mine:
            known = results[unit.content]
            for done, together in enumerate(passes := in_passes(unit.lacks(depths, known))):
                known |= unit.score(together)
                store.write(unit, known)
                progress.advance((unit.tokens + done) // len(passes))
    return results | shared({unit.content: results[unit.content] for unit in mine})
