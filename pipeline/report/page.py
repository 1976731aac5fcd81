"""The report's folder: the page, and each figure and table as files of their own."""

import base64
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import jinja2
import matplotlib
from rich.console import Group, RenderableType
from rich.text import Text

from looped_common.errors import UserError
from looped_common.files import read_json, read_text, write_json, write_text
from looped_common.plots import DPI, quiet_about_glyphs, save_figure
from looped_common.progress import Progress
from looped_common.tables import one_line, write_csv
from looped_common.yaml_files import read_yaml
from pipeline.report import depth, tables
from pipeline.report.arms import having, headline_measures, read_arms, task_measures
from pipeline.report.contents import Chapter, chapters, leaves, warnings
from pipeline.report.figures import Picture
from pipeline.report.formats import Record, Table, as_latex, as_markdown, as_records, for_terminal
from pipeline.report.measures import LOSS, OVERALL
from pipeline.report.tuning import edge_warnings
from pipeline.runs.study_folder import StudyFolder

FORMAT_VERSION = 1
PAGE, RECORD = "index.html", "report.json"
_PIXELS_PER_INCH = 100  # on the page, so that all figures' text has one size


def write_report(study: StudyFolder) -> Path:
    """Write `study.report` from whatever the runs' folders hold now. Returns the page."""
    arms, out = read_arms(study), study.report
    found, problems = chapters(study, arms), tables.problems_table(arms)
    parts = [*[problems] * bool(problems.rows), *(part for chapter in found for part in leaves(chapter.sections))]
    sheets = {
        "all_scores": tables.all_scores(arms, headline_measures(arms) + task_measures(arms)),
        "all_differences": [
            row | ({"question": chapter.question.name} if chapter.question else {})
            for chapter in found
            for row in tables.all_differences(chapter.comparisons)
        ],
    }
    try:
        files = _save_pictures([part for part in parts if isinstance(part, Picture)], out)
        files += _save_tables([part for part in parts if isinstance(part, Table)], sheets, out)
        cautions = list(dict.fromkeys(warnings(study, arms, found)))
        page = _template(out).render(
            study=study, arms=arms, chapters=found, warnings=cautions, problems=problems, files=set(files)
        )
        write_text(out / PAGE, page)
        _remove_leftovers(out, {*files, PAGE})
        record = {"files": sorted([*files, PAGE]), "answers": list(_answers(found))}
        write_json(out / RECORD, {"format_version": FORMAT_VERSION, **record})
    except OSError as error:
        raise UserError(f"{out}: cannot be written ({error.strerror}); mend that, and run `looped report`") from error
    return out / PAGE


def _answers(found: Sequence[Chapter]) -> Iterator[str]:
    for chapter in found:
        if chapter.question and chapter.rankings:
            yield chapter.question.title
        for ranking in chapter.rankings:
            yield f"{ranking.heading}: {ranking.entries[0].arm.name} is best ({ranking.verdict}). {ranking.sentence}"
        for ladder in depth.ladders(chapter.arms):
            if len(ladder.arms) == 1:
                yield depth.what_loops_bought(ladder, ladder.arms[0])


def read_answers(study: StudyFolder) -> list[str]:
    """Which arms the last report found best, a line for each measure and depth."""
    return read_json(study.report / RECORD, FORMAT_VERSION).get("answers", [])


def _save_pictures(pictures: Sequence[Picture], out: Path) -> list[str]:
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with (
        matplotlib.rc_context({"pdf.fonttype": 42}),
        quiet_about_glyphs(),
        Progress("Figures drawn", len(pictures)) as progress,
    ):
        for picture in pictures:
            figure = picture.draw()
            save_figure(figure, out / f"{picture.name}.png")
            figure.set_layout_engine("none")  # laying it out again would take as long as drawing it
            save_figure(figure, out / f"{picture.name}.pdf")
            progress.advance()
    return [f"{picture.name}.{suffix}" for picture in pictures for suffix in ("png", "pdf")]


def _save_tables(shown: Sequence[Table], sheets: Mapping[str, list[Record]], out: Path) -> list[str]:
    """`sheets` are only CSV files."""
    records = {**sheets, **{table.name: as_records(table) for table in shown}}
    records = {f"{name}.csv": rows for name, rows in records.items() if rows}
    texts = {f"{table.name}.md": as_markdown(table) for table in shown}
    texts |= {f"{table.name}.tex": as_latex(table) for table in shown}
    for name, rows in records.items():
        write_csv(out / name, rows)
    for name, text in texts.items():
        write_text(out / name, text)
    return [*records, *texts]


def _template(out: Path) -> jinja2.Template:
    here = Path(__file__).parent
    terms = read_yaml(here / "terms.yaml")

    def embedded(name: str) -> str:
        """The page holds every file that it shows or links to, as it is often sent alone."""
        kind = {".png": "image/png", ".pdf": "application/pdf", ".csv": "text/csv"}.get(Path(name).suffix, "text/plain")
        return f"data:{kind};base64,{base64.b64encode((out / name).read_bytes()).decode()}"

    def width(name: str) -> int:
        (pixels,) = struct.unpack_from(">I", (out / name).read_bytes(), 16)  # where a PNG's header has it
        return round(pixels * _PIXELS_PER_INCH / DPI)

    def terms_in(*texts: str) -> dict[str, str]:
        return {name: term["means"] for name, term in terms.items() if re.search(term["matches"], " ".join(texts))}

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(here),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    helpers = {"embedded": embedded, "width": width, "terms_in": terms_in, "read": lambda name: read_text(out / name)}
    return environment.get_template("page.html", globals={"terms": terms, **helpers})


def _remove_leftovers(out: Path, written: set[str]) -> None:
    """An earlier report's figure must not pass for this one's. Files that a user put here stay."""
    with suppress(UserError):
        leftovers = set(read_json(out / RECORD, FORMAT_VERSION).get("files", [])) - written
        for path in [path for path in out.iterdir() if path.name in leftovers]:
            path.unlink()


def summary_table(study: StudyFolder) -> RenderableType:
    """The report's gist for the terminal: each arm below, at and beyond K, then whatever went wrong."""
    arms = read_arms(study, with_items=False)
    scores = [tables.scores_table(arms, measure) for measure in (LOSS, OVERALL) if having(arms, measure)]
    scores = [depth.gains_table(ladder) for ladder in depth.ladders(arms)] or scores
    lines = list(dict.fromkeys(note for table in scores for note in table.notes))
    if not scores:
        lines.append("No arm has a validation loss or an Overall score.")
    lines += edge_warnings(study)
    for arm in arms:
        for run in arm.runs:
            lines += [f"{arm.name}, seed {run.member.seed}: {state}: {reason}" for state, reason in run.problems]
    return Group(*map(for_terminal, scores), *(Text(one_line(line)) for line in lines))
