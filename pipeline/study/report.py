"""A study's report: its page, each figure and table as a file of its own, and its summary for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from looped_common.charts import Charts, save_figure
from looped_common.errors import UserError
from looped_common.files import read_json, write_json, write_text
from looped_common.progress import Progress
from looped_common.tables import one_line, write_csv
from pipeline.report import depth, tables, tidy
from pipeline.report.arms import PARENT, having, parent_score, read_arms
from pipeline.report.chapters import Chapter, Corrections, chapters
from pipeline.report.contents import leaves, sections, warnings
from pipeline.report.figures import Picture
from pipeline.report.formats import Record, Table, as_latex, as_markdown, as_records, for_terminal
from pipeline.report.measures import LOSS, OVERALL
from pipeline.report.page import page_template
from pipeline.report.pairs import all_pairs
from pipeline.report.tuning import edge_warnings
from pipeline.runtime.study_folder import StudyFolder

FORMAT_VERSION = 1
PAGE, RECORD = "index.html", "report.json"


def write_report(study: StudyFolder) -> Path:
    """Write `study.report` from whatever the runs' folders hold now. Returns the page."""
    arms, out = read_arms(study), study.report
    found, problems = chapters(study, arms), tables.problems_table(arms)
    contents = [(chapter, sections(study, chapter)) for chapter in found]
    parts = [*([problems] if problems.rows else []), *(part for _, each in contents for part in leaves(each))]
    csv_only = {"all_scores": tidy.all_scores(arms), "all_differences": tidy.all_differences(found)}
    try:
        drawn = _save_pictures([part for part in parts if isinstance(part, Picture)], out)
        csv_only |= {f"{name}_numbers": each.figure.numbers for name, each in drawn.items()}
        files = [f"{name}.{suffix}" for name in drawn for suffix in ("png", "pdf")]
        files += _save_tables([part for part in parts if isinstance(part, Table)], csv_only, out)
        page = page_template(out).render(
            study=study,
            arms=arms,
            contents=contents,
            introductions=[] if study.questions else list(map(depth.introduce, depth.generated_tasks(arms))),
            warnings=list(dict.fromkeys(warnings(study, arms, found))),
            problems=problems,
            files=set(files),
            drawn=drawn,
            pairs=all_pairs(arms, Corrections(found)),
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
        for generated in depth.generated_tasks(chapter.arms):
            if len(generated.arms) == 1:
                yield depth.what_loops_bought(generated, generated.arms[0])


def read_answers(study: StudyFolder) -> list[str]:
    """Which arms the last report found best, a line for each measure and depth."""
    return read_json(study.report / RECORD, FORMAT_VERSION).get("answers", [])


def _save_pictures(pictures: Sequence[Picture], out: Path) -> dict[str, Charts]:
    drawn = {}
    with Progress("Figures drawn", len(pictures)) as progress:
        for picture in pictures:
            paths = (out / f"{picture.name}.{suffix}" for suffix in ("png", "pdf"))
            drawn[picture.name] = save_figure(picture.draw(), *paths)
            progress.advance()
    return drawn


def _save_tables(shown: Sequence[Table], csv_only: Mapping[str, list[Record]], out: Path) -> list[str]:
    """`csv_only` has the tables that are written only as CSV files."""
    records = {**csv_only, **{table.name: as_records(table) for table in shown}}
    records = {f"{name}.csv": rows for name, rows in records.items() if rows}
    texts = {f"{table.name}.md": as_markdown(table) for table in shown}
    texts |= {f"{table.name}.tex": as_latex(table) for table in shown}
    for name, rows in records.items():
        write_csv(out / name, rows)
    for name, text in texts.items():
        write_text(out / name, text)
    return [*records, *texts]


def _remove_leftovers(out: Path, written: set[str]) -> None:
    """An earlier report's figure must not pass for this one's. Files that a user put here stay."""
    with suppress(UserError):
        leftovers = set(read_json(out / RECORD, FORMAT_VERSION).get("files", [])) - written
        for path in [path for path in out.iterdir() if path.name in leftovers]:
            path.unlink()


def summary_table(study: StudyFolder) -> RenderableType:
    """The report's summary for the terminal: each arm below, at and beyond K, then whatever went wrong."""
    arms = read_arms(study, with_items=False)
    scores = [tables.scores_table(arms, measure) for measure in (LOSS, OVERALL) if having(arms, measure)]
    scores = [depth.gains_table(generated) for generated in depth.generated_tasks(arms)] or scores
    lines = list(dict.fromkeys(note for table in scores for note in table.notes))
    if not scores:
        lines.append("No arm has a validation loss or an Overall score.")
    levels = {measure: parent_score(arms, measure) for measure in (LOSS, OVERALL)}
    lines += [f"{each.title} of the {PARENT}: {each.format(level)}" for each, level in levels.items() if level]
    lines += edge_warnings(study)
    for arm in arms:
        for run in arm.runs:
            lines += [f"{arm.name}, seed {run.member.seed}: {state}: {reason}" for state, reason in run.problems]
    return Group(*map(for_terminal, scores), *(Text(one_line(line)) for line in lines))
