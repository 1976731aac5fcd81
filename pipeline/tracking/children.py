"""Starting this package's modules as processes."""

import os
import subprocess
import sys
from typing import Any

from pipeline.runs.provenance import SOURCE


def start(module: str, arguments: list[str], variables: dict[str, str], **streams: Any) -> subprocess.Popen[bytes]:
    """In a session of its own: Ctrl-C is for the parent, which then decides what the child does."""
    # The working directory may hold other code under our names.
    path = os.pathsep.join(filter(None, (str(SOURCE), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-P", "-m", f"pipeline.tracking.{module}", *arguments]
    return subprocess.Popen(
        command, env=os.environ | variables | {"PYTHONPATH": path}, start_new_session=True, **streams
    )
