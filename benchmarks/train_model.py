"""Forward and backward, beside transformers' Qwen3 layers repeated in a loop.

    python -m benchmarks.train_model [speed] [memory] [loops] [experts]

On a GPU it takes the real Qwen 4x7 in bf16, and checks bf16 against fp32 first. docs/performance.md has the method.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from statistics import median, quantiles
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_prep import IGNORE
from pipeline.convert.unrolling import stock_config
from pipeline.inference.batches import MicroBatch
from pipeline.model import LoopedLM, ModelConfig
from pipeline.model.cost import forward_flops_per_token
from pipeline.runtime.devices import autocast, peak_flops, peak_memory, resolve_precision, return_freed_memory
from pipeline.train import fused
from pipeline.train.draws import Paths
from pipeline.train.objectives import Final
from pipeline.train.objectives import measure as measure_losses
from pipeline.train.settings import TrainSettings

SEQ_LEN = 2048
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
SMALL = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 32_768,
}
TIMED_WIDTHS = {} if ON_GPU else SMALL
H_LG = {"history": "channel", "time": "loop_gate"}
EXPERTS = {"count": 8, "active": 2}  # each half as wide as the dense MLP
Pass = Callable[[], Tensor]


def looped(widths: dict[str, int], layout: str = "4x7", **settings: Any) -> LoopedLM:
    torch.manual_seed(0)
    with DEVICE:
        return LoopedLM(ModelConfig(family="qwen", layout=layout, **widths, **settings))


def tokens(config: ModelConfig, sequences: int) -> Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randint(config.vocab_size, (sequences, SEQ_LEN), generator=generator).to(DEVICE)


def our_pass(model: LoopedLM, sequences: int = 1, precision: Any = "auto", compiled: bool = False) -> Pass:
    if compiled:
        fused.compile_the_rest(model)
    ids, objective = tokens(model.config, sequences), Final(TrainSettings(compile=compiled), model.config)
    batch = MicroBatch(ids, F.pad(ids[:, 1:], (0, 1), value=IGNORE))
    targets = (batch.labels != IGNORE).sum()

    def run() -> Tensor:
        model.zero_grad()
        with autocast(precision, DEVICE):
            losses = measure_losses(model, objective, batch, Paths(model.layout.loops), targets)
        losses.get("objective", losses["loss"]).backward()
        return losses["loss"].detach()

    return run


def peer_pass(widths: dict[str, int], sequences: int = 1) -> Pass:
    """The same weights in transformers, with its stock loss."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    ours = looped(widths)
    config, layout, ids = ours.config, ours.layout, tokens(ours.config, sequences)
    stock = Qwen3Config(
        **{key: getattr(config, key) for key in (*SMALL, "rms_norm_eps", "tie_word_embeddings")},
        rope_parameters={"rope_type": "default", "rope_theta": config.rope_theta},
        num_hidden_layers=layout.core,
        use_cache=False,
    )
    with DEVICE:
        model = Qwen3ForCausalLM(stock).train()
    weights = {name.replace("core.", "layers."): value for name, value in ours.named_parameters()}
    model.model.load_state_dict(weights)
    model.model.layers = nn.ModuleList(list(model.model.layers) * layout.loops)
    stock.num_hidden_layers, stock.layer_types = len(model.model.layers), stock.layer_types * layout.loops

    def run() -> Tensor:
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=resolve_precision("auto", DEVICE) == "bf16"):
            loss = model(ids, labels=ids).loss
        loss.backward()
        return loss.detach()

    return run


def experts_peer_pass(ours: LoopedLM, sequences: int, implementation: str) -> Pass:
    """The same weights in transformers' Qwen3-MoE, with its balance loss."""
    from transformers import AutoConfig, AutoModelForCausalLM

    keys, ids = stock_config(ours.config, 1) | {"use_cache": False}, tokens(ours.config, sequences)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys), experts_implementation=implementation)
    weights = {name.replace("core.", "layers."): value for name, value in ours.named_parameters()}
    for layer in (f"layers.{number}.mlp." for number in range(ours.layout.core)):
        gate, up, down = (weights.pop(f"{layer}{name}_proj") for name in ("gate", "up", "down"))
        weights |= {f"{layer}experts.gate_up_proj": torch.cat((gate, up), 1), f"{layer}experts.down_proj": down}
    model.train().model.load_state_dict(weights)
    model.model.layers = nn.ModuleList(list(model.model.layers) * ours.layout.loops)
    model.config.num_hidden_layers = len(model.model.layers)

    def run() -> Tensor:
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=resolve_precision("auto", DEVICE) == "bf16"):
            output = model(ids, labels=ids, output_router_logits=True)
        output.loss.backward()
        return (output.loss - model.router_aux_loss_coef * output.aux_loss).detach()

    return run


def seconds(run: Pass) -> float:
    began = time.perf_counter()
    run().item()  # waits for a GPU
    return time.perf_counter() - began


def print_table(*rows: list[str]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])), sep="\n", flush=True)


def compare_precisions(_: argparse.Namespace) -> None:
    rows = []
    for name, settings in {"BaseLoop": {}, "H+LG": H_LG}.items():
        exact, rounded = looped(TIMED_WIDTHS, **settings), looped(TIMED_WIDTHS, **settings)
        gap = (our_pass(exact, 1, "fp32")() - our_pass(rounded, 1, "bf16", ON_GPU)()).abs().item()
        wanted, found = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (exact, rounded))
        error = ((found - wanted).norm() / wanted.norm()).item()
        rows.append([name, f"{gap:.1e}", f"{error:.2%}"])
        if not (gap < 0.02 and error < 0.1):
            raise SystemExit(f"{name}: bf16 is off fp32 by {gap:.1e} in the loss and {error:.1%} in the gradient")
    print_table(["bf16 against fp32", "Gap in the loss", "Error of the gradient"], *rows)


