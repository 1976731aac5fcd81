"""Which code ran."""

import json
import os
import re
import subprocess
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from looped_common.files import read_json

SOURCE = Path(__file__).resolve().parents[2]
PACKAGES = ("data_prep", "looped_common", "pipeline")
FROZEN_STATE = "code.json"


def with_our_code(environment: Mapping[str, str]) -> dict[str, str]:
    """For a child Python, which must import this very code, installed or not."""
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, (str(SOURCE), environment.get("PYTHONPATH"))))}


@cache
def code_state() -> dict[str, Any]:
    """The git `commit` and the uncommitted `diff` of the code, new source files included. Either may be None."""
    if (SOURCE / FROZEN_STATE).is_file():
        return read_json(SOURCE / FROZEN_STATE)
    # Only Looped's own checkout counts, not a repository that happens to hold its virtual environment.
    if not (SOURCE / ".git").exists() or not (commit := _git("rev-parse", "--verify", "--quiet", "HEAD").strip()):
        return {"commit": _installed_commit(), "diff": None}
    untracked = _git("ls-files", "-z", "--others", "--exclude-standard", "--", *PACKAGES).split("\0")[:-1]
    diff = _git("diff", "--no-ext-diff", "--no-color", "HEAD", "--", *PACKAGES)
    diff += "".join(_git("diff", "--no-ext-diff", "--no-color", "--no-index", "/dev/null", name) for name in untracked)
    return {"commit": commit, "diff": only_code(diff)}


def only_code(diff: str | None) -> str | None:
    """The changes to the packages' files, and their new Python files. Any other file may hold a key, as profiles do."""

    def is_code(change: str) -> bool:
        is_in_a_package = re.match(rf"""diff --git "?(\w/)?({"|".join(PACKAGES)})/""", change)
        header = change.partition("\n")[0].rstrip('"')
        return bool(is_in_a_package) and (header.endswith(".py") or "\nnew file mode " not in change)

    return diff and "".join(filter(is_code, re.split(r"(?m)^(?=diff --git )", diff)))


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
