import io
from types import SimpleNamespace

import pytest

from looped_common import progress
from looped_common.progress import Progress, format_bytes, format_count, format_duration


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_log_gets_plain_lines_first_last_and_now_and_then(clock, capsys):
    with Progress("train", 1006, start=1000, interval=10) as counter:
        for _ in range(6):
            clock.now += 4
            counter.advance(detail="loss 3.1")
    assert capsys.readouterr() == (
        "",
        "train 1,001/1,006  loss 3.1  0m 20s left\n"
        "train 1,004/1,006  loss 3.1  0m 08s left\n"
        "train 1,006/1,006  loss 3.1  0m 00s left\n",
    )


def test_quiet_progress_only_counts(capsys):
    with Progress("train", 2, quiet=True) as counter:
        counter.advance(2)
    assert (counter.done, *capsys.readouterr()) == (2, "", "")


def test_a_terminal_gets_a_bar_with_text_left_as_it_is(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setenv("COLUMNS", "80")
    with Progress("[/runs]", 2) as counter:
        counter.advance(2)
    assert "━" in terminal.getvalue()
    assert "[/runs] 2/2" in terminal.getvalue()


@pytest.mark.parametrize(
    ("formatter", "value", "text"),
    [
        (format_count, 999, "999"),
        (format_count, 999_999, "1M"),
        (format_count, 218_507_264, "219M"),
        (format_count, 12e9, "12B"),
        (format_bytes, 1500, "1.5 kB"),
        (format_bytes, 48e9, "48.0 GB"),
        (format_duration, 59.6, "1m 00s"),
        (format_duration, 3725, "1h 02m"),
        (format_duration, 180_000, "2d 2h"),
    ],
)
def test_formats(formatter, value, text):
    assert formatter(value) == text
