"""CSV files that are whole or absent, and safe to open in a spreadsheet."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from looped_common.files import atomic_file


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """The first row names the columns. None is an empty cell, and floats keep the nine digits that fp32 can need."""
    with atomic_file(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # or a spreadsheet would run the text as a formula
    return f"{value:.9g}" if isinstance(value, float) else value
