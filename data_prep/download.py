"""Downloading the text of a Hub file, restartably.

Of a Parquet file only the footer and the text column are asked for. They are written at their own offsets, with holes
between, so the copy reads like the original and the login node decodes nothing. Ranges are written in order, so the
size of the partial file says where to go on.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from data_prep.documents import text_chunks
from data_prep.hub import TransientError, with_retries
from data_prep.inputs import format_of
from data_prep.manifest import Source
from data_prep.workspace import locked
from looped_common.errors import UserError
from looped_common.files import sync_to_disk
from looped_common.progress import Progress, format_bytes

_RANGE_BYTES = 16 << 20
_CONNECTIONS = 8
_MAGIC = b"PAR1"

Range = tuple[int, int]


def download_text(source: Source, name: str, text_column: str, path: Path) -> None:
    remote, partial = _RemoteFile(source, name), path.with_name(f".{path.name}.partial")

    def is_here() -> bool:
        return path.exists() and path.stat().st_size == remote.size

    if is_here():
        return
    with locked(path.with_name(".lock")):  # recipes share downloads
        if is_here():
            return
        wanted = _text_ranges(remote, text_column) if format_of(name) == "parquet" else [(0, remote.size)]
        partial.touch()
        done = partial.stat().st_size
        ranges = [
            (at, min(at + _RANGE_BYTES, stop))
            for start, stop in wanted
            for at in range(max(start, done), stop, _RANGE_BYTES)
        ]
        with partial.open("r+b") as file, Progress(f"fetching {name}", len(ranges)) as progress:
            received = 0
            for (start, _), content in zip(ranges, _read_ahead(remote, ranges), strict=True):
                file.seek(start)
                file.write(content)
                received += len(content)
                progress.advance(1, f"{format_bytes(received)}  {format_bytes(received / progress.elapsed)}/s")
        sync_to_disk(partial)
        partial.replace(path)


class _RemoteFile:
    def __init__(self, source: Source, name: str) -> None:
        self._dataset, self.label = str(source.dataset), f"{source.dataset}/{name}"
        self._url = hf_hub_url(self._dataset, name, repo_type="dataset", revision=source.revision)
        self.size = with_retries(self._dataset, self._locate, is_dataset=True)

    def read(self, start: int, stop: int) -> bytes:
        return with_retries(self._dataset, lambda: self._request(start, stop), is_dataset=True)

    def _locate(self) -> int:
        """Ranges go straight to the storage that the Hub points to, so they do not count against its rate limit."""
        metadata = get_hf_file_metadata(self._url, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        if metadata.size is None:
            raise UserError(f"{self.label}: the server does not say how large it is; check HF_ENDPOINT")
        self._location = metadata.location
        return metadata.size

    def _request(self, start: int, stop: int) -> bytes:
        location = self._location
        is_hub = urlsplit(location).netloc == urlsplit(self._url).netloc
        headers = build_hf_headers(token=None if is_hub else False)  # the user's token goes to the Hub alone
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", location, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
            if reply.status_code in (401, 403, 410) and location != self._url:
                self._locate()
                raise TransientError("the download link expired")
            hf_raise_for_status(reply)
            is_range = reply.headers.get("Content-Range", "").startswith(f"bytes {start}-{stop - 1}/")
            if not is_range and self.size > _RANGE_BYTES:
                raise UserError(f"{self.label}: the server does not honour range requests; check HF_ENDPOINT")
            content = reply.read()
        if len(content) != (stop - start if is_range else self.size):
            raise TransientError("the answer was cut short")
        return content if is_range else content[start:stop]


def _text_ranges(remote: _RemoteFile, text_column: str) -> list[Range]:
    """The parts of a Parquet file that reading its text touches, in order."""
    tail = remote.read(remote.size - 8, remote.size) if remote.size >= 12 else b""
    footer_start = remote.size - 8 - int.from_bytes(tail[:4], "little")
    if tail[4:] != _MAGIC or footer_start < len(_MAGIC):
        raise UserError(f"{remote.label}: not a Parquet file")
    try:
        metadata = pq.read_metadata(pa.BufferReader(_MAGIC + remote.read(footer_start, remote.size)))
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{remote.label}: its Parquet footer cannot be read ({str(error).strip()})") from error
    ranges = [(0, len(_MAGIC)), (footer_start, remote.size)]
    for chunk in text_chunks(metadata, text_column, remote.label):
        start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        ranges += [(start, start + chunk.total_compressed_size)] if chunk.num_values else []
    return sorted(ranges)


def _read_ahead(remote: _RemoteFile, ranges: list[Range]) -> Iterator[bytes]:
    """The ranges' content in order, with only a few in memory."""
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        pending: deque[Future[bytes]] = deque()
        for start, stop in ranges:
            pending.append(pool.submit(remote.read, start, stop))
            if len(pending) == _CONNECTIONS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
