"""Where the built-in configs and launch scripts are, in a checkout or an installed wheel."""

from pathlib import Path

from looped_common.errors import UserError, suggest

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent
CONFIGS = _ROOT / "configs"
LAUNCH = _ROOT / "launch"


def find_config(name: str | Path, *, beside: Path | None = None, built_in: Path = CONFIGS) -> Path:
    """The file that `name` means: a path (relative to the file `beside`, if given), else a built-in config.

    A built-in one may be named without its folder where that is unambiguous: `history` for `studies/history`.
    """
    local = (beside.parent if beside else Path()) / Path(name).expanduser()
    for candidate in (local, Path(f"{local}.yaml"), built_in / name, built_in / f"{name}.yaml"):
        if candidate.is_file() and not (beside and candidate.samefile(beside)):
            return candidate
    known = {path.relative_to(built_in).with_suffix("").as_posix(): path for path in built_in.rglob("*.yaml")}
    matches = sorted(other for other, path in known.items() if path.stem == str(name))
    if len(matches) == 1:
        return known[matches[0]]
    origin = f"{beside}: " if beside else ""
    if matches:
        raise UserError(f"{origin}'{name}' names several built-in configs; choose from {', '.join(matches)}")
    raise UserError(f"{origin}'{name}' is neither a file nor a built-in config; {suggest(str(name), known)}")
