"""`looped generate` and `looped latency`."""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from looped_common.errors import UserError
from looped_common.files import read_text
from looped_common.progress import format_bytes, note, warn
from looped_common.settings import parse_numbers
from looped_common.tables import show, terminal_table
from pipeline.cli.shared import AllowChangedCode, System, TrustCode, from_options

if TYPE_CHECKING:
    from pipeline.generate.decoding import GenerationSettings
    from pipeline.generate.text import Completion, Prompt, TextGenerator

app = typer.Typer()

Model = Annotated[Path, typer.Argument(help="A model folder, a checkpoint or a finished run.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU, if there is one.")]
Precision = Annotated[Literal["auto", "bf16", "fp32"], typer.Option(help="auto is bf16 on a GPU, else fp32.")]
KVBudget = Annotated[int | None, typer.Option(help="Let the loops share this many cache slots. Default: one each.")]


@app.command()
def generate(
    context: typer.Context,
    model: Model,
    prompt: Annotated[list[str] | None, typer.Option(help="The text to continue. Repeat it for a batch.")] = None,
    prompt_file: Annotated[list[Path] | None, typer.Option(help="A text file that holds one prompt.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer the prompt as a user's message. Without one, hold a conversation.")
    ] = False,
    system: System = None,
    loops: Annotated[int | None, typer.Option(help="Default: as many as in training.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The most to add. With --chat the default is 512.")] = 64,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end-of-text token.")] = False,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token; above 0 samples.")] = 0,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that hold this mass.")] = 1,
    seed: Annotated[int | None, typer.Option(help="For the first prompt; the next gets one more.")] = None,
    exit_threshold: Annotated[
        float | None, typer.Option(help="Stop looping on a token once a loop moves its output by less (KL, nats).")
    ] = None,
    exit_min_loops: Annotated[int, typer.Option(help="The fewest loops before an early exit.")] = 2,
    exit_gate: Annotated[
        float | None,
        typer.Option(help="Answer from the first loop at which the learned gate's exit mass reaches this."),
    ] = None,
    kv_budget: KVBudget = None,
    draft_loops: Annotated[int | None, typer.Option(help="Decode speculatively, drafting with this many.")] = None,
    draft_tokens: Annotated[int, typer.Option(help="Tokens in each draft.")] = 4,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each prompt.")] = False,
    device: Device = None,
    precision: Precision = "auto",
    trust_code: TrustCode = False,
    allow_changed_code: AllowChangedCode = False,
) -> None:
    """Continue a text, or chat."""
    prompts = [*(prompt or []), *(read_text(path).replace("\r\n", "\n") for path in prompt_file or [])]
    if not prompts and not chat:
        raise UserError("there is no prompt; give --prompt TEXT or --prompt-file FILE")
    if system is not None and not chat:
        raise UserError("--system: is a conversation's first message, so it needs --chat")

    from pipeline.generate.decoding import GenerationSettings
    from pipeline.generate.text import CHAT_TOKENS, TextGenerator, as_conversation

    source = context.get_parameter_source("max_new_tokens")
    bound = {"max_new_tokens": CHAT_TOKENS} if chat and source and source.name == "DEFAULT" else {}
    settings = from_options(GenerationSettings, context.params | bound)
    generator = TextGenerator(model, device, precision, trust_code, allow_changed_code)
    if not prompts:
        _hold_conversation(generator, system, settings, as_json)
        return
    start = time.monotonic()
    asked: list[Prompt] = [as_conversation(each, system) if chat else each for each in prompts]
    note(_summary(_write(generator, asked, settings, as_json), settings, time.monotonic() - start))


def _write(
    generator: "TextGenerator", prompts: Sequence["Prompt"], settings: "GenerationSettings", as_json: bool
) -> list["Completion"]:
    """Print each text with its continuation, and of a conversation only the answer. One alone appears as it grows."""
    pieces, completions = generator.stream(prompts, **settings.model_dump()), {}
    shown = [each if isinstance(each, str) else "" for each in prompts]
    if is_live := len(prompts) == 1 and not as_json:
        print(shown[0], end="", flush=True)
    for piece in pieces:
        completions[piece.index] = piece.completion
        if is_live:
            print(piece.text, end="\n" if piece.completion.finish else "", flush=True)
    for index, completion in sorted(completions.items()) if not is_live else ():
        print(json.dumps(asdict(completion)) if as_json else f"--- {index + 1} ---\n{shown[index]}{completion.text}")
    return [completions[index] for index in sorted(completions)]


