"""`looped data`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from looped_common.errors import UserError
from pipeline.cli.shared import Cluster, DryRun, submission_for

if TYPE_CHECKING:
    from data_prep import Manifest, Recipe

app = typer.Typer(help="Turn text into token shards.", no_args_is_help=True)

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE] [KEY=VALUE]...",
        help="A recipe file or a built-in one (data/fineweb-edu-llama, data/fineweb-edu-qwen), then overrides.",
    ),
]
Input = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="GLOB", help="A data or text file, a folder or a quoted glob. Repeatable."),
]
Tokenizer = Annotated[
    str | None, typer.Option(metavar="NAME_OR_PATH", help="A Hub name, a tokenizer.json or a folder that holds one.")
]
EosToken = Annotated[str | None, typer.Option(metavar="TEXT", help="The token after each document, if not obvious.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The data folder to make.")]
SeqLen = Annotated[int | None, typer.Option(metavar="N", help="Tokens in a sequence.", show_default="2048")]
ValFraction = Annotated[
    float | None, typer.Option(metavar="F", help="Share of documents held out.", show_default="0.02")
]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="Processes.", show_default="one a core")]


@app.command()
def prepare(
    arguments: Arguments = None,
    inputs: Input = None,
    tokenizer: Tokenizer = None,
    eos_token: EosToken = None,
    out: Out = None,
    seq_len: SeqLen = None,
    val_fraction: ValFraction = None,
    workers: Workers = None,
    part: Annotated[str | None, typer.Option(metavar="I/N", help="Tokenize only share I of N, from 0.")] = None,
    finish: Annotated[bool, typer.Option("--finish", help="Write the shards after all parts have run.")] = False,
    cluster: Cluster = None,
    dry_run: DryRun = False,
) -> None:
    """Tokenize text into shards. Run it again to go on after an interruption."""
    import data_prep

    recipe = _recipe(
        arguments, inputs, tokenizer=tokenizer, eos_token=eos_token, out=out, seq_len=seq_len, val_fraction=val_fraction
    )
    if submission := submission_for(cluster, dry_run, Path("runs"), workers=workers, part=part, finish=finish):
        from pipeline.execute.jobs import submit_data

        submit_data(submission, recipe)
        return
    if part is None:
        print(_summary(recipe.out, (data_prep.finish if finish else data_prep.prepare)(recipe, workers)))
        return
    if finish:
        raise UserError("--part and --finish are separate steps; run --finish once, after all the parts")
    if not (numbers := re.fullmatch(r"(\d+)/(\d+)", part.strip())):
        raise UserError(f"--part takes I/N, such as 0/16, not '{part}'")
    data_prep.prepare_part(recipe, int(numbers[1]), int(numbers[2]), workers)
    print(f"{recipe.out}: part {part} is done; run --finish once all parts are")


@app.command()
def fetch(
    arguments: Arguments = None,
    inputs: Input = None,
    tokenizer: Tokenizer = None,
    eos_token: EosToken = None,
    out: Out = None,
    seq_len: SeqLen = None,
    val_fraction: ValFraction = None,
) -> None:
    """Download what a recipe needs, so that `prepare` can run without internet."""
    import data_prep

    recipe = _recipe(
        arguments, inputs, tokenizer=tokenizer, eos_token=eos_token, out=out, seq_len=seq_len, val_fraction=val_fraction
    )
    data_prep.fetch(recipe)
    print(f"{recipe.out}: fetched; `looped data prepare` with the same recipe now needs no internet")


@app.command()
def verify(folder: Annotated[str, typer.Argument(metavar="DIR_OR_URL")], workers: Workers = None) -> None:
    """Check every byte of a data folder, and show a decoded sample."""
    import data_prep

    manifest, sample = data_prep.verify(local := data_prep.local_folder(folder), workers)
    data_prep.warn_if_outdated(local)
    print(_summary(folder, manifest))
    print(f"  sample       {sample!r}\nAll checks passed.")


@app.command()
def show(
    folder: Annotated[str, typer.Argument(metavar="DIR_OR_URL")],
    samples: Annotated[int, typer.Option(min=1, metavar="N", help="How many to print.")] = 2,
    start: Annotated[int, typer.Option(min=0, metavar="I", help="The number of the first.")] = 0,
    split: Annotated[Literal["train", "val"], typer.Option()] = "train",
) -> None:
    """Print packed samples as text, with their targets and documents marked."""
    from rich.console import Console

    import data_prep
    from data_prep.show import LEGEND, show_samples

    local, console = data_prep.local_folder(folder, shards=split), Console(soft_wrap=True)
    data_prep.warn_if_outdated(local)
    for text in show_samples(local, split, start, samples):
        console.print(text)
    print(f"\n{LEGEND}")


@app.command("tokenizer")
def train_small_tokenizer(
    inputs: Annotated[list[str], typer.Option("--input", metavar="GLOB", help="The text to learn from. Repeatable.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The tokenizer.json to make.")],
    vocab_size: Annotated[int, typer.Option(metavar="N", help="Tokens, the separator included.")] = 4096,
) -> None:
    """Train a small byte-level BPE tokenizer, for models too small for a real vocabulary."""
    from data_prep.tokenizer import train_tokenizer

    train_tokenizer(inputs, vocab_size, out.expanduser())
    print(f"{out}: give it to `looped data prepare --tokenizer`")


def _recipe(arguments: list[str] | None, inputs: list[str] | None, **options: Any) -> "Recipe":
    from data_prep import Recipe
    from data_prep.inputs import format_of
    from looped_common.settings import find_config, merge, parse_overrides, read_tree, validate

    overrides = list(arguments or [])
    if stray := next((word for word in overrides if format_of(word) and Path(word).is_file() and inputs), None):
        raise UserError(f"{stray}: looks like an input; quote the glob after --input, or repeat --input for each file")
    name = overrides.pop(0) if overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file()) else None
    changes = parse_overrides(overrides) | {key: value for key, value in options.items() if value is not None}
    changes |= {"input": inputs} if inputs else {}
    # A source given on the command line replaces the recipe's, whichever kind that is.
    for given, other in (("input", "dataset"), ("dataset", "input")):
        if changes.get(given):
            changes.setdefault(other, None)
    tree = merge(read_tree(find_config(name)) if name else {}, changes)
    if name is None:
        needed = {"--input": tree.get("input") or tree.get("dataset"), "--tokenizer": tree.get("tokenizer")}
        needed = {} if tree.get("generator") else needed
        if missing := [option for option, value in (needed | {"--out": tree.get("out")}).items() if not value]:
            raise UserError(f"give a recipe, such as data/fineweb-edu-qwen, or else {' and '.join(missing)}")
    if tree.get("plugins"):
        from pipeline.train.plugins import with_loaded_plugins  # imported late, as it brings torch

        tree = with_loaded_plugins(tree, name or "the command line")
    return validate(Recipe, tree, name or "the command line")


def _summary(folder: str | Path, manifest: "Manifest") -> str:
    documents, encoder = manifest.documents, manifest.encoder
    lines = {"documents": f"{documents.kept:,} kept ({documents.repaired:,} repaired), {documents.empty:,} empty"}
    lines["documents"] += f", {documents.too_long:,} too long" if documents.too_long else ""
    for name in ("train", "val"):
        split = manifest.split(name)
        tokens, targets = split.sequences * manifest.seq_len, sum(shard.targets or 0 for shard in split.shards)
        size = f"{split.sequences:,} sequences of {manifest.seq_len} = {tokens:,} tokens"
        if manifest.has_labels:
            rest = f"{targets:,} are targets and {tokens - split.tokens:,} padding"
        else:
            rest = f"{split.dropped_tokens:,} dropped at the tail"
        lines[name] = f"{size} in {len(split.shards):,} shard(s); {rest}"
    if manifest.revision:
        lines["source"] = f"{len(manifest.source.files)} file(s) of {manifest.source.dataset} at {manifest.revision}"
    if manifest.task:
        lines["task"] = f"{manifest.task.name}, with held-out items in task.json"
    lines["tokenizer"] = f"{manifest.vocab_size:,} ids, separator {manifest.eos_token}, run by {encoder.name}"
    if manifest.tokenizer.chat:
        lines["turns end at"] = " ".join(manifest.tokenizer.end_tokens) or manifest.eos_token
    elif manifest.tokenizer.starts_with_bos:
        lines["texts start"] = f"with {manifest.tokenizer.bos_token}"
    lines["fingerprint"] = manifest.fingerprint
    return "\n".join([str(folder), *(f"  {label:<12} {text}" for label, text in lines.items())])
