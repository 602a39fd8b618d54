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
from fedpriv.runs import confusion
from fedpriv.runs.confusion import Floats, Interval
from fedpriv.runs.metrics import named_metrics

# In private sums a row's loss for each target counts as at most this. Guessing evenly among
# 160,000 tokens costs as much.
LOSS_CAP = 12.0

_MOMENTS = 3
_TOTAL_SCALE = 3 / 7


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
    return confusion.size(classes) + 2 + _MOMENTS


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
    predicted = np.zeros(len(loss), np.int64)
    if probabilities is None:
        classes, labels = 0, predicted
    elif len(loss):
        usable &= (labels >= 0) & (labels < classes)
        predicted = probabilities.argmax(axis=1)
        if private:
            usable &= np.isfinite(probabilities).all(axis=1)
    if private:
        usable &= ~np.isnan(loss)
    loss, weights = loss[usable], weights[usable]
    mean_loss = loss / weights
    if private:
        owners = np.unique(units[usable], return_inverse=True)[1]
        weights = weights / np.bincount(owners, weights)[owners]
        mean_loss, moments = mean_loss.clip(0, LOSS_CAP), [0.0] * _MOMENTS
    else:
        moments = [float(loss @ loss), float(loss @ weights), float(weights @ weights)]
    cell_scale, loss_scale = _scales(classes)
    counts = cell_scale * confusion.cells(labels[usable], predicted[usable], weights, classes)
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
    in_cells, cells_of_noise = confusion.total(counts, classes)
    precisions = [_TOTAL_SCALE**2, cell_scale**2 / cells_of_noise]
    total = float(np.average([counted / _TOTAL_SCALE, in_cells], weights=precisions))
    total_variance = noise_std**2 / sum(precisions)
    if noise_std:
        total = max(min(total, units or math.inf), 1.0)
    if not total > 0.5:
        return Scores({})

    scores = Scores({})
    if classes:
        cell_variance = (noise_std / cell_scale) ** 2
        scores = Scores(*confusion.scores(counts, labels, total, cell_variance, total_variance))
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
        margin = confusion.Z * math.sqrt(variance)
        loss = max(loss, 0.0)
        low, high = max(loss - margin, 0.0), min(loss + margin, LOSS_CAP if noise_std else math.inf)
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
