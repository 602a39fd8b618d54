"""Scores, from sums that clients can add up and that noise can be added to.

The vector of sums is: the cells of the confusion matrix (one cell for a language model), their
total, the centred loss, and three second moments that are zero unless the sums are exact.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.rows import Indices
from fedpriv.runs.metrics import named_metrics

Floats = NDArray[np.floating[Any]]
Interval = tuple[float, float]

# In private sums a row's loss for each target counts as at most this. Guessing evenly among
# 160,000 tokens costs as much.
LOSS_CAP = 12.0

_Z = 1.959964  # Intervals hold the truth 95 times in 100.
_MOMENTS = 3
_TOTAL_SCALE = 3 / 7
_SHARES = np.linspace(0, 1, 2001)
_LARGEST_MATRIX_KEPT = 30


@dataclass(frozen=True)
class Scores:
    """`metrics` are estimates. `intervals` cover both the noise and the luck of the test rows."""

    metrics: dict[str, float]
    intervals: dict[str, Interval] = field(default_factory=dict)
    # For each class: label, share, precision, recall and f1, the last three with `*_interval`.
    classes: list[dict[str, Any]] = field(default_factory=list)
    # True classes down, predicted classes across. Left out when there are many classes.
    confusion: list[list[float]] | None = None
    noised: bool = False

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def sums_size(classes: int) -> int:
    return max(classes, 1) ** 2 + 2 + _MOMENTS


def score_sums(
    probabilities: Floats | None,
    loss: Floats,
    targets: NDArray[Any],
    labels: Indices,
    units: Indices,
    classes: int,
    private: bool,
) -> NDArray[np.float64]:
    """Sums over rows, each of which has a summed `loss` over its number of `targets`.

    When `private`, the rows of a unit share a weight of one, so the unit adds a vector of norm
    at most 1, whatever they hold. A language model has no `probabilities` and no `classes`.
    """
    loss, weights = np.asarray(loss, np.float64), np.asarray(targets, np.float64)
    usable = np.isfinite(weights) & (weights > 0)
    cells = np.zeros(len(loss), np.int64)
    if probabilities is None:
        classes = 0
    elif len(loss):
        usable &= (labels >= 0) & (labels < classes)
        cells = labels * classes + probabilities.argmax(axis=1)
        if private:
            usable &= np.isfinite(probabilities).all(axis=1)
    if private:
        usable &= ~np.isnan(loss)
    loss, weights, cells = loss[usable], weights[usable], cells[usable]
    mean_loss = loss / weights
    if private:
        owners = np.unique(units[usable], return_inverse=True)[1]
        weights = weights / np.bincount(owners, weights)[owners]
        mean_loss, moments = mean_loss.clip(0, LOSS_CAP), [0.0] * _MOMENTS
    else:
        moments = [float(loss @ loss), float(loss @ weights), float(weights @ weights)]
    cell_scale, loss_scale = _scales(classes)
    counts = cell_scale * np.bincount(cells, weights, max(classes, 1) ** 2)
    centred = loss_scale * weights @ (2 * mean_loss / LOSS_CAP - 1)
    return np.concatenate([counts, [_TOTAL_SCALE * weights.sum(), centred], moments])


def scores_from(
    sums: Floats, labels: Sequence[str], task: str, noise_std: float = 0.0, units: float = 0
) -> Scores:
    """Scores from `score_sums` added over clients, with `noise_std` on each coordinate.

    `units`, the public number of units that were asked, is the most that noised sums can count.
    """
    classes = len(labels) if task == "classification" else 0
    cell_scale, loss_scale = _scales(classes)
    counts = np.asarray(sums[: -_MOMENTS - 2], np.float64) / cell_scale
    counted, centred, *moments = map(float, sums[-_MOMENTS - 2 :])
    # Blanks are missing from the total, so it is estimated: from its own sum and from the cells.
    precisions = [_TOTAL_SCALE**2, cell_scale**2 / counts.size]
    total = float(np.average([counted / _TOTAL_SCALE, counts.sum()], weights=precisions))
    total_variance = noise_std**2 / sum(precisions)
    if noise_std:
        total = max(min(total, units or math.inf), 1.0)
        counts += (total - counts.sum()) / counts.size
    if not total > 0:
        return Scores({})

    scores = Scores({})
    if classes:
        matrix = counts.reshape(classes, classes)
        scores = _class_scores(matrix, labels, (noise_std / cell_scale) ** 2, total_variance)
    centred /= loss_scale * total
    loss = LOSS_CAP * (1 + centred) / 2
    if math.isfinite(loss):
        squares, products, weights = moments
        if noise_std == 0 and weights > 0:
            variance = max(squares - 2 * loss * products + loss * loss * weights, 0) / total**2
        else:
            loss = min(loss, LOSS_CAP)
            # No capped loss with this mean can vary more (the Bhatia–Davis inequality).
            sampling = max(loss, 0) * (LOSS_CAP - loss) / total
            from_noise = (noise_std / loss_scale) ** 2 + centred**2 * total_variance
            variance = sampling + from_noise * (LOSS_CAP / 2 / total) ** 2
        margin = _Z * math.sqrt(variance)
        low, loss, high = max(loss - margin, 0.0), max(loss, 0.0), max(loss, 0.0) + margin
        scores.metrics["loss"], scores.intervals["loss"] = loss, (low, high)
        if not classes:
            low, value, high = (math.exp(min(x, 700)) for x in (low, loss, high))
            scores.metrics["perplexity"], scores.intervals["perplexity"] = value, (low, high)
    return replace(scores, noised=noise_std > 0)


def public_scores(
    probabilities: Floats | None,
    loss: Floats,
    targets: NDArray[Any],
    truth: Indices,
    labels: Sequence[str],
    task: str,
    metric_names: Sequence[str] = (),
) -> Scores:
    """Exact scores of rows that are not secret, with any further metrics that the user names."""
    sums = score_sums(probabilities, loss, targets, truth, truth, len(labels), private=False)
    scores = scores_from(sums, labels, task)
    scored = (np.asarray(targets) > 0) & (truth >= 0)
    for metric in named_metrics(tuple(metric_names), len(labels), task):
        if probabilities is not None and np.isfinite(probabilities[scored]).all():
            scores.metrics.update(metric(probabilities[scored], truth[scored]))
    return scores


def _scales(classes: int) -> tuple[float, float]:
    """Of a cell and of the loss. With the total's they make a norm of 1: 6² + 2² + 3² = 7²."""
    return (6 / 7, 2 / 7) if classes else (2 / 7, 6 / 7)


