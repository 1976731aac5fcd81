"""A data folder at a URL, copied once to each node and checked against its manifest."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from data_prep.manifest import MANIFEST, TASK, TOKENIZER, Manifest, Shard, read_manifest
from looped_common.errors import UserError
from looped_common.files import atomic_file, sha256_file, sha256_json, write_json
from looped_common.lock import WriterLock
from looped_common.progress import Progress, format_bytes, note, warn

_WAITS = (0.5, 1, 2, 4, 8, 15, 30)
_CONNECTIONS = 4
# webdataset's own curl line reads no ~/.netrc, and waits for ever on a connection that stalls.
_CURL = "curl --silent --show-error --fail --location --globoff --netrc-optional --connect-timeout 30 --speed-time 60"
_COMMANDS = {"http": f"{_CURL} URL", "https": f"{_CURL} URL", "s3": "aws s3 cp URL -", "gs": "gsutil cat URL"}
_REFUSAL = re.compile(r"(error: |\()(?!408|429)4\d\d\b|No URLs matched")


class _OutOfReachError(UserError):
    pass


def is_url(location: object) -> bool:
    """Whether `location` is a URL. A URL that may hold a secret is refused, before anything can print or save it."""
    if not re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", str(location)):
        return False
    if re.search(r"[?#]|^[^/]*//([^/]*|[^/]*:(?!\d+/).*)@", str(location)):
        advice = "put them in ~/.netrc, or in the store's usual variables"
        raise UserError(f"a data URL may hold no user, password or query, as logs and configs would keep it; {advice}")
    return True


def local_folder(
    location: str | Path, cache: str | Path | None = None, shards: bool | str = True, manifest: Manifest | None = None
) -> Path:
    """A local folder as it is, and for a URL this node's copy: the small files, and all shards, none or one split's.

    A given `manifest` pins the data, whatever the URL holds by now, and a complete copy then needs no network.
    """
    if not is_url(location):
        return Path(location).expanduser()
    url = str(location).rstrip("/")
    if urlsplit(url).scheme not in _COMMANDS:
        raise UserError(f"{url}: cannot be fetched; a data URL starts with {'://, '.join(_COMMANDS)}://")
    home = (Path(cache).expanduser() if cache else _default_cache()) / sha256_json(url)[:16]
    try:
        manifest = manifest or _fetch_manifest(url, home)
        # One folder for each fingerprint, so that new data at the URL cannot change a running job's files.
        # The folder keeps the URL's base name, by which scores know a source.
        folder = home / manifest.fingerprint[:16] / Path(url).name
        if not (folder / MANIFEST).exists():
            _fetch(url, folder, TOKENIZER, partial(_is_tokenizer, manifest))
            if task := manifest.task:
                _fetch(url, folder, TASK, lambda path: sha256_file(path) == task.sha256)
            write_json(folder / MANIFEST, manifest.model_dump(mode="json"))
        if shards:
            _fetch_shards(url, folder, [each for each in manifest.shards if shards in (True, Path(each.path).parts[0])])
    except OSError as error:
        raise UserError(f"{home}: cannot be written ({error.strerror}); make room, or set data.cache") from error
    return folder


def _default_cache() -> Path:
    cache = Path(tempfile.gettempdir(), f"looped-data-{os.getuid()}")
    cache.mkdir(mode=0o700, exist_ok=True)
    if cache.lstat().st_uid != os.getuid():
        raise UserError(f"{cache}: belongs to another user; set data.cache")
    return cache


def _fetch_manifest(url: str, home: Path) -> Manifest:
    try:
        _fetch(url, home, MANIFEST, lambda _: True)
    except _OutOfReachError as error:
        if not (home / MANIFEST).exists():
            raise
        warn(f"{error}. Going on with this node's earlier copy")
    try:
        manifest = read_manifest(home)
    except UserError as error:
        raise UserError(str(error).replace(str(home), url)) from error
    if not all(re.fullmatch(r"(train|val)/[\w-]+\.tar", shard.path) for shard in manifest.shards):
        raise UserError(f"{url}/{MANIFEST}: names a shard outside its folder, so Looped did not write it")
    return manifest


def _is_tokenizer(manifest: Manifest, path: Path) -> bool:
    from data_prep.tokenizer import tokenizer_hash

    try:
        return tokenizer_hash(path) == manifest.tokenizer_hash
    except UserError:
        return False


def _fetch_shards(url: str, folder: Path, shards: list[Shard]) -> None:
    def missing() -> list[Shard]:
        sizes = {path: path.stat().st_size for path in folder.glob("*/*.tar")}
        return [shard for shard in shards if sizes.get(folder / shard.path) != shard.bytes]

    def fetch(shard: Shard) -> int:
        _fetch(url, folder, shard.path, lambda path: sha256_file(path) == shard.sha256)
        return shard.bytes

    if not missing():
        return
    with WriterLock(folder / ".lock", wait=True):  # one of a node's ranks fetches, and the others find it done
        for path in folder.glob("*/.*.tmp"):
            path.unlink()
        wanted, received = missing(), 0
        progress = Progress(f"fetching {url}", len(shards), start=len(shards) - len(wanted))
        with ThreadPoolExecutor(_CONNECTIONS) as pool, progress:
            for size in pool.map(fetch, wanted):
                received += size
                progress.advance(1, f"{format_bytes(received)}  {format_bytes(received / progress.elapsed)}/s")


def _fetch(url: str, folder: Path, name: str, is_right: Callable[[Path], bool]) -> None:
    source, wrong = f"{url}/{name}", set()
    with atomic_file(folder / name) as temporary:
        for wait in (*_WAITS, None):
            if (problem := _copy(source, temporary)) is None:
                if is_right(temporary):
                    return
                if (digest := sha256_file(temporary)) in wrong:
                    raise UserError(f"{source}: is not the file that the manifest describes; upload it again")
                wrong.add(digest)
                problem = "it does not match the manifest"
            if _REFUSAL.search(problem):
                raise UserError(f"{source}: was refused ({problem}); check the URL, and your credentials for it")
            if wait is None:
                raise _OutOfReachError(f"{source}: could not be fetched ({problem}); what has arrived is kept")
            note(f"{source}: {problem}; trying again in {wait:g} s")
            time.sleep(wait)


def _copy(source: str, path: Path) -> str | None:
    """Download `source` to `path`. Returns the error, or None on success."""
    from webdataset.gopen import Pipe

    command = [source if word == "URL" else word for word in _COMMANDS[urlsplit(source).scheme].split()]
    if not shutil.which(command[0]):
        raise UserError(f"{source}: fetching it needs `{command[0]}`, which is not on the PATH")
    with path.open("wb") as file, tempfile.TemporaryFile() as log:
        with Pipe(command, mode="rb", stderr=log, ignore_errors=True) as pipe:
            shutil.copyfileobj(pipe, file, 1 << 20)
        log.seek(0)
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
    return (last_line or f"exit status {pipe.status}") if pipe.status else None
