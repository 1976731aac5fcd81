"""A user's text, to tell how much of a model survives its import."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from data_prep import Vocabulary, read_texts
from looped_common.errors import UserError
from looped_common.progress import Progress
from pipeline.generate.text import choose_device
from pipeline.inference.batches import MicroBatch
from pipeline.inference.heldout import sequence_losses
from pipeline.model import LoopedLM
from pipeline.runtime.devices import autocast

_ROW_TOKENS = 512


@dataclass(frozen=True)
class Sample:
    files: Sequence[str]
    column: str = "text"
    tokens: int = 4096
    device: str | None = None

    def rows(self, vocabulary: Vocabulary | None, context_length: int) -> list[list[int]]:
        """The first `tokens` tokens, packed as for training: each document is followed by the separator."""
        choose_device(self.device)
        if vocabulary is None:
            raise UserError("--text: the checkpoint has no tokenizer to read it with; leave it out")
        ids: list[int] = []
        for text in read_texts(self.files, self.column):
            ids += [*vocabulary.encode([text])[0], vocabulary.separator]
            if len(ids) >= self.tokens:
                break
        ids, length = ids[: self.tokens], min(_ROW_TOKENS, context_length)
        if not (rows := [ids[start : start + length] for start in range(0, len(ids) - 1, length)]):
            raise UserError(f"--text: there is no text in {', '.join(self.files)}")
        return rows

    def losses(self, model: LoopedLM, rows: list[list[int]], loop_counts: Sequence[int]) -> dict[int, float]:
        """The loss in nats a token, by loop count."""
        device, targets = choose_device(self.device), sum(len(row) - 1 for row in rows)
        losses = dict.fromkeys(loop_counts, 0.0)
        model.to(device)
        with Progress(f"Scoring {model.config.layout}", len(rows)) as progress:
            for row in rows:
                batch = MicroBatch.of_text(torch.tensor([row], device=device))
                with torch.no_grad(), autocast("auto", device):
                    found = [loss.item() for _, loss in sequence_losses(model, batch, loop_counts)]
                for loops, loss in zip(sorted(losses), found, strict=True):
                    losses[loops] += loss * (len(row) - 1) / targets
                progress.advance(1)
        model.cpu()
        return losses
