"""Two laws: how the loss saturates with the loops at inference, and what a loop in training is worth.

A parameter that the data cannot pin down is None, so that nobody prints it.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import least_squares, minimize_scalar

from looped_common.intervals import Estimate, percentiles, resample_weights, standard_errors

RESAMPLES = 200
FEWEST_LOOP_COUNTS, FEWEST_CELLS = 4, 8

_RATES = (0.005, 10.0)  # at these bounds a curve is a straight line, or a step
_NEGLIGIBLE = 0.1  # of the loss's whole fall
Shape = Literal["saturates", "still falling", "rises again", "does not fall", "irregular"]


@dataclass(frozen=True)
class Saturation:
    """L(r) = limit + size·exp(−rate·r), as Parcae writes it."""

    shape: Shape
    limit: Estimate | None = None
    size: Estimate | None = None
    rate: Estimate | None = None


def fit_saturation(loops: np.ndarray, losses: np.ndarray) -> Saturation:
    """`losses` is [sequences, loop counts]. The intervals come from resampling the sequences."""
    curve = losses.mean(0)
    if not np.isfinite(curve).all():
        return Saturation("irregular")
    resampled = resample_weights(len(losses), RESAMPLES, seed=0) @ losses
    lowest = int(curve.argmin())
    fall = curve[0] - curve[lowest]

    def is_surely_above_lowest(at: int) -> bool:
        return percentiles(resampled[:, at] - resampled[:, lowest])[0] > 0

    if not is_surely_above_lowest(0):
        return Saturation("does not fall")
    limit, size, rate = fitted = _fit_exponential(loops, curve)
    is_over = math.exp(-rate * (loops[-1] - loops[0])) < _NEGLIGIBLE  # the fitted fall
    if is_surely_above_lowest(-1) and (curve[-1] - curve[lowest] > _NEGLIGIBLE * fall / 2 or not is_over):
        return Saturation("rises again")
    if np.abs(limit + size * np.exp(-rate * loops) - curve).max() > _NEGLIGIBLE * fall:
        return Saturation("irregular")
    if not is_over and lowest < len(curve) - 1:
        return Saturation("saturates")  # the curve has turned, though the fit would go on falling

    low, high = percentiles(np.array([_fit_exponential(loops, each) for each in resampled]))
    limit_, size_, rate_ = (
        Estimate(float(value), *((float(a), float(b)) if len(losses) > 1 else (None, None)))
        for value, a, b in zip(fitted, low, high, strict=True)
    )
    # The rate shows only if some of the fall is left at the second loop count, and most of it is over at the last.
    is_too_slow = math.exp(-low[2] * (loops[-1] - loops[0])) > 0.5
    is_too_fast = math.exp(-high[2] * (loops[1] - loops[0])) < 1e-3
    has_rate = not (is_too_slow or is_too_fast) and high[2] < 4 * low[2]
    shape: Shape = "saturates" if is_over else "still falling"
    if min(limit, low[0]) < 0:  # no loss is negative, so this curve is not the one that the loss follows
        return Saturation(shape)
    return Saturation(shape, None if is_too_slow else limit_, *((size_, rate_) if has_rate else (None, None)))


def _fit_exponential(loops: np.ndarray, curve: np.ndarray) -> tuple[float, float, float]:
    """Least squares. At a given rate the other two parameters are a linear fit, so only the rate is searched."""

    def line(rate: float) -> tuple[float, float, float]:
        decay = np.exp(-rate * (loops - loops[0]))
        centred = decay - decay.mean()
        slope = centred @ curve / (centred @ centred)
        return curve.mean() - slope * decay.mean(), slope, np.square(curve - curve.mean() - slope * centred).sum()

    bounds = (math.log(_RATES[0]), math.log(_RATES[1] / min(loops[0], loops[1] - loops[0])))
    rate = math.exp(minimize_scalar(lambda log: line(math.exp(log))[2], bounds=bounds, method="bounded").x)
    limit, slope, _ = line(rate)
    return limit, slope * math.exp(min(rate * loops[0], 700)), rate


class Runs(NamedTuple):
    """One entry for each run. Parameter counts leave out the embedding and the head."""

    once: np.ndarray  # parameters outside the loop
    recurrent: np.ndarray
    loops: np.ndarray  # in training
    tokens: np.ndarray
    loss: np.ndarray


class _Parameter(NamedTuple):
    lowest: float
    highest: float
    widest: float  # a wider interval is uninformative
    is_log: bool = False


_LAW = {
    "A": _Parameter(-5, 35, math.log(100), is_log=True),
    "alpha": _Parameter(0, 2.5, 0.25),
    "B": _Parameter(-5, 35, math.log(100), is_log=True),
    "beta": _Parameter(0, 2.5, 0.25),
    "E": _Parameter(-3, 2, math.log(3), is_log=True),
    "phi": _Parameter(-3, 3, 0.6),
}
_BOUNDS = np.array([each[:2] for each in _LAW.values()]).T
_HUBER = 1e-3


@dataclass(frozen=True)
class ScalingLaw:
    """L = E + A·(once + loops^phi·recurrent)^−alpha + B·tokens^−beta."""

    best: dict[str, float]  # every parameter, pinned down or not, to draw the fitted curve
    estimates: dict[str, Estimate | None]
    cells: int  # distinct sizes, loop counts and lengths

    def effective_parameters(self, runs: Runs) -> np.ndarray:
        return runs.once + runs.loops ** self.best["phi"] * runs.recurrent

    def loss(self, effective_parameters: np.ndarray, tokens: float | np.ndarray) -> np.ndarray:
        best = self.best
        return best["E"] + best["A"] * effective_parameters ** -best["alpha"] + best["B"] * tokens ** -best["beta"]


def fit_scaling_law(runs: Runs, resamples: int = RESAMPLES) -> ScalingLaw:
    """Fit by Huber's loss on ln L. The intervals come from resampling cells, each with all its seeds."""
    runs = Runs(*(np.asarray(column, dtype=float) for column in runs))
    # Plain least squares nears the minimum far sooner than Huber's loss, which is almost piecewise linear.
    fits = (_solve(runs, _solve(runs, start, "linear")[0], "huber") for start in _starts(runs))
    best = min(fits, key=lambda fit: fit[1])[0]

    cell = np.unique(np.stack(runs[:4], 1), axis=0, return_inverse=True)[1].ravel()
    cells, resampled = int(cell.max()) + 1, []
    for counts in np.rint(cells * resample_weights(cells, resamples, seed=0)).astype(int):
        resampled.append(_solve(Runs(*(np.repeat(column, counts[cell]) for column in runs)), best, "huber")[0])
    low, high = percentiles(np.array(resampled))
    widths = np.maximum(high - low, _linearised_widths(runs, best))

    values, estimates = {}, {}
    for at, (name, parameter) in enumerate(_LAW.items()):
        value, *ends = (math.exp(each[at]) if parameter.is_log else float(each[at]) for each in (best, low, high))
        is_inside = parameter.lowest + 1e-3 < low[at] and high[at] < parameter.highest - 1e-3
        is_pinned = cells >= FEWEST_CELLS and is_inside and widths[at] <= parameter.widest
        values[name], estimates[name] = value, Estimate(value, *ends) if is_pinned else None
    for factor, exponent in (("A", "alpha"), ("B", "beta")):  # a factor means nothing without its exponent
        estimates[factor] = estimates[exponent] and estimates[factor]
    return ScalingLaw(values, estimates, cells)


