"""The Hugging Face Hub: tokenizers, the files of a data set, and what to do when it says no."""

import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from data_prep.inputs import format_of, is_paperwork
from data_prep.recipe import Recipe
from looped_common.errors import UserError, suggest
from looped_common.progress import note, warn

T = TypeVar("T")

_WAITS = (0.5, 1, 2, 4, 8, 16, 32, 60, 60, 60, 60)  # five minutes in all, which is the Hub's rate-limit window
_TRIES_WITHOUT_NETWORK = 3
# With any compression, and with formats that cannot be read, so that no part of a corpus is overlooked.
_DATA_EXTENSION = re.compile(
    r"(?i)\.(parquet|pq|jsonl?|ndjson|te?xt|csv|tsv|arrow)(\.(gz|gzip|zstd?|xz|bz2|lz4|zip))?$"
)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class TransientError(OSError):
    """An answer that is worth asking for again."""


def with_retries(repository: str, call: Callable[[], T], *, is_dataset: bool) -> T:
    """The result of `call`, tried again after 429, 5xx and broken connections. Other refusals become UserError."""
    for attempt in itertools.count():
        try:
            return call()
        except errors.HFValidationError as error:
            raise UserError(f"{repository}: not a valid Hub name, which looks like owner/name") from error
        except (httpx.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, TransientError) as error:
            cause = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
            response = getattr(cause, "response", None)
            if response is not None and response.status_code < 500 and response.status_code not in (408, 429):
                raise _refusal(repository, is_dataset, cause, response) from error
            problem = f"HTTP {response.status_code}" if response is not None else " ".join(str(cause).split())[:120]
            is_unreachable = isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
            if constants.HF_HUB_OFFLINE or (is_unreachable and attempt + 1 >= _TRIES_WITHOUT_NETWORK):
                advice = "run `looped data fetch` where there is internet, with HF_HUB_OFFLINE unset"
                raise UserError(f"{repository}: not on this machine, and the Hub is out of reach; {advice}") from error
            if attempt == len(_WAITS):
                raise UserError(f"{repository}: the Hub keeps failing ({problem}); run this again to go on") from error
            wait = max(_WAITS[attempt], _requested_wait(response))
            note(f"{repository}: {problem}; trying again in {wait:g} s")
            time.sleep(wait)
    raise AssertionError("unreachable")


def _requested_wait(response: Any) -> float:
    if response is None:
        return 0
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    return min(limit.reset_in_seconds if limit and not limit.remaining else int(after) if after.isdigit() else 0, 600)


def _refusal(repository: str, is_dataset: bool, error: BaseException, response: Any) -> UserError:
    page = f"{constants.ENDPOINT}/{'datasets/' if is_dataset else ''}{repository}"
    access = f"accept its terms at {page}, wait for approval, then {_LOG_IN} with that account"
    if isinstance(error, errors.GatedRepoError):
        return UserError(f"{repository}: is gated; {access}")
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"{repository}: has no such revision; see {page}")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return UserError(f"{repository}: has no file {PurePosixPath(response.url.path).name}; see {page}")
    if isinstance(error, errors.RepositoryNotFoundError) or response.status_code == 404:
        what = "no such data set on the Hub" if is_dataset else "neither a local path nor a model on the Hub"
        return UserError(f"{repository}: {what}; check the spelling, or if it is private {_LOG_IN}")
    return UserError(f"{repository}: the Hub refused (HTTP {response.status_code}); if it is gated, {access}")


def download_tokenizer(name: str, revision: str, with_config: bool) -> tuple[Path, str]:
    """The repository's tokenizer.json in the Hub's cache, and its commit."""
    path = Path(
        with_retries(name, lambda: hf_hub_download(name, "tokenizer.json", revision=revision), is_dataset=False)
    )
    commit = path.parent.name

    def download_config() -> None:
        try:
            hf_hub_download(name, "tokenizer_config.json", revision=commit)
        except errors.EntryNotFoundError as error:
            # Passing over a file that exists but failed to arrive could change the separator.
            if not isinstance(error, errors.RemoteEntryNotFoundError) and not constants.HF_HUB_OFFLINE:
                raise

    if with_config:
        with_retries(name, download_config, is_dataset=False)
    return path, commit


