"""The Hugging Face Hub: tokenizers, the files of a data set, retries and errors."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from data_prep.inputs import (
    READABLE,
    OutageError,
    choose_split,
    dataset_splits,
    format_of,
    is_paperwork,
    of_commonest_format,
    warn_of_passed_over,
)
from data_prep.manifest import Source
from data_prep.recipe import Recipe
from looped_common.errors import UserError
from looped_common.progress import note

T = TypeVar("T")

_WAITS = (0.5, 1, 2, 4, 8, 16, 32, 60, 60, 60, 60)  # five minutes in all, which is the Hub's rate-limit window
_TRIES_WITHOUT_NETWORK = 3
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def with_retries(repository: str, call: Callable[[], T], *, is_dataset: bool) -> T:
    """The result of `call`, tried again after 429, 5xx and broken connections. Other refusals become UserError."""
    for attempt in itertools.count():
        try:
            return call()
        except errors.HFValidationError as error:
            raise UserError(f"{repository}: not a valid Hub name, which looks like owner/name") from error
        except (httpx.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
            cause = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
            response = getattr(cause, "response", None)
            if response is not None and response.status_code < 500 and response.status_code not in (408, 429):
                raise _refusal(repository, is_dataset, cause, response) from error
            problem = f"HTTP {response.status_code}" if response is not None else " ".join(str(cause).split())[:120]
            is_unreachable = isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
            if constants.HF_HUB_OFFLINE or (is_unreachable and attempt + 1 >= _TRIES_WITHOUT_NETWORK):
                advice = "run `looped data fetch` where there is internet, with HF_HUB_OFFLINE unset"
                raise OutageError(
                    f"{repository}: not on this machine, and the Hub is out of reach; {advice}"
                ) from error
            if attempt == len(_WAITS):
                raise OutageError(f"{repository}: the Hub keeps failing ({problem}); run again to go on") from error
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


def download_tokenizer(name: str, revision: str, extras: list[str]) -> tuple[Path, str]:
    """The repository's tokenizer.json in the Hub's cache, with those of `extras` that exist, and its commit."""
    path = Path(
        with_retries(name, lambda: hf_hub_download(name, "tokenizer.json", revision=revision), is_dataset=False)
    )
    commit = path.parent.name

    def download_extra(extra: str) -> None:
        try:
            hf_hub_download(name, extra, revision=commit)
        except errors.EntryNotFoundError as error:
            # Skipping a file that exists but failed to download could change the separator.
            response = getattr(error.__cause__, "response", None)  # a mirror's 404 does not say what is missing
            is_absent = isinstance(error, errors.RemoteEntryNotFoundError) or getattr(response, "status_code", 0) == 404
            if not is_absent and not constants.HF_HUB_OFFLINE:
                raise

    for extra in extras:
        with_retries(name, partial(download_extra, extra), is_dataset=False)
    return path, commit


def list_dataset(recipe: Recipe, revision: str) -> tuple[str, list[str]]:
    """The commit that `revision` means, and the files of the recipe's subset and split at that commit."""
    name, api, timeout = str(recipe.dataset), HfApi(), constants.HF_HUB_DOWNLOAD_TIMEOUT
    info = with_retries(name, lambda: api.dataset_info(name, revision=revision, timeout=timeout), is_dataset=True)

    # `datasets` uses fsspec's glob, which silently skips a folder whose listing fails.
    def list_files() -> list[str]:
        tree = api.list_repo_tree(name, recursive=True, revision=info.sha, repo_type="dataset")
        return sorted(entry.path for entry in tree if isinstance(entry, RepoFile))

    files = [path for path in with_retries(name, list_files, is_dataset=True) if _is_data(path)]
    splits = dataset_splits(name, files, info.card_data or {}, recipe.subset)
    if not splits:
        raise UserError(f"{name}: has no file of {READABLE}" + (f" in {recipe.subset}" if recipe.subset else ""))
    files = choose_split(name, splits, recipe.split)
    taken = of_commonest_format(files)
    warn_of_passed_over(name, set(files) - set(taken))
    return str(info.sha), taken


def _is_data(path: str) -> bool:
    is_hidden = any(part.startswith((".", "__", "/")) for part in PurePosixPath(path).parts)
    return bool(format_of(path)) and not (is_hidden or is_paperwork(path) or path.lower().endswith(".md"))


def download_file(source: Source, name: str, folder: Path) -> None:
    """Put a file of the data set at `folder / name`."""
    dataset, path = str(source.dataset), folder / name

    def download() -> None:
        if path.exists():  # recipes share downloads, and a copy may have been cut short since
            url = hf_hub_url(dataset, name, repo_type="dataset", revision=source.revision)
            if path.stat().st_size == get_hf_file_metadata(url).size:
                return
            path.unlink(missing_ok=True)
        note(f"fetching {name}")
        hf_hub_download(dataset, name, repo_type="dataset", revision=source.revision, local_dir=folder)

    with_retries(dataset, download, is_dataset=True)
