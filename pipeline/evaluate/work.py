"""Scoring in pieces that are shared out among the ranks and stored as they finish."""

import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from looped_common.errors import UserError
from looped_common.files import atomic_file, sha256_json
from looped_common.progress import Progress, note
from pipeline.devices import Ranks
from pipeline.evaluate.depths import Depth, Exit

# The most work that an interruption loses on each rank. Being fixed, it lets batch size and rank count change.
PIECE_TOKENS = 16_384

ByDepth = dict[Depth, np.ndarray]


@dataclass(frozen=True)
class Piece:
    content: str  # a hash of the tokens read and scored
    tokens: int
    score: Callable[[Sequence[Depth]], ByDepth]


@dataclass(frozen=True)
class Store:
    """A piece's file is named after the scorer and the content, so stale work is never found."""

    folder: Path
    scorer: str  # a hash of the weights, the config, the tokenizer, the precision and any change of code
    force: bool = False  # take nothing from it

    def name(self, piece: Piece) -> str:
        return sha256_json([self.scorer, piece.content])[:32]

    def read(self, piece: Piece) -> ByDepth:
        if self.force:
            return {}
        try:
            with (self.folder / f"{self.name(piece)}.npz").open("rb") as file, np.load(file) as stored:
                return {_depth(name): stored[name] for name in stored.files}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return {}

    def write(self, piece: Piece, results: ByDepth) -> None:
        with atomic_file(self.folder / f"{self.name(piece)}.npz") as temporary, temporary.open("wb") as file:
            np.savez(file, allow_pickle=False, **{_name(depth): values for depth, values in results.items()})


def _name(depth: Depth) -> str:
    return f"exit {depth.threshold}" if isinstance(depth, Exit) else str(depth)


def _depth(name: str) -> Depth:
    return int(name) if name.isdigit() else Exit(float(name.removeprefix("exit ")))


def complete(pieces: Sequence[Piece], depths: Sequence[Depth], store: Store, ranks: Ranks) -> dict[str, ByDepth]:
    """Every piece's results under its `content`, scoring only the depths that the store lacks.

    Results travel through the process group. The store only saves work, so a file that NFS hides costs only time.
    """
    # Largest first: dealing them out then balances the ranks.
    ordered = sorted({piece.content: piece for piece in pieces}.values(), key=lambda piece: -piece.tokens)
    if len(set(ranks.gather(sha256_json([list(map(_name, depths)), [store.name(piece) for piece in ordered]])))) > 1:
        raise UserError("the ranks differ in their model, data, precision or options; give them all the same")

    def shared(mine: dict[str, ByDepth]) -> dict[str, ByDepth]:
        return {content: values for share in ranks.gather(mine) for content, values in share.items()}

    results = shared({piece.content: store.read(piece) for piece in ranks.share(ordered)})
    unfinished = [piece for piece in ordered if not results[piece.content].keys() >= set(depths)]
    if len(unfinished) < len(ordered) and ranks.is_main:
        note(f"{len(ordered) - len(unfinished)} of {len(ordered)} pieces of work are already in {store.folder}")

    mine = ranks.share(unfinished)
    label = "tokens scored" if ranks.size == 1 else f"tokens scored by rank 0 of {ranks.size}"
    with Progress(label, sum(piece.tokens for piece in mine), quiet=not (ranks.is_main and mine)) as progress:
        for piece in mine:
            known = results[piece.content]
            known |= piece.score([depth for depth in depths if depth not in known])
            store.write(piece, known)
            progress.advance(piece.tokens)
    return results | shared({piece.content: results[piece.content] for piece in mine})