def _class_scores(
    matrix: Floats, labels: Sequence[str], cell_variance: float, total_variance: float
) -> Scores:
    size, total = len(labels), matrix.sum()
    hits, true, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
    # The noise in "part less share times whole", where the whole is the total or some cells.
    of_total = cell_variance * (size - 1) + total_variance * (_SHARES - 1 / size) ** 2
    of_line, of_cross = (
        cell_variance * ((1 - _SHARES) ** 2 + others * _SHARES**2)
        for others in (size - 1, 2 * size - 2)
    )
    accuracy, baseline = _shares(np.array([hits.sum(), true.max()]), np.full(2, total), of_total)
    precision, recall = _shares(hits, predicted, of_line), _shares(hits, true, of_line)
    overlap = _shares(hits, true + predicted - hits, of_cross)
    f1 = 2 * overlap / (1 + overlap)

    seen = f1 if cell_variance else f1[true + predicted > 0.5 / total]
    # A cell bears on two classes at most, so the variance of a sum is at most twice the sum.
    _, below, above = np.sqrt(2 * ((seen - seen[:, :1]) ** 2).sum(axis=0)) / len(seen)
    macro_f1 = (seen[:, 0].mean() + np.array([0, -below, above])).clip(0, 1)

    overall = {"accuracy": accuracy, "majority_baseline": baseline, "macro_f1": macro_f1}
    by_class = {"precision": precision, "recall": recall, "f1": f1}
    return Scores(
        {name: float(row[0]) for name, row in overall.items()},
        {name: (float(row[1]), float(row[2])) for name, row in overall.items()},
        [
            {"label": label, "share": float(np.clip(true[i] / total, 0, 1))}
            | {name: float(rows[i, 0]) for name, rows in by_class.items()}
            | {f"{name}_interval": rows[i, 1:].tolist() for name, rows in by_class.items()}
            for i, label in enumerate(labels)
        ],
        matrix.round(1).tolist() if size <= _LARGEST_MATRIX_KEPT else None,
    )


def _shares(parts: Floats, wholes: Floats, noise_variance: Floats) -> NDArray[np.float64]:
    """Each part's share of its whole, as rows of (estimate, low, high).

    The interval holds each of `_SHARES` that the counts do not contradict, given binomial
    sampling and the noise (Fieller's method; with no noise, Wilson's).
    """
    # A count that noise has made impossible must not pass for a sure 0 or 1.
    wholes = wholes.clip(0)
    parts = parts.clip(0, wholes)
    variance = _SHARES * (1 - _SHARES) * wholes[:, None] + noise_variance
    fits = (parts[:, None] - _SHARES * wholes[:, None]) ** 2 <= _Z**2 * variance + 1e-18
    estimate = np.divide(parts, wholes, out=np.zeros(len(parts)), where=wholes > 1e-9)
    low = np.minimum(np.where(fits, _SHARES, 1).min(axis=1), estimate)
    high = np.maximum(np.where(fits, _SHARES, 0).max(axis=1), estimate)
    return np.stack([estimate, low, high], axis=1)
