"""Running `looped` as a user does."""

import subprocess
import sys
from unittest.mock import patch

import pytest

from pipeline.cli.main import main

LOOPED = [sys.executable, "-m", "pipeline"]


def looped(*arguments):
    """In this process, which saves importing torch again. Returns the exit code."""
    with patch.object(sys, "argv", ["looped", *map(str, arguments)]), pytest.raises(SystemExit) as exit_:
        main()
    return exit_.value.code


def refusal(capsys, *arguments):
    """The one line with which `looped` refuses, having started no process."""
    capsys.readouterr()
    with patch.object(subprocess, "Popen", side_effect=AssertionError("a process was started")):
        assert looped(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    return line
