"""Scores, from sums that clients can add up and that noise can be added to.

The vector of sums is: the cells of the confusion matrix (one cell, the count, for a language
model), the centred loss, and three second moments that are zero unless the sums are exact.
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
    return max(classes, 1) ** 2 + 1 + _MOMENTS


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
    count_scale, loss_scale = _scales(classes)
    counts = np.bincount(cells, weights, max(classes, 1) ** 2)
    centred = weights @ (2 * mean_loss / LOSS_CAP - 1)
    return np.concatenate([count_scale * counts, [loss_scale * centred], moments])


def scores_from(
    sums: Floats, labels: Sequence[str], task: str, noise_std: float = 0.0, units: float = 0
) -> Scores:
    """Scores from `score_sums` added over clients, with `noise_std` on each coordinate.

    `units` is the public number of units that were scored. Exact sums do not need it.
    """
    classes = len(labels) if task == "classification" else 0
    count_scale, loss_scale = _scales(classes)
    sums = np.asarray(sums, np.float64)
    counts, noise = sums[: -_MOMENTS - 1] / count_scale, noise_std / count_scale
    total = float(counts.sum())
    total_variance = counts.size * noise**2
    # The public count has no noise. It stands in for the total unless many units were blanks.
    if units > 0 and noise > 0 and abs(total - units) < 4 * math.sqrt(total_variance):
        counts, total, total_variance = counts + (units - total) / counts.size, units, 0.0
    if not total > 0:
        return Scores({}, noised=noise > 0)

    scores = Scores({})
    if classes:
        matrix = counts.reshape(classes, classes)
        scores = _class_scores(matrix, labels, noise, total_known=total_variance == 0)
    centred = float(sums[-_MOMENTS - 1]) / loss_scale / total
    loss = LOSS_CAP * (1 + centred) / 2
    if math.isfinite(loss):
        squares, products, weights = sums[-_MOMENTS:]
        if noise == 0 and weights > 0:
            variance = max(squares - 2 * loss * products + loss**2 * weights, 0) / total**2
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
    return replace(scores, noised=noise > 0)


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
    """How a unit's norm of 1 is shared between the counts and the loss: 12² + 5² = 13²."""
    return (12 / 13, 5 / 13) if classes else (5 / 13, 12 / 13)


def _class_scores(matrix: Floats, labels: Sequence[str], noise: float, total_known: bool) -> Scores:
    size, total = len(labels), matrix.sum()
    hits, true, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
    parts = np.array([hits.sum(), true.max()])
    # With the total known, an error in one cell is spread over all of them.
    inside, outside = (size - 1, None) if total_known else (size, size**2 - size)
    accuracy, baseline = _shares(parts, np.full(2, total), noise, inside, outside)
    precision = _shares(hits, predicted, noise, 1, size - 1)
    recall = _shares(hits, true, noise, 1, size - 1)
    overlap = _shares(hits, true + predicted - hits, noise, 1, 2 * size - 2)
    f1 = 2 * overlap / (1 + overlap)

    seen = f1 if noise else f1[true + predicted > 0.5 / total]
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


def _shares(
    parts: Floats, wholes: Floats, noise: float, cells_inside: int, cells_outside: int | None
) -> NDArray[np.float64]:
    """Each part's share of its whole, as rows of (estimate, low, high).

    The interval holds every share that the counts do not contradict, given binomial sampling
    and the noise on the cells inside and outside the part (Fieller's method; with no noise,
    Wilson's). `cells_outside` is None when the whole has no noise.
    """
    shares = np.linspace(0, 1, 2001)
    cells = (
        cells_inside
        if cells_outside is None
        else cells_inside * (1 - shares) ** 2 + cells_outside * shares**2
    )
    variance = shares * (1 - shares) * wholes.clip(0)[:, None] + noise**2 * cells
    fits = (parts[:, None] - shares * wholes[:, None]) ** 2 <= _Z**2 * variance + 1e-18
    estimate = np.divide(parts, wholes, out=np.zeros(len(parts)), where=wholes > 1e-9).clip(0, 1)
    low = np.minimum(np.where(fits, shares, 1).min(axis=1), estimate)
    high = np.maximum(np.where(fits, shares, 0).max(axis=1), estimate)
    return np.stack([estimate, low, high], axis=1)
