"""The report's folder: the page, and each figure and table as files. What a study did not measure is left out."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jinja2
import matplotlib
from rich.console import Group, RenderableType
from rich.text import Text

from looped_common.errors import UserError, some_of
from looped_common.files import read_json, write_json, write_text
from looped_common.plots import save_figure
from looped_common.progress import Progress
from looped_common.tables import one_line, write_csv
from pipeline.generate.latency import Latency
from pipeline.report import curves, tables
from pipeline.report.arms import Arm, Caveats, having, headline_measures, read_arms, task_measures
from pipeline.report.comparisons import RESAMPLES, Comparison, compare
from pipeline.report.figures import DIFFICULTIES, Picture, diagnostic_pictures, draw_forest, draw_heat_maps, levels
from pipeline.report.formats import Table, as_latex, as_markdown, as_records, for_terminal
from pipeline.report.measures import LOSS, OVERALL, Measure
from pipeline.runs.study_folder import StudyFolder

Comparisons = Mapping[Measure, Sequence[Comparison]]
FORMAT_VERSION = 1
PAGE, RECORD = "index.html", "report.json"
_PIXELS_PER_INCH = 100  # on the page, so that all figures' text has one size
_MOST_TASK_PANELS = 24


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence["Picture | Table | Section"]  # a section inside another starts folded


def sections(arms: Sequence[Arm], comparisons: Comparisons) -> list[Section]:
    parts = {measure.title: _headline(arms, measure, comparisons[measure]) for measure in headline_measures(arms)}
    parts |= {
        "Published scores": iter([tables.published_table(arms)]),
        "Cost of depth": _costs(arms),
        "Tasks": _tasks(arms, comparisons),
        "Diagnostics": _diagnostics(arms),
        "Training": _training(arms),
        "Arms": iter([tables.arms_table(arms)]),
    }
    kept = {title: [p for p in found if not isinstance(p, Table) or p.rows] for title, found in parts.items()}
    return [Section(title, found) for title, found in kept.items() if found]


Parts = Iterator[Picture | Table | Section]


def _headline(arms: Sequence[Arm], measure: Measure, comparisons: Sequence[Comparison]) -> Parts:
    caption = f"{measure.title} against executed depth, as the mean over seeds."
    yield Picture(measure.name, caption, partial(curves.draw_curves, arms, [measure], curves.DEPTH))
    yield tables.scores_table(arms, measure)
    if any(comparison.differences for comparison in comparisons):
        caption = (
            f"{measure.title}: each arm against its baseline at equal executed depth. Each panel has its own scale."
        )
        yield Picture(f"{measure.name}_differences", caption, partial(draw_forest, comparisons, measure))
    for table in tables.differences_table(comparisons, measure), tables.best_table(arms, measure):
        yield Section(table.title, [table]) if len(arms) > 8 and table.rows else table


def _costs(arms: Sequence[Arm]) -> Parts:
    arms = [arm for arm in arms if arm.evaluations]
    if not (measures := _plotted(arms)):
        return
    caption = "Scores against the FLOPs of a forward pass at the training sequence length, the head included."
    yield Picture("flops", caption, partial(curves.draw_curves, arms, measures, curves.flops(arms)))

    # Times from different machines or batch shapes never share an axis.
    setups: dict[str, dict[Arm, list[Latency]]] = {}
    for arm in arms:
        for rows in (run.timings for run in arm.runs if {row.loops for row in run.timings} & set(arm.loops)):
            row = rows[0]
            shape = f"batch {row.batch}, {row.prompt_tokens} prompt tokens, {row.new_tokens} new tokens"
            setups.setdefault(f"Timed on {row.device}, {row.precision}, {shape}.", {}).setdefault(arm, rows)
    for number, (setup, timings) in enumerate(setups.items(), 1):
        for phase, label in (("decode", "Decoding time per token (ms)"), ("prefill", "Time to the first token (ms)")):
            cost = curves.time_taken(timings, f"{phase}_ms", label)
            draw = partial(curves.draw_curves, list(timings), _plotted(list(timings)), cost, [setup])
            name = f"latency_{phase}" + (f"_{number}" if len(setups) > 1 else "")
            yield Picture(name, f"Scores against the measured {phase} latency.", draw)


def _plotted(arms: Sequence[Arm]) -> list[Measure]:
    return headline_measures(arms) or task_measures(arms)[:_MOST_TASK_PANELS]


def _tasks(arms: Sequence[Arm], comparisons: Comparisons) -> Parts:
    if not (tasks := task_measures(arms)):
        return
    draw = partial(curves.draw_curves, arms, tasks[:_MOST_TASK_PANELS], curves.DEPTH)
    yield Picture("tasks", "Each task against executed depth.", draw)
    yield tables.tasks_table(arms, tasks)
    for landmark in ("K", "3K"):
        yield tables.task_differences_table({task: comparisons[task] for task in tasks}, landmark)
    for task, difficulty in DIFFICULTIES.items():
        if any(levels(arm, task) for arm in having(arms, task)):
            caption = f"{task.title} by {difficulty.lower()} and executed depth, on one colour scale."
            yield Picture(f"{task.name}_by_difficulty", caption, partial(draw_heat_maps, arms, task))


def _diagnostics(arms: Sequence[Arm]) -> Parts:
    overlays = [Section(names, pictures) for names, pictures in diagnostic_pictures(arms)]
    yield from overlays[0].parts if len(overlays) == 1 else overlays


def _training(arms: Sequence[Arm]) -> Parts:
    if found := curves.read_curves(arms):
        caption = "One line for each seed, unfinished runs included. Neighbouring steps are averaged."
        yield Picture("training", caption, partial(curves.draw_training, found))


def write_report(study: StudyFolder) -> Path:
    """Write `study.report` from whatever the runs' folders hold now. Returns the page."""
    arms, out = read_arms(study), study.report
    measures = headline_measures(arms) + task_measures(arms)
    comparisons = compare(arms, measures)
    problems, verdicts, body = (
        tables.problems_table(arms),
        tables.verdicts_table(arms, comparisons),
        sections(arms, comparisons),
    )
    parts = [*(table for table in (problems, verdicts) if table.rows), *_leaves(body)]

    shown = [part for part in parts if isinstance(part, Table)]
    records = {"all_scores": tables.all_scores(arms, measures), "all_differences": tables.all_differences(comparisons)}
    records |= {table.name: as_records(table) for table in shown}
    sheets = {f"{name}.csv": rows for name, rows in records.items() if rows}
    texts = {f"{table.name}.md": as_markdown(table) for table in shown}
    texts |= {f"{table.name}.tex": as_latex(table) for table in shown}
    try:
        images = _save_pictures([part for part in parts if isinstance(part, Picture)], out)
        texts[PAGE] = _template().render(
            study=study,
            arms=arms,
            warnings=list(_warnings(arms, comparisons)),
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


def _warnings(arms: Sequence[Arm], comparisons: Comparisons) -> Iterator[str]:
    scored = [arm for arm in arms if arm.evaluations]
    if not scored:
        yield "No arm has scores yet."
    refused: dict[tuple[Arm, str], list[str]] = {}
    for measure, of_measure in comparisons.items():
        for comparison in of_measure:
            if comparison.refusal and comparison.arm.has(measure):
                refused.setdefault((comparison.arm, comparison.refusal.partition(" (")[0]), []).append(measure.title)
    for (arm, reason), titles in refused.items():
        where = "" if len(titles) == sum(map(arm.has, comparisons)) else f" on {some_of(titles)}"
        yield f"{arm.name} is not compared with {arm.baseline}{where}: {reason}."

    caveats = Caveats.of(arms, headline_measures(arms) or task_measures(arms))
    if marked := [arm.name for arm in arms if caveats.is_marked(arm)]:
        yield f"† marks what was measured on other data or under other limits than the rest: {', '.join(marked)}."
    yield from Caveats.of(arms, task_measures(arms)).general
    precisions = {each.record["precision"] for arm in scored for each in arm.evaluations.values()}
    if len(precisions) > 1:
        yield f"The runs were evaluated in different precisions ({', '.join(sorted(precisions))}), which moves scores."
    for arm in scored:
        scores = (score for each in arm.evaluations.values() for column in each.scores.values() for score in column)
        if broken := sorted({score.loops for score in scores if score.non_finite}):
            yield (
                f"{arm.name} gave values that are not finite at r = {some_of([str(loops) for loops in broken])}. "
                "Such a loss is left out of the figures, and such an item counts as wrong."
            )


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


def summary_table(study: StudyFolder) -> RenderableType:
    """The report's gist for the terminal: each arm below, at and beyond K, then whatever went wrong."""
    arms = read_arms(study, with_items=False)
    scores = [tables.scores_table(arms, measure) for measure in (LOSS, OVERALL) if having(arms, measure)]
    lines = list(dict.fromkeys(note for table in scores for note in table.notes))
    if not scores:
        lines.append("No arm has a validation loss or an Overall score.")
    for arm in arms:
        for run in arm.runs:
            lines += [f"{arm.name}, seed {run.member.seed}: {state}: {reason}" for state, reason in run.problems]
    return Group(*map(for_terminal, scores), *(Text(one_line(line)) for line in lines))
