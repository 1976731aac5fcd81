"""Which files a recipe means, and the order to read them in."""

import glob
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import yaml

from data_prep.manifest import MANIFEST, SPLITS, TOKENIZER, WORK, SourceFile
from looped_common.errors import UserError, some_of, suggest
from looped_common.files import sha256_file, sha256_json
from looped_common.progress import warn

Format = Literal["parquet", "arrow", "json", "csv", "text"]
_FORMATS: dict[str, Format] = {  # in the order that breaks a tie
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
READABLE = "Parquet, Arrow, JSON, CSV or text (.parquet, .arrow, .jsonl, .json, .csv, .tsv, .txt, .md)"
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2|lz4|zip)$", re.IGNORECASE)
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|changelog|checksums?|(md5|sha\d+)sums?)(\.\w+)?"
    r"|(config|state|dataset_infos?|dataset_dict)\.json|cache-[0-9a-f]{16}.*\.arrow",  # what `datasets` keeps
    re.IGNORECASE,
)
_MAY_NAME_A_SPLIT = re.compile(r"train|val|dev|test|-of-")


class OutageError(UserError):
    """The source is out of reach. Nothing is wrong with the recipe, so what it has pinned is kept."""


def format_of(name: str | Path) -> Format | None:
    return _FORMATS.get(_extension(name))


def _extension(name: str | Path) -> str:
    return Path(_COMPRESSED.sub("", Path(name).name.lower())).suffix


def is_paperwork(name: str | Path) -> bool:
    return bool(_PAPERWORK.fullmatch(Path(name).name))


def find_files(
    patterns: Iterable[str | Path], out: Path | None = None, subset: str | None = None, split: str = "train"
) -> list[str]:
    """Absolute paths for files, folders and globs: in the order given, and by name within each."""
    found: list[str] = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        files = _expand(path, out)
        names = [name for name in files if format_of(name) and (is_paperwork(path) or not is_paperwork(name))]
        if not names:
            problem = "not a format that can be read; give" if path.is_file() else "matches no file of"
            raise UserError(f"{pattern}: {problem} {READABLE}")
        if path.is_dir():
            names = _data_in_folder(path, names, subset, split)
        elif subset or split != "train":
            warn(f"{pattern}: is read whole; subset and split choose only among the files of a folder")
        warn_of_passed_over(path, set(files) - set(names))
        found += names
    unique = list(dict.fromkeys(found))
    if len(unique) < len(found):
        warn(f"{len(found) - len(unique)} input file(s) are named more than once, and are read once")
    return unique


def list_files(patterns: Iterable[str], out: Path) -> list[str]:
    """Every file that the patterns stand for, whether or not it is read."""
    return list(dict.fromkeys(name for pattern in patterns for name in _expand(Path(pattern).expanduser(), out)))


def warn_of_passed_over(origin: str | Path, names: set[str]) -> None:
    if names:
        listed = some_of([name.removeprefix(f"{Path(origin).absolute()}/") for name in sorted(names)])
        warn(f"{origin}: passing over {len(names)} file(s): {listed}")


def _data_in_folder(folder: Path, files: list[str], subset: str | None, split: str) -> list[str]:
    """The files that `datasets` would take. That library is slow to import, so it is used only if splits may exist."""
    by_name = {os.path.relpath(file, folder): file for file in files}
    names, card = list(by_name), _read_card(folder / "README.md")
    if format_of(names[0]) == "arrow" and any((folder / mark).exists() for mark in ("state.json", "dataset_dict.json")):
        return _saved_to_disk(folder, split)
    has_configs = bool(card.get("configs"))
    if subset and not has_configs:
        warn(f"{folder}: has no card that defines subsets, so '{subset}' chooses nothing; name that subset's folder")
    is_asked = has_configs or split != "train"
    if is_asked or (len(names) > 1 and any(map(_MAY_NAME_A_SPLIT.search, names))):
        splits = dataset_splits(folder, names, card, subset if has_configs else None)
        # In a folder of plain texts, a name such as "train journey.txt" does not mean a split.
        is_chance = {*map(format_of, names)} == {"text"} and 2 * sum(map(len, splits.values())) < len(names)
        if is_asked or (splits.get(split, names) != names and not is_chance):
            return [by_name[name] for name in of_commonest_format(choose_split(folder, splits, split))]
    # Parquet and JSON Lines are never notes about a corpus.
    commonest = set(of_commonest_format(files))
    return [file for file in files if file in commonest or _extension(file) in (".parquet", ".pq", ".jsonl", ".ndjson")]


def _read_card(path: Path) -> dict[str, Any]:
    if not path.is_file() or not path.read_bytes().startswith(b"---"):
        return {}
    from huggingface_hub import metadata_load

    try:
        return metadata_load(path) or {}
    except (ValueError, yaml.YAMLError):
        return {}  # an ordinary README that begins with a horizontal rule


def _saved_to_disk(folder: Path, split: str) -> list[str]:
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder.absolute()))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{folder}: cannot be read as a saved data set ({error}); is it damaged?") from error
    splits = saved.cache_files if isinstance(saved, datasets.DatasetDict) else {split: saved.cache_files}
    return [os.path.normpath(file["filename"]) for file in choose_split(folder, splits, split)]