def compare_speed(arguments: argparse.Namespace) -> None:
    count, model = arguments.sequences, looped(TIMED_WIDTHS)
    passes = {
        "transformers": peer_pass(TIMED_WIDTHS, count),
        "Looped": our_pass(model, count),
        "Looped, compiled": our_pass(looped(TIMED_WIDTHS), count, compiled=True),
        "Looped, compiled, H+LG": our_pass(looped(TIMED_WIDTHS, **H_LG), count, compiled=True),
    }
    if ON_GPU:
        passes["Looped, compiled, dense injection"] = our_pass(looped({}, initial="dense"), count, compiled=True)
    losses = [run().item() for run in passes.values()]  # also the warm-up
    if max(losses) - min(losses) > (0.02 if ON_GPU else 1e-4):
        raise SystemExit(f"the losses differ: {losses}")
    # In turns, so that a change in the machine's speed meets all of them.
    rounds = [(*(seconds(run) for run in passes.values()), _limit()) for _ in range(arguments.rounds)]
    *columns, limits = zip(*rounds, strict=True)
    flops, rows = 3 * forward_flops_per_token(model, SEQ_LEN) * count * SEQ_LEN, []
    for name, times in zip(passes, columns, strict=True):
        # Each is set against the peer and the limit of its own round.
        gains = [theirs / ours for theirs, ours in zip(columns[0], times, strict=True)]
        share = median(flops / took / limit for took, limit in zip(times, limits, strict=True))
        low, middle, high = quantiles(gains, n=4) if len(gains) > 1 else gains * 3
        rate = f"{count * SEQ_LEN / median(times):,.0f}"
        rows.append([name, f"{median(times):.3f}", rate, f"{middle:.2f}× ({low:.2f} to {high:.2f})", f"{share:.0%}"])
    of_limit = f"Share of the limit, {median(limits) / 1e9:,.0f} GFLOP/s"
    print_table(["Forward and backward", "Seconds", "Tokens/s", "Speed-up (quartiles)", of_limit], *rows)


def compare_experts(arguments: argparse.Namespace) -> None:
    count, model = arguments.sequences, looped(TIMED_WIDTHS, experts=EXPERTS)
    passes = {
        "Looped, dense": our_pass(looped(TIMED_WIDTHS), count, compiled=ON_GPU),
        "Looped, experts": our_pass(model, count, compiled=ON_GPU),
        **{f"transformers, {kind}": experts_peer_pass(model, count, kind) for kind in ("grouped_mm", "eager")},
    }
    _, *losses = (run().item() for run in passes.values())  # also the warm-up
    if max(losses) - min(losses) > (0.02 if ON_GPU else 1e-4):
        raise SystemExit(f"the losses differ: {losses}")
    columns = list(zip(*([seconds(run) for run in passes.values()] for _ in range(arguments.rounds)), strict=True))
    rows = [
        [name, f"{median(times):.3f}", f"{median(map(float.__truediv__, times, columns[0])):.2f}×"]
        for name, times in zip(passes, columns, strict=True)
    ]
    print_table(["Forward and backward", "Seconds", "Of the dense model's"], *rows)


def _limit() -> float:
    return peak_flops(DEVICE, resolve_precision("auto", DEVICE))


def in_a_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure(widths: dict[str, int], layout: str, recompute: Any) -> tuple[float, int]:
    """One pass's seconds and the process's peak bytes. No `recompute` means the peer."""
    if recompute is None:
        return seconds(peer_pass(widths)), peak_memory(DEVICE)
    model = looped(widths, layout)
    model.recompute = recompute
    return_freed_memory(DEVICE)  # as `looped train` does when it recomputes
    return seconds(our_pass(model)), peak_memory(DEVICE)


def compare_memory(_: argparse.Namespace) -> None:
    kinds = {"transformers": None, "Looped, recomputing each block": "block"}
    peaks = {name: in_a_fresh_process(measure, {}, "4x7", kind)[1] for name, kind in kinds.items()}
    print_table(
        ["Real Qwen 4x7, one sequence", "Peak memory", "Share of the peer's"],
        *([name, f"{peak / 1e9:.2f} GB", f"{peak / peaks['transformers']:.0%}"] for name, peak in peaks.items()),
    )


def compare_loops(_: argparse.Namespace) -> None:
    found = {loops: in_a_fresh_process(measure, TIMED_WIDTHS, f"4x{loops}", "loop") for loops in (4, 22, 40)}
    state = 4 * SEQ_LEN * ModelConfig(family="qwen", layout="4x7", **TIMED_WIDTHS).hidden_size
    rows, before = [], None
    for loops, (took, peak) in found.items():
        rows.append([str(loops), f"{took:.2f}", f"{peak / 1e6:,.0f} MB", "", ""])
        if before:
            (took_before, peak_before), more = found[before], loops - before
            rows[-1][3:] = f"{(took - took_before) / more:.3f}", f"{(peak - peak_before) / more / 1e6:.1f} MB"
        before = loops
    more = f"Memory a further loop; a state is {state / 1e6:.1f} MB"
    print_table(["K, recomputing each loop", "Seconds", "Peak memory", "Seconds a further loop", more], *rows)


def main() -> None:
    parts = {"bf16": compare_precisions, "speed": compare_speed, "memory": compare_memory, "loops": compare_loops}
    parts["experts"] = compare_experts
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all, but bf16 only on a GPU")
    parser.add_argument("--sequences", type=int, default=4 if ON_GPU else 1, help="in the timed batch")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads")
    for name in arguments.parts or list(parts)[0 if ON_GPU else 1 :]:
        parts[name](arguments)


if __name__ == "__main__":
    main()
