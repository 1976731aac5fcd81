"""A study's comparisons and rankings, question by question, with one verdict for each comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.report.arms import Arm, all_measures
from pipeline.report.comparisons import Difference, compare
from pipeline.report.verdicts import Comparisons, Ranking, rank, summary_differences
from pipeline.runtime.study_folder import Question, StudyFolder


@dataclass(frozen=True)
class Chapter:
    """One of the study's questions, or the whole of a study that has none."""

    question: Question | None
    arms: list[Arm]
    comparisons: Comparisons
    rankings: list[Ranking]


class Corrections:
    """The comparisons that the summary rests on are corrected for their number, wherever else they appear too."""

    def __init__(self, found: Sequence[Chapter]) -> None:
        rankings = [ranking for chapter in found for ranking in chapter.rankings]
        summary = [each for chapter in found for each in summary_differences(chapter.arms, chapter.comparisons)]
        most = max(len(summary), len(rankings))
        self._counts = {(lead.measure, lead.sides): len(rankings) for each in rankings for lead in each.leads}
        # An arm that beats every other has passed the ranking's own test, which settles each of its leads.
        sweeps = [each for each in rankings if all(self(lead).outcome > 0 for lead in each.leads)]
        settled = {(lead.measure, lead.sides) for each in sweeps for lead in each.leads}
        for key in {(each.measure, each.sides) for each in summary} - settled:
            self._counts[key] = most

    def __call__(self, difference: Difference) -> Difference:
        among = self._counts.get((difference.measure, difference.sides))
        return replace(difference, among=among) if among else difference


def chapters(study: StudyFolder, arms: list[Arm]) -> list[Chapter]:
    drafts = [_draft(question, _arms_of(question, arms)) for question in study.questions] or [_draft(None, arms)]
    corrections = Corrections(drafts)
    return [_corrected(draft, corrections) for draft in drafts]


def _arms_of(question: Question, arms: Sequence[Arm]) -> list[Arm]:
    by_name = {arm.name: arm for arm in arms}
    listed = enumerate(question.baselines.items())
    return [replace(by_name[name], baseline=base, index=at) for at, (name, base) in listed if name in by_name]


def _draft(question: Question | None, arms: list[Arm]) -> Chapter:
    return Chapter(question, arms, compare(arms, all_measures(arms)), list(rank(arms)))


def _corrected(draft: Chapter, correct: Corrections) -> Chapter:
    comparisons = {
        measure: [
            replace(each, differences={at: correct(one) for at, one in each.differences.items()}) for each in found
        ]
        for measure, found in draft.comparisons.items()
    }
    rankings = [replace(each, leads=list(map(correct, each.leads))) for each in draft.rankings]
    return replace(draft, comparisons=comparisons, rankings=rankings)
