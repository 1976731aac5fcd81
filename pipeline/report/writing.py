"""The report's folder: the page, and each figure and table as files of their own."""

import base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import jinja2
import matplotlib

from looped_common.errors import UserError
from looped_common.files import read_json, write_json, write_text
from looped_common.plots import save_figure
from looped_common.progress import Progress
from looped_common.tables import write_csv
from pipeline.report.arms import headline_measures, read_arms, task_measures
from pipeline.report.comparisons import compare
from pipeline.report.contents import Section, sections
from pipeline.report.difference_tables import all_differences
from pipeline.report.drawing import Picture
from pipeline.report.findings import verdicts_table, warnings
from pipeline.report.formats import Table, as_latex, as_markdown, as_records
from pipeline.report.score_tables import all_scores, problems_table
from pipeline.report.statistics import RESAMPLES
from pipeline.runs.study_folder import StudyFolder

FORMAT_VERSION = 1
PAGE, RECORD = "index.html", "report.json"
_PIXELS_PER_INCH = 100  # on the page, so that all figures' text has one size


def write_report(study: StudyFolder) -> Path:
    """Write `study.report` from whatever the runs' folders hold now. Returns the page."""
    arms, out = read_arms(study), study.report
    measures = headline_measures(arms) + task_measures(arms)
    comparisons = compare(arms, measures)
    problems, verdicts, body = problems_table(arms), verdicts_table(arms, comparisons), sections(arms, comparisons)
    parts = [*(table for table in (problems, verdicts) if table.rows), *_leaves(body)]

    tables = [part for part in parts if isinstance(part, Table)]
    records = {"all_scores": all_scores(arms, measures), "all_differences": all_differences(comparisons)}
    records |= {table.name: as_records(table) for table in tables}
    sheets = {f"{name}.csv": rows for name, rows in records.items() if rows}
    texts = {f"{table.name}.md": as_markdown(table) for table in tables}
    texts |= {f"{table.name}.tex": as_latex(table) for table in tables}
    try:
        images = _save_pictures([part for part in parts if isinstance(part, Picture)], out)
        texts[PAGE] = _template().render(
            study=study,
            arms=arms,
            warnings=list(warnings(arms, comparisons)),
            problems=problems,
            verdicts=verdicts,
            sections=body,
            images=images,
            sheets=sheets,
            resamples=RESAMPLES,
        )
        for name, rows in sheets.items():
            write_csv(out / name, rows)
        for name, text in texts.items():
            write_text(out / name, text)
        _remove_leftovers(out, {*sheets, *texts, *(f"{name}.{suffix}" for name in images for suffix in ("png", "pdf"))})
    except OSError as error:
        raise UserError(f"{out}: cannot be written ({error.strerror}); mend that, and run `looped report`") from error
    return out / PAGE


def _leaves(parts: Iterable[Picture | Table | Section]) -> Iterator[Picture | Table]:
    for part in parts:
        yield from _leaves(part.parts) if isinstance(part, Section) else [part]


def _save_pictures(pictures: list[Picture], out: Path) -> dict[str, tuple[str, int]]:
    """Each one's PNG in base 64, and its width on the page."""
    images = {}
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with matplotlib.rc_context({"pdf.fonttype": 42}), Progress("Figures drawn", len(pictures)) as progress:
        for picture in pictures:
            figure, png = picture.draw(), out / f"{picture.name}.png"
            save_figure(figure, png)
            figure.set_layout_engine("none")  # laying it out again would take as long as drawing it
            save_figure(figure, png.with_suffix(".pdf"))
            width = round(figure.get_figwidth() * _PIXELS_PER_INCH)
            images[picture.name] = base64.b64encode(png.read_bytes()).decode(), width
            progress.advance()
    return images


def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("page.html")


def _remove_leftovers(out: Path, written: set[str]) -> None:
    """An earlier report's figure must not pass for this one's. Files that a user put here stay."""
    with suppress(UserError):
        leftovers = set(read_json(out / RECORD, FORMAT_VERSION).get("files", [])) - written
        for path in [path for path in out.iterdir() if path.name in leftovers]:
            path.unlink()
    write_json(out / RECORD, {"format_version": FORMAT_VERSION, "files": sorted(written)})