def dataset_splits(origin: str | Path, names: list[str], card: Any, subset: str | None) -> dict[str, list[str]]:
    """The files of each split, by the rules of `datasets`: the card's configs, or else conventional names."""
    from datasets.data_files import _get_data_files_patterns, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from fsspec.utils import glob_translate

    def matching(*patterns: str) -> list[str]:
        folder = PurePosixPath(config.get("data_dir") or "")
        expression = re.compile("|".join(glob_translate(str(folder / pattern)) for pattern in patterns))
        return [name for name in names if expression.match(name)]

    try:
        configs = MetadataConfigs.from_dataset_card_data(card) or MetadataConfigs({"default": {}})
        subset = subset or configs.get_default_config_name()
    except ValueError as error:
        raise UserError(f"{origin}: its card is malformed ({' '.join(str(error).split())[:200]})") from error
    if subset not in configs:
        problem = f"has no subset '{subset}'" if subset else "needs a subset"
        raise UserError(f"{origin}: {problem}; {suggest(subset or '', configs)}")
    config = configs[subset]
    if not matching("**"):
        return {}
    layout = sanitize_patterns(config["data_files"]) if "data_files" in config else _get_data_files_patterns(matching)
    return {str(split): found for split, patterns in layout.items() if (found := matching(*patterns))}


def choose_split(origin: str | Path, splits: dict[str, list[Any]], split: str) -> list[Any]:
    if split not in splits:
        raise UserError(f"{origin}: has no split '{split}'; {suggest(split, splits)}")
    return splits[split]


def of_commonest_format(names: list[str]) -> list[str]:
    """The files of the commonest format, as in `datasets`. The rest are notes, or the same text again."""
    not_notes = [name for name in names if not (name.endswith(".md") and Path(name).stem.isupper())]
    counts = Counter(map(_extension, not_notes or names))
    commonest = _FORMATS[max(_FORMATS, key=counts.__getitem__)]
    return [name for name in names if format_of(name) == commonest]


def _expand(path: Path, out: Path | None) -> list[str]:
    """Every file that a name, a folder or a glob stands for, but for those of the data folder itself."""
    if not path.exists() and not glob.has_magic(path.name if path.parent.is_dir() else str(path)):
        raise UserError(f"{path}: no such file or folder")
    ours = [str(out.absolute() / name) for name in (MANIFEST, TOKENIZER, WORK, *SPLITS)] if out else []
    matches = [str(path)] if path.is_file() else _matches(path)
    names = {os.path.abspath(match) for match in matches}  # noqa: PTH100 (links keep their own names and extensions)
    return sorted(name for name in names if not Path(name).is_dir() and not _is_within(name, ours))


def _matches(path: Path) -> list[str]:
    """`glob.glob`, except that a folder which exists is taken literally, and `*.jsonl` also finds A.JSONL."""
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = "**/*" if root == path else str(path.relative_to(root))
    pattern = re.sub(r"(\.\w+)+$", lambda extension: _either_case(extension[0]), pattern)

    def find(part: str) -> list[Path]:
        return [root / match for match in glob.glob(part, root_dir=root, recursive=True)]  # noqa: PTH207

    # glob silently skips a folder that it may not list.
    for folder in (folder for parent in Path(pattern).parents for folder in find(f"{parent}/")):
        if not os.access(folder, os.R_OK | os.X_OK):
            raise UserError(f"{folder}: may not be read; get access to it, or name inputs that leave it out")
    return list(map(str, find(pattern)))


def _either_case(text: str) -> str:
    return "".join(f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in text)


def _is_within(name: str, places: list[str]) -> bool:
    return any(name == place or name.startswith(place + os.sep) for place in places)


def seeded_order(names: list[str], seed: int) -> list[str]:
    """A shuffle in which every prefix draws on the folders in proportion to their number of files.

    The order comes from hashes of relative names, so it depends on no random generator and not on where the files lie.
    """
    root = os.path.commonpath([Path(name).parent for name in names])
    folders = defaultdict(list)
    for name in names:
        folders[str(Path(name).parent.relative_to(root))].append(name)

    def draw(*key: str) -> float:
        return int(sha256_json([seed, *key])[:13], 16) / 16**13

    places = {}
    for folder, members in folders.items():
        offset = draw(folder)
        for rank, (_, name) in enumerate(sorted((draw(folder, Path(name).name), name) for name in members)):
            places[name] = (rank + offset) / len(members)
    return sorted(names, key=places.__getitem__)


def describe_file(name: str) -> SourceFile:
    path = Path(name)
    try:
        status = path.stat()
        return SourceFile(name=name, bytes=status.st_size, sha256=sha256_file(path), modified_ns=status.st_mtime_ns)
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror})") from error


def warn_of_odd_files(files: list[SourceFile]) -> None:
    """A failed export leaves an empty file. A copy, a link or an unpacked archive would be trained on twice."""
    if empty := [file.name for file in files if not file.bytes]:
        warn(f"{len(empty)} input file(s) are empty, such as {empty[0]}")
    first: dict[str, str] = {}
    copies = {}
    for file in files:
        for mark in (_COMPRESSED.sub("", file.name), file.sha256):
            if mark and file.bytes and first.setdefault(mark, file.name) != file.name:
                copies[file.name] = first[mark]
    if copies:
        copy, original = min(copies.items())
        warn(f"{len(copies)} input file(s) seem to repeat another, as {copy} does {original}; all are read")


def is_untouched(file: SourceFile) -> bool:
    try:
        status = Path(file.name).stat()
    except FileNotFoundError:
        return False
    return (status.st_size, status.st_mtime_ns) == (file.bytes, file.modified_ns)


def refuse_changed(files: Iterable[SourceFile]) -> None:
    if changed := [file.name for file in files if not is_untouched(file)]:
        raise UserError(f"{changed[0]}: changed while it was being read; run the command again once it is whole")


def has_same_content(name: str, file: SourceFile) -> bool:
    """Reads the file only if it was moved or touched."""
    if name == file.name and is_untouched(file):
        return True
    return Path(name).stat().st_size == file.bytes and sha256_file(Path(name)) == file.sha256