def _hold_conversation(
    generator: "TextGenerator", system: str | None, settings: "GenerationSettings", as_json: bool
) -> None:
    """Answer each line of standard input. The oldest turns are forgotten once they leave too little room."""
    from pipeline.generate.text import as_conversation

    generator.encode(as_conversation("", system))  # so that a model that cannot chat says so at once
    context, turns = generator.model.config.context_length, list[dict[str, str]]()
    longest = context - min(settings.max_new_tokens, context // 4)
    if sys.stdin.isatty():
        import readline  # noqa: F401 (it gives `input` line editing)

        note("Type a message and press Enter. Ctrl-D ends the conversation.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if not line.strip():
            continue
        kept = [*turns, {"role": "user", "content": line}]
        while len(kept) > 1 and len(generator.encode(as_conversation(kept, system))) > longest:
            del kept[:2]
        try:
            (answer,) = _write(generator, [as_conversation(kept, system)], settings, as_json)
        except UserError as error:
            warn(str(error))
            continue
        if len(kept) <= len(turns):
            note("The oldest turns no longer fit in the model's context, and are forgotten.")
        if answer.finish != "eos":
            note(f"The answer was cut short by {'the context' if answer.finish == 'context' else '--max-new-tokens'}.")
        turns = [*kept, {"role": "assistant", "content": answer.text.strip()}]


def _summary(completions: Sequence["Completion"], settings: "GenerationSettings", seconds: float) -> str:
    loops = [used for completion in completions for used in completion.loops]
    parts = [f"{len(loops)} tokens in {seconds:.1f} s", f"loops per token: {sum(loops) / len(loops):.3g}"]
    if settings.exit_threshold is not None or settings.exit_gate is not None:
        parts[-1] += f" on average, from {min(loops)} to {max(loops)}"
    if drafted := sum(completion.drafted for completion in completions):
        parts.append(f"{sum(completion.accepted for completion in completions)} of {drafted} drafted tokens accepted")
    if settings.temperature > 0:
        parts.append(f"seed {completions[0].seed}")
    if any(completion.finish == "context" for completion in completions):
        parts.append("stopped where the model's context ends")
    if any(each.finish == "length" and not isinstance(each.prompt, str) for each in completions):
        parts.append("cut short by --max-new-tokens")
    return "; ".join(parts)


@app.command()
def latency(
    context: typer.Context,
    model: Model,
    loops: Annotated[str | None, typer.Option(help="Such as 1-21 or 1,7,14. Default: 1 to 3K.")] = None,
    out: Annotated[Path | None, typer.Option(help="Also write latency.csv into this folder.")] = None,
    prompt_tokens: Annotated[int | None, typer.Option(help="Default: 512, or what the context allows.")] = None,
    new_tokens: Annotated[int | None, typer.Option(help="Default: 32, or what the context allows.")] = None,
    batch: Annotated[int, typer.Option(help="Prompts at once.")] = 1,
    kv_budget: KVBudget = None,
    repeats: Annotated[int, typer.Option(help="Timed runs at each loop count.")] = 3,
    device: Device = None,
    precision: Precision = "auto",
    trust_code: TrustCode = False,
    allow_changed_code: AllowChangedCode = False,
) -> None:
    """Measure prefill time, decoding time and cache memory at each loop count."""
    counts = None if loops is None else parse_numbers(loops, "--loops")

    from pipeline.generate.latency import LatencyRequest, measure_latency

    rows = measure_latency(from_options(LatencyRequest, context.params | {"loops": counts}))
    first = rows[0]
    budget = f", a cache budget of {kv_budget}" if kv_budget else ""
    print(
        f"{first.device}, {first.precision}; batch {batch}, {first.prompt_tokens} + {first.new_tokens} tokens{budget}"
    )
    headings = ["loops", "depth", "prefill ms", "decode ms", "tokens/s", "cache"]
    cells = []
    for row in rows:
        times = (f"{row.prefill_ms:.1f}", f"{row.decode_ms:.2f}", f"{row.tokens_per_second:.1f}")
        cells.append((row.loops, row.depth, *times, format_bytes(row.cache_bytes)))
    show(terminal_table(headings, cells, numeric=headings))
