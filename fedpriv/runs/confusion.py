"""The confusion matrix as flat cells, and what can be read from them under noise.

With many classes the noise of all the empty cells would swamp the scores. The cells are then only
each class's hits, misses and false alarms. A mistake is in two of them, at 1/√2 each, so either
way a row adds a vector of norm 1.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.rows import Indices

Floats = NDArray[np.floating[Any]]
Interval = tuple[float, float]

LARGEST_MATRIX = 12
Z = NormalDist().inv_cdf(0.975)  # Intervals hold the truth 95 times in 100.
_SHARES = np.linspace(0, 1, 2001)


def size(classes: int) -> int:
    return 3 * classes if classes > LARGEST_MATRIX else max(classes, 1) ** 2


def cells(truth: Indices, predicted: Indices, weights: Floats, classes: int) -> Floats:
    if classes <= LARGEST_MATRIX:
        return np.bincount(truth * classes + predicted, weights, size(classes)).astype(float)
    right, wrong = weights * (truth == predicted), weights * (truth != predicted) / 2**0.5
    parts = (truth, right), (truth, wrong), (predicted, wrong)
    return np.concatenate([np.bincount(*part, classes) for part in parts], dtype=float)


def total(counts: Floats, classes: int) -> tuple[float, int]:
    """The rows that the cells count, and that sum's noise variance as a multiple of a cell's."""
    if classes <= LARGEST_MATRIX:
        return float(counts.sum()), counts.size
    return float(counts[:classes].sum() + counts[classes:].sum() / 2**0.5), 2 * classes


def scores(
    counts: Floats, labels: Sequence[str], rows: float, variance: float, rows_variance: float
) -> tuple[dict[str, float], dict[str, Interval], list[dict[str, Any]], list[list[float]] | None]:
    """Overall scores, their intervals, scores by class, and the matrix.

    `rows` is the best estimate of the total, and `variance` that of the noise on each cell.
    """
    classes, matrix = len(labels), None
    counted, spread = total(counts, classes)
    excess = (counted - rows) / spread if variance else 0.0  # Each cell gives back its part.
    if classes <= LARGEST_MATRIX:
        square = (counts - excess).reshape(classes, classes)
        hits, true, predicted = square.diagonal(), square.sum(axis=1), square.sum(axis=0)
        matrix, of_mistakes = square.round(1).tolist(), (classes - 1) * variance
    else:
        hits, misses, alarms = counts.reshape(3, classes) * [[1], [2**0.5], [2**0.5]] - excess
        true, predicted, of_mistakes = hits + misses, hits + alarms, 2 * variance

    # Each noise term is the variance of "the part less a share of the whole", at every share.
    pull = classes / spread
    noise = classes * variance * (1 - pull) + rows_variance * (_SHARES - pull) ** 2
    (accuracy,) = _shares(np.array([hits.sum()]), np.array([rows]), noise)
    precision, recall, overlap = (
        _shares(hits, whole, variance * (1 - _SHARES) ** 2 + sides * of_mistakes * _SHARES**2)
        for whole, sides in ((predicted, 1), (true, 1), (true + predicted - hits, 2))
    )
    f1 = 2 * overlap / (1 + overlap)
    overall = {
        "accuracy": accuracy,
        "majority_baseline": _largest_share(true, rows, variance + of_mistakes, rows_variance),
        "macro_f1": f1.mean(axis=0) if variance else _exact_mean(f1[true + predicted > 0.5 / rows]),
    }
    by_class = {"precision": precision, "recall": recall, "f1": f1}
    return (
        {name: float(row[0]) for name, row in overall.items()},
        {name: (float(row[1]), float(row[2])) for name, row in overall.items()},
        [
            {"label": label, "share": float(np.clip(true[i] / rows, 0, 1))}
            | {name: float(table[i, 0]) for name, table in by_class.items()}
            | {f"{name}_interval": table[i, 1:].tolist() for name, table in by_class.items()}
            for i, label in enumerate(labels)
        ],
        matrix,
    )


def _shares(parts: Floats, wholes: Floats, noise: Floats, z: float = Z) -> Floats:
    """Each part's share of its whole, as rows of (estimate, low, high).

    The interval holds each of `_SHARES` that the counts do not contradict, given binomial
    sampling and the noise (Fieller's method; with no noise, Wilson's).
    """
    # A count that noise has made impossible must not pass for a sure 0 or 1.
    wholes = wholes.clip(0)
    parts = parts.clip(0, wholes)
    variance = _SHARES * (1 - _SHARES) * wholes[:, None] + noise
    fits = (parts[:, None] - _SHARES * wholes[:, None]) ** 2 <= z**2 * variance + 1e-18
    estimate = np.divide(parts, wholes, out=np.zeros(len(parts)), where=wholes > 1e-9)
    low = np.minimum(np.where(fits, _SHARES, 1).min(axis=1), estimate)
    high = np.maximum(np.where(fits, _SHARES, 0).max(axis=1), estimate)
    return np.stack([estimate, low, high], axis=1)


def _largest_share(true: Floats, rows: float, variance: float, rows_variance: float) -> Floats:
    """The largest of many noisy counts is too large, so they are first drawn toward even."""
    even, apart = 1 / len(true), true - true.mean()
    kept = max(1 - (len(true) - 1) * variance / max(float(apart @ apart), 1e-30), 0)
    any_class = NormalDist().inv_cdf(1 - 0.025 * even)
    noise = variance + rows_variance * _SHARES**2
    ((_, low, high),) = _shares(np.array([true.max()]), np.array([rows]), noise, any_class)
    return np.array([np.clip(even + kept * apart.max() / rows, low, high), low, high]).clip(even)


def _exact_mean(f1: Floats) -> Floats:
    """A row bears on two classes at most, so the variance of a sum is at most twice the sum."""
    if not len(f1):  # Only a forged reply counts rows that are of no class.
        return np.zeros(3)
    _, below, above = np.sqrt(2 * ((f1 - f1[:, :1]) ** 2).sum(axis=0)) / len(f1)
    return np.asarray(f1[:, 0].mean() + np.array([0, -below, above]), np.float64).clip(0, 1)
