"""Reading what earlier releases began or made, so that their folders still belong to their recipes."""

import glob
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stderr, suppress
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from data_prep.documents import FilePiece, read_piece
from data_prep.inputs import OutageError, format_of, has_same_content, is_untouched, list_files
from data_prep.manifest import MANIFEST, RULES, ChatTemplate, Manifest, TokenizerRecord, read_manifest
from data_prep.recipe import Reading, Recipe
from data_prep.rows import is_conversation
from data_prep.tokenizer import content_hash, is_hub_name, load_tokenizer
from looped_common.errors import UserError
from looped_common.files import read_json, sha256_json, write_json
from looped_common.progress import note

_VERDICT = "rechecked.json"
_verdicts: dict[Path, dict[str, bool]] = {}  # by folder, and then by fingerprint
_MOST_RECHECKED_BYTES = 200_000_000
_RELEASED_DAY = date(2025, 1, 1)  # what chat templates took for today
_READABLE = re.compile(r"(?i).*\.(parquet|pq|jsonl?|ndjson|te?xt|md)(\.(gz|gzip|zstd?))?")
_PAPERWORK = re.compile(r"(?i).*/(readme|licen[cs]e)\.\w+")


def with_every_format(chosen: list[str], patterns: Iterable[str], out: Path) -> list[str]:
    """The files that are `chosen` today, and the others that 0.1.0 took, as it knew no splits and mixed all formats."""
    taken = set(chosen)
    files = list_files(patterns, out)
    return [name for name in files if name in taken or (_READABLE.fullmatch(name) and not _PAPERWORK.fullmatch(name))]


def passed_over_then(names: list[str], manifest: Manifest, folder: Path) -> list[str]:
    """Which of these files were there when the folder was made. Before 0.3.0, only their dates can tell."""
    dates_are_kept = all(map(is_untouched, manifest.source.files))  # a copy may have given every file a new one
    made = (folder / MANIFEST).stat().st_mtime
    return [Path(name).name for name in names if not dates_are_kept or Path(name).stat().st_mtime <= made]


def one_column_downloads(whole: Path, text_column: str) -> Path:
    """Where 0.1.0 kept a data set's files, with holes for every other column."""
    return whole.with_name(f"{whole.name}-{sha256_json(text_column)[:8]}")


def conventions_of_model(config: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """From a model's config.json. Before 0.3.0, only an import's other end tokens were kept, by id."""
    ends = filter(None, map(tokenizer.id_to_token, config.get("lineage", {}).get("end_tokens", ())))
    return config.get("vocabulary") or {"end_tokens": list(ends)}


def made_with_this_file(record: TokenizerRecord, name: str) -> bool:
    """Before 0.3.0, packing took tokenizer.json as it was, without the tokens that the files beside it add."""
    if is_hub_name(name):
        return False
    hashes = [content_hash(tokenizer := load_tokenizer(name))]
    tokenizer.add_special_tokens([record.eos_token])
    return record.hash in (*hashes, content_hash(tokenizer))


def as_read_today(then: ChatTemplate, now: ChatTemplate, rules: int) -> ChatTemplate:
    """Before 0.3.0, only the default template was kept, and only the tokens of tokenizer_config.json."""
    default = now.template.get("default") if isinstance(now.template, dict) else now.template
    return now if rules < RULES and then.template == default else then


def rules_changed_for(settings: Mapping[str, Any], files: Iterable[str]) -> bool:
    """Whether 0.3.0 reads such input otherwise than the releases before it may have."""
    return bool(settings.keys() & {"messages_column", "ids_column"}) or any(".tsv" in name.lower() for name in files)


def why_outdated(folder: Path, recipe: Recipe | None, prepare: Callable[[Recipe], Manifest]) -> str | None:
    """Packing the input again is the only sure way to know. The folder keeps the verdict, if it can be written to."""
    manifest = read_manifest(folder)
    if manifest.rules == RULES or not _may_differ(manifest):
        return None
    verdict = _verdicts.setdefault(
        folder.absolute(), read_json(folder / _VERDICT) if (folder / _VERDICT).is_file() else {}
    )
    if manifest.fingerprint not in verdict and (recipe := _recipe_of(manifest, folder, recipe)):
        note(f"{folder}: was packed before 0.3.0; checking once whether its recipe still gives the same targets")
        with suppress(OutageError, OSError):
            verdict[manifest.fingerprint] = _packs_the_same(manifest, recipe, prepare)
            write_json(folder / _VERDICT, verdict)
    if is_same := verdict.get(manifest.fingerprint):
        return None
    return (
        f"was packed before 0.3.0, and its recipe {'may' if is_same is None else 'would'} now give other tokens or "
        "targets; to pack it again, run its `looped data prepare` with another --out"
    )


def _may_differ(manifest: Manifest) -> bool:
    """Also if its first file is a CSV with tabs, or has lists of messages as text, which was then packed as text."""
    names = [file.name for file in manifest.source.files]
    if rules_changed_for(manifest.settings, names):
        return True
    with suppress(IndexError, OSError, UserError):
        if format_of(path := Path(names[0])) == "csv":
            with path.open("rb") as file:
                if b"\t" in file.readline(4096):
                    return True
        if "prompt_column" in manifest.settings:
            reading = Reading(
                **{key: manifest.settings[key] for key in manifest.settings.keys() & Reading.model_fields}
            )
            batch = next(read_piece(path, FilePiece(), reading))
            return any(is_conversation(json.loads(batch.text(row))) for row in batch.rows_to_sample())
    return False


def _packs_the_same(manifest: Manifest, recipe: Recipe, prepare: Callable[[Recipe], Manifest]) -> bool:
    with TemporaryDirectory() as out, redirect_stderr(io.StringIO()):
        try:
            again = prepare(recipe.model_copy(update={"out": Path(out, "data")}))
        except OutageError:
            raise
        except UserError:
            return False
    return [each.sha256 for each in again.shards] == [each.sha256 for each in manifest.shards]


def _recipe_of(manifest: Manifest, folder: Path, known: Recipe | None) -> Recipe | None:
    """A recipe for the same input and settings, if the input is small enough, and it and the tokenizer are at hand."""
    files, record = manifest.source.files, manifest.tokenizer
    as_then = {"eos_token": record.eos_token, "bos": False, "chat_date": _RELEASED_DAY}
    as_then |= {"tokenizer_revision": record.revision or "main"}
    if manifest.source.dataset or sum(file.bytes for file in files) > _MOST_RECHECKED_BYTES:
        return None
    if known:
        return known.model_copy(update=as_then)
    if manifest.settings["tokens"] and len(files) > 1:  # a budget's order depends on the files that it never reached
        return None
    with suppress(UserError):
        has_input = all(Path(file.name).is_file() and has_same_content(file.name, file) for file in files)
        if has_input and (record.revision or made_with_this_file(record, record.name)):
            places = {"input": [glob.escape(file.name) for file in files], "tokenizer": record.name, "out": folder}
            return Recipe.model_validate(manifest.settings | places | as_then)
    return None
