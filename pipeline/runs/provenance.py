"""Which code ran."""

import json
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from looped_common.files import read_json

SOURCE = Path(__file__).resolve().parents[2]
PACKAGES = ("data_prep", "looped_common", "pipeline")
FROZEN_STATE = "code.json"


@cache
def code_state() -> dict[str, Any]:
    """The git `commit` and the uncommitted `diff`, new source files included. Either may be None."""
    if (SOURCE / FROZEN_STATE).is_file():
        return read_json(SOURCE / FROZEN_STATE)
    # Only Looped's own checkout counts, not a repository that happens to hold its virtual environment.
    if not (SOURCE / ".git").exists() or not (commit := _git("rev-parse", "--verify", "--quiet", "HEAD").strip()):
        return {"commit": _installed_commit(), "diff": None}
    untracked = _git("ls-files", "-z", "--others", "--exclude-standard", "--", *PACKAGES).split("\0")[:-1]
    diff = _git("diff", "--no-ext-diff", "--no-color", "HEAD")
    diff += "".join(_git("diff", "--no-ext-diff", "--no-color", "--no-index", "/dev/null", name) for name in untracked)
    return {"commit": commit, "diff": diff}


@cache
def package_versions() -> dict[str, str]:
    return dict(sorted((each.name, each.version) for each in metadata.distributions() if each.name))


def _git(*arguments: str) -> str:
    try:
        command = ["git", "--no-optional-locks", "-C", str(SOURCE), *arguments]
        return subprocess.run(command, capture_output=True, check=False).stdout.decode(errors="replace")
    except OSError:
        return ""


def _installed_commit() -> str | None:
    """pip records the commit of a package installed from a git URL."""
    try:
        origin = json.loads(metadata.distribution("looped-pretrain").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    return origin.get("vcs_info", {}).get("commit_id")