def list_dataset(recipe: Recipe, revision: str) -> tuple[str, list[str]]:
    """The commit that `revision` means, and the files of the recipe's subset and split at that commit."""
    name, api, timeout = str(recipe.dataset), HfApi(), constants.HF_HUB_DOWNLOAD_TIMEOUT
    info = with_retries(name, lambda: api.dataset_info(name, revision=revision, timeout=timeout), is_dataset=True)

    # Not through fsspec's glob, as `datasets` does it: that passes over a folder whose listing fails.
    def list_files() -> list[str]:
        tree = api.list_repo_tree(name, recursive=True, revision=info.sha, repo_type="dataset")
        return [entry.path for entry in tree if isinstance(entry, RepoFile)]

    files = sorted(path for path in with_retries(name, list_files, is_dataset=True) if _is_data(path))
    splits = _splits(recipe, info.card_data or {}, files)
    if not splits:
        raise UserError(
            f"{name}: has no Parquet, JSONL or text files" + (f" in {recipe.subset}" if recipe.subset else "")
        )
    if recipe.split not in splits:
        raise UserError(f"{name}: has no split '{recipe.split}'; {suggest(recipe.split, splits)}")
    return str(info.sha), _of_one_format(name, splits[recipe.split])


def _of_one_format(dataset: str, files: list[str]) -> list[str]:
    """As `datasets` does, take the commonest: the rest are notes, or the same text again."""
    by_format = defaultdict(list)
    for path in files:
        extension = _DATA_EXTENSION.findall(path)[0][0].lower()
        by_format[format_of(f"file.{extension}") or extension].append(path)
    chosen = by_format.pop(max(by_format, key=lambda kind: (len(by_format[kind]), kind == "parquet", kind != "text")))
    if unreadable := [path for path in chosen if not format_of(path)]:
        raise UserError(f"{dataset}: {unreadable[0]} cannot be read; convert the files to Parquet, and use --input")
    if others := [path for paths in by_format.values() for path in paths]:
        warn(f"{dataset}: passing over {len(others)} file(s) of another format than {chosen[0]}, such as {others[0]}")
    return chosen


def _is_data(path: str) -> bool:
    from datasets.data_files import FILES_TO_IGNORE

    parts = PurePosixPath(path).parts
    is_hidden = any(part.startswith((".", "__", "/")) for part in parts)
    return bool(_DATA_EXTENSION.search(path)) and not (is_hidden or is_paperwork(path) or parts[-1] in FILES_TO_IGNORE)


def _splits(recipe: Recipe, card: Any, files: list[str]) -> dict[str, list[str]]:
    """The files of each split, by the rules of `datasets`: the card's configs, or else conventional names."""
    from datasets.data_files import ALL_DEFAULT_PATTERNS, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from fsspec.utils import glob_translate

    try:
        configs = MetadataConfigs.from_dataset_card_data(card) or MetadataConfigs({"default": {}})
        subset = recipe.subset or configs.get_default_config_name()
    except ValueError as error:
        raise UserError(f"{recipe.dataset}: its card is malformed ({' '.join(str(error).split())[:200]})") from error
    if subset not in configs:
        problem = f"has no subset '{subset}'" if subset else "needs a subset"
        raise UserError(f"{recipe.dataset}: {problem}; {suggest(subset or '', configs)}")
    config = configs[subset]
    folder = PurePosixPath(config.get("data_dir") or "")

    def matching(patterns: list[str]) -> list[str]:
        expression = re.compile("|".join(glob_translate(str(folder / pattern)) for pattern in patterns))
        return [path for path in files if expression.match(path)]

    for layout in [sanitize_patterns(config["data_files"])] if "data_files" in config else ALL_DEFAULT_PATTERNS:
        if splits := {str(split): found for split, patterns in layout.items() if (found := matching(patterns))}:
            return splits
    return {}
