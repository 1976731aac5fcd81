"""How each run trained, the unfinished ones too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pipeline.report.arms import Arm, commonest
from pipeline.report.caveats import Caveats
from pipeline.report.drawing import arm_legend, arm_style, grid

_MOST_POINTS = 200

Curve = tuple[np.ndarray, np.ndarray]  # tokens, and a value
Curves = dict[str, list[tuple[Arm, Curve]]]  # by the label of their axis
_LOSS, _VALIDATION, _NORM = "Training loss (nats)", "Validation loss at K (nats)", "Gradient norm"


def read_curves(arms: Sequence[Arm]) -> Curves:
    curves: Curves = {}
    for arm in arms:
        for run in (run for run in arm.runs if run.training):
            rows = list(run.member.run.metrics())
            for name, key in ((_LOSS, "loss"), (_VALIDATION, f"val_loss/r{arm.layout.loops}"), (_NORM, "grad_norm")):
                if points := [(row["tokens"], row[key]) for row in rows if row.get(key) is not None]:
                    tokens, values = np.array(points, dtype=float).T
                    curves.setdefault(name, []).append((arm, (tokens, values)))
    return curves


def draw_training(curves: Curves) -> Figure:
    longest = max(tokens[-1] for of_panel in curves.values() for _, (tokens, _) in of_panel)
    unit, size = next(
        each for each in (("billions", 1e9), ("millions", 1e6), ("thousands", 1e3), ("", 1)) if longest >= each[1]
    )
    # The first steps' fall hides how the runs end, so two panels leave them out.
    shown = [(_LOSS, 0.0), (_LOSS, longest / 2), (_VALIDATION, longest / 4), (_NORM, 0.0)]
    shown = [(name, start) for name, start in shown if name in curves]
    figure, panels = grid(len(shown), 3 if len(shown) == 3 else 2, (3.4 if len(shown) == 3 else 4.5, 3.0))
    for panel, (name, start) in zip(panels, shown, strict=True):
        for arm, (tokens, values) in curves[name]:
            late = tokens >= start
            if late.any():
                x, y = (_thin(each[late], _MOST_POINTS // (5 if start else 1)) for each in (tokens / size, values))
                marker: dict[str, Any] = {} if name == _VALIDATION or len(x) == 1 else {"marker": "none"}
                panel.plot(x, y, **{**arm_style(arm), "linewidth": 1.1, **marker})
        panel.set(xlabel=f"Training tokens ({unit})" if unit else "Training tokens", ylabel=name)
        if start and name == _LOSS:
            panel.set_title("Second half", loc="right", size=9, color="0.35")
        if name == _NORM and 0 < 30 * panel.dataLim.y0 < panel.dataLim.y1:
            panel.set_yscale("log")

    arms = sorted({arm for of_panel in curves.values() for arm, _ in of_panel}, key=lambda arm: arm.index)
    caveats, data = Caveats(), {arm.name: arm.training.data_fingerprint for arm in arms}
    for arm in (arm for arm in arms if data[arm.name] != data[commonest(data)]):
        caveats.mark(arm, f"trained on other data ({data[arm.name][:8]})")
    arm_legend(figure, arms, caveats, marker="none")
    return figure


def _thin(values: np.ndarray, most: int) -> np.ndarray:
    """Means over neighbouring steps."""
    return np.array([part.mean() for part in np.array_split(values, min(len(values), most))])