def _starts(runs: Runs) -> list[np.ndarray]:
    """Starting points for the fit. In each, the three terms share the loss equally."""
    third, size, tokens = math.log(runs.loss.mean() / 3), np.log(runs.once + runs.recurrent), np.log(runs.tokens)
    return [
        np.clip([third + alpha * size.mean(), alpha, third + beta * tokens.mean(), beta, third, phi], *_BOUNDS)
        for alpha, beta, phi in itertools.product((0.1, 0.4), (0.2, 0.5), (0.1, 0.8))
    ]


def _solve(runs: Runs, start: np.ndarray, loss: str) -> tuple[np.ndarray, float]:
    """The loss is flat near its minimum, so the fit needs an exact Jacobian and far tighter tolerances than scipy's."""
    fit = least_squares(
        lambda point: _errors_and_slopes(runs, point)[0],
        start,
        lambda point: _errors_and_slopes(runs, point)[1],
        _BOUNDS,
        loss=loss,
        f_scale=_HUBER,
        ftol=1e-10,
        xtol=1e-10,
        gtol=1e-12,
    )
    return fit.x, fit.cost


def _errors_and_slopes(runs: Runs, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each run's error in ln L, and its derivative by each parameter."""
    log_a, alpha, log_b, beta, log_e, phi = point
    looped = runs.loops**phi * runs.recurrent
    size, log_tokens = runs.once + looped, np.log(runs.tokens)
    terms = np.exp([log_a - alpha * np.log(size), log_b - beta * log_tokens, np.full_like(size, log_e)])
    a, b, e = terms / terms.sum(0)
    slopes = [a, -a * np.log(size), b, -b * log_tokens, e, -a * alpha * looped / size * np.log(runs.loops)]
    return np.log(terms.sum(0) / runs.loss), np.stack(slopes, 1)


def _linearised_widths(runs: Runs, best: np.ndarray) -> np.ndarray:
    """Interval widths from the Jacobian. They are huge for an unidentifiable parameter, which refits never move."""
    errors, slopes = _errors_and_slopes(runs, best)
    _, strengths, directions = np.linalg.svd(slopes, full_matrices=len(slopes) < len(_LAW))
    strengths = np.pad(strengths, (0, len(_LAW) - len(strengths)))
    noise = max(math.sqrt(errors @ errors / max(len(errors) - len(_LAW), 1)), 1e-4)
    return 2 * standard_errors() * noise * np.linalg.norm(directions / np.maximum(strengths, 1e-9)[:, None], axis=0)
