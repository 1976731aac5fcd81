"""How far bf16 moves the gradient of a model that loops 14 times, with Looped's autocast and with the naive ways."""

import argparse
import copy
import os
import sysconfig
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline import LoopedLM, ModelConfig
from pipeline.runtime.devices import autocast

ARMS: dict[str, dict[str, Any]] = {
    "BaseLoop": {},
    "H+LG": {"history": "channel", "time": "loop_gate"},
    "I+H+AdaLN": {"initial": "channel", "history": "channel", "time": "adaln"},
}
OURS = "Looped's autocast"


def read_bytes(text: Path | None) -> Tensor:
    """Real text as byte tokens: a file, the tests' FineWeb-Edu sample, or else Python's own manual."""
    if text is None and (data := os.environ.get("LOOPED_TEST_DATA")):
        rows = next(pq.ParquetFile(min(Path(data, "corpus").glob("*.parquet"))).iter_batches(500, columns=["text"]))
        content = "\n".join(rows["text"].to_pylist()).encode()
    else:
        content = (text or Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py")).read_bytes()
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).long()


def loss_of(model: LoopedLM, ids: Tensor) -> Tensor:
    return F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


def train(model: LoopedLM, draw: Callable[[], Tensor], steps: int) -> None:
    """A short fp32 run, so that the gates and norms are no longer at values that bf16 holds exactly."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1)
    for _ in range(steps):
        loss_of(model, draw()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def gradient(model: LoopedLM, ids: Tensor, precision: AbstractContextManager) -> dict[str, Tensor]:
    with precision:
        loss = loss_of(model, ids)
    parameters = dict(model.named_parameters())
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))


def relative_error(found: dict[str, Tensor], exact: dict[str, Tensor], prefixes: tuple[str, ...]) -> float | None:
    names = [name for name in exact if name.startswith(prefixes)]
    if not names:
        return None
    ours, theirs = (torch.cat([gradients[name].double().flatten() for name in names]) for gradients in (found, exact))
    return float((ours - theirs).norm() / theirs.norm())


def measure(model: LoopedLM, batches: list[Tensor]) -> dict[str, list[float | None]]:
    """For each way to use bf16, the mean error over the core's weights and over the adapters."""
    device, cast = batches[0].device, copy.deepcopy(model).bfloat16()
    ways: dict[str, tuple[LoopedLM, Callable[[], AbstractContextManager]]] = {
        OURS: (model, lambda: autocast("bf16", device)),
        "Autocast with its weight cache": (model, lambda: torch.autocast(device.type, torch.bfloat16)),
        "Model cast to bf16": (cast, nullcontext),
    }
    exact = [gradient(model, ids, nullcontext()) for ids in batches]
    errors: dict[str, list[float | None]] = {}
    for way, (network, precision) in ways.items():
        found = [gradient(network, ids, precision()) for ids in batches]
        errors[way] = []
        for prefixes in (("core.",), ("initial.", "history.", "time.")):
            each = [relative_error(*pair, prefixes) for pair in zip(found, exact, strict=True)]
            errors[way].append(None if None in each else sum(filter(None, each)) / len(each))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file; by default LOOPED_TEST_DATA's corpus")
    parser.add_argument("--layout", default="2x14")
    parser.add_argument("--width", type=int, default=64, help="a multiple of 64")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--steps", type=int, default=60, help="fp32 training steps before measuring")
    parser.add_argument("--batches", type=int, default=4, help="batches of two sequences to average over")
    args = parser.parse_args()

    device, tokens = torch.device("cuda" if torch.cuda.is_available() else "cpu"), read_bytes(args.text)
    sequences = tokens.unfold(0, args.seq_len, args.seq_len).to(device)

    def draw() -> Tensor:
        return sequences[torch.randint(len(sequences), (2,))]

    widths = {"hidden_size": args.width, "intermediate_size": 3 * args.width, "head_dim": 32, "vocab_size": 256}
    widths |= {"num_attention_heads": args.width // 32, "num_key_value_heads": args.width // 64}
    print(f"qwen {args.layout}, width {args.width}, after {args.steps} steps, on {device.type}: ‖g − g₃₂‖ / ‖g₃₂‖\n")
    print("| Model | bf16 by | Core weights | × Looped's | Adapters | × Looped's |\n|---|---|--:|--:|--:|--:|")
    for arm, settings in ARMS.items():
        torch.manual_seed(0)
        model = LoopedLM(ModelConfig(family="qwen", layout=args.layout, **widths, **settings)).to(device)
        train(model, draw, args.steps)
        errors = measure(model, [draw() for _ in range(args.batches)])
        for way, row in errors.items():
            pairs = zip(row, errors[OURS], strict=True)
            cells = [f"{error:.2%} | {error / ours:.2f}" if error and ours else "– | –" for error, ours in pairs]
            print(f"| {arm} | {way} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
