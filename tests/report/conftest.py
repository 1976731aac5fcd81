import csv

import pytest

from pipeline.study.report import write_report


class Report:
    def __init__(self, study):
        self.page = write_report(study).read_text(encoding="utf-8")
        self.folder = study.report

    def text(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def rows(self, name, **wanted):
        with (self.folder / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            rows = [{key: _parsed(text) for key, text in row.items()} for row in csv.DictReader(file)]
        return [row for row in rows if all(row[key] == value for key, value in wanted.items())]

    def row(self, name, **wanted):
        (row,) = self.rows(name, **wanted)
        return row


def _parsed(text):
    try:
        return float(text)
    except ValueError:
        return text or None


@pytest.fixture
def report(monkeypatch):
    """Writes a study's report but for its pictures, which take most of the time."""
    monkeypatch.setattr("pipeline.study.report._save_pictures", lambda *_: {})
    return Report
