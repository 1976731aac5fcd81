"""Why extra loops help or hurt: the geometry of the state, and what skipping one block does to later ones."""

from pipeline.analyze.analysis import Analysis, Difference, differences, open_analyses
from pipeline.analyze.figures import overlay_figures
from pipeline.analyze.request import AnalysisRequest, AnalysisSettings, is_up_to_date
from pipeline.analyze.run import analyze, write_overlay

__all__ = [
    "Analysis",
    "AnalysisRequest",
    "AnalysisSettings",
    "Difference",
    "analyze",
    "differences",
    "is_up_to_date",
    "open_analyses",
    "overlay_figures",
    "write_overlay",
]
