"""Logistic regression on shares. Each party passes its own columns, and one of them the labels."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import NoneType

import numpy as np

from fedpriv.experiment.settings import Section
from fedpriv.vertical import programs
from fedpriv.vertical.engine import Engine, Matrices, Session
from fedpriv.vertical.fixed_point import ONE, Floats, Ring, encode
from fedpriv.vertical.job import Training
from fedpriv.vertical.schedule import Indices, Schedule, class_weights

# Rows in one encrypted product when scoring, which bounds the memory that SPU takes.
_SCORING_ROWS = 16_384
_SHARED_OUTPUTS = 4096

OnStep = Callable[[int, int], None]


@dataclass(frozen=True)
class Columns:
    """A party's view of some aligned rows. The label holder's last column is all ones."""

    own: Floats
    widths: Sequence[int]
    """The number of columns at each party."""
    labels: Floats | None = None


class _Metrics(Section):
    auc: float
    loss: float


@dataclass(frozen=True)
class _Batch:
    rows: slice
    forward: Matrices
    within_forward: slice
    backward: Matrices


def engine_for(
    session: Session, widths: Sequence[int], *, trained: int = 0, tested: int = 0, scored: int = 0
) -> Engine:
    """An engine suited to so many rows. `trained` counts a row once for each epoch."""
    sorting = tested * tested.bit_length() ** 2 // 4
    return Engine(
        session,
        comparisons=4 * trained + sorting,
        multiplications=(2 * trained + tested + scored) * sum(widths),
    )


def fit(engine: Engine, rows: Columns, training: Training, on_step: OnStep) -> list[Ring]:
    """Shares of each party's weights. Nothing is opened."""
    schedule, widths = Schedule.of(training, len(rows.own)), rows.widths
    steps, squares = len(schedule.rates), [(width, width) for width in widths]
    # A value that one party knows is a sharing already, with zeros at the other.
    labels, row_weights = np.zeros((2, len(rows.own)))
    weights = [np.zeros(width, np.int64) for width in widths]
    # Training finds the weights of `rows.own @ basis`, and turns them back at the end.
    basis = penalised = _basis(rows.own, schedule.ridge)
    if rows.labels is not None:
        labels, row_weights = rows.labels, class_weights(rows.labels, training.class_weight)
        penalised = basis[:-1]
        if schedule.ridge is not None:
            share = np.average(labels, weights=row_weights)
            start = np.append(np.zeros(len(penalised)), np.log(share / (1 - share)))
            weights[engine.rank] = encode(np.linalg.solve(basis, start))

    decay = schedule.l2 * penalised.T @ penalised
    penalty = Matrices(engine, decay, squares, steps) if schedule.l2 else None
    batches = list(_batches(engine, rows.own @ basis, widths, schedule))

    velocity, momentum = np.zeros(sum(widths), np.int64), encode(schedule.momentum)
    for step, rate in enumerate(schedule.rates):
        batch = batches[step % len(batches)]
        odds = engine.rescale(np.add(*batch.forward.times(weights))[batch.within_forward])
        errors = engine.rescale(engine.run(programs.sigmoid, odds)) - encode(labels[batch.rows])
        if training.class_weight is not None:
            weighted = engine.run(operator.mul, errors, encode(row_weights[batch.rows]))
            errors = engine.rescale(weighted)
        gradient = np.concatenate(batch.backward.times([errors, errors]))
        if penalty:
            gradient += np.concatenate(penalty.times(weights))
        if momentum:
            velocity = engine.rescale(gradient + momentum * velocity)
        direction = engine.rescale(gradient + momentum * velocity)
        change = engine.rescale(encode(rate) * direction)
        weights = np.split(np.concatenate(weights) - change, widths[:1])
        on_step(step + 1, steps)

    if schedule.ridge is None:
        return weights
    unwhitened = np.concatenate(Matrices(engine, basis, squares, 1).times(weights))
    return np.split(engine.rescale(unwhitened), widths[:1])


def log_odds(engine: Engine, rows: Columns, weights: Sequence[Ring]) -> Ring:
    """Shares of each row's log-odds, not yet rescaled."""
    pieces = [
        Matrices(engine, own, [(len(own), width) for width in rows.widths], 1)
        for own in np.split(rows.own, range(_SCORING_ROWS, len(rows.own), _SCORING_ROWS))
    ]
    return np.concatenate([np.add(*piece.times(weights)) for piece in pieces])


def evaluate(
    engine: Engine, rows: Columns, weights: Sequence[Ring], label_holder: int
) -> dict[str, float]:
    """The exact AUC, and the log loss. Both parties learn these two numbers and no others."""
    odds = log_odds(engine, rows, weights)
    count = len(odds)
    labels = np.zeros(count, np.int64) if rows.labels is None else rows.labels.astype(np.int64)
    losses = engine.rescale(engine.run(programs.log_loss, engine.rescale(odds), labels))
    ordered = _sort(engine, np.stack([odds, labels]))
    ranks = engine.run(programs.doubled_rank_sum, *ordered)
    metrics = None
    if (sums := engine.open(np.append(losses.sum(), ranks), to=label_holder)) is not None:
        positives = int(labels.sum())
        pairs_won = (int(sums[1]) - positives * (positives - 1)) / 2
        # Rounded, since the exact fraction would always tell how many rows are positive.
        metrics = {
            "auc": round(pairs_won / (positives * (count - positives)), 5),
            "loss": round(int(sums[0]) / ONE / count, 5),
        }
    theirs = engine.link.exchange("metrics", metrics, NoneType if metrics else _Metrics)
    return metrics or dict(theirs)


def _batches(
    engine: Engine, own: Floats, widths: Sequence[int], schedule: Schedule
) -> Iterator[_Batch]:
    """Start each batch's encrypted products, in the order that the steps need them."""
    # A product costs much even when it is tiny, so small batches share their forward one.
    size = max(1, math.isqrt(_SHARED_OUTPUTS // (schedule.batches[0].stop * schedule.epochs)))
    for first in range(0, len(schedule.batches), size):
        group = schedule.batches[first : first + size]
        start, stop = group[0].start, group[-1].stop
        shapes = [(stop - start, width) for width in widths]
        forward = Matrices(engine, own[start:stop], shapes, len(group) * schedule.epochs)
        for rows in group:
            count = rows.stop - rows.start
            shapes = [(width, count) for width in widths]
            backward = Matrices(engine, own[rows].T / count, shapes, schedule.epochs)
            yield _Batch(rows, forward, slice(rows.start - start, rows.stop - start), backward)


def _basis(columns: Floats, ridge: float | None) -> Floats:
    """Directions along which these columns are uncorrelated, with a mean square just under 1."""
    if ridge is None:
        return np.eye(columns.shape[1])
    variances, directions = np.linalg.eigh(columns.T @ columns / len(columns))
    return np.asarray(directions / np.sqrt(variances + ridge), np.float64)


def _sort(engine: Engine, table: Ring) -> Ring:
    """Order a secret table's columns by its first row, with comparisons that stay secret."""
    # Passes are padded to a few lengths, since each length is a program to compile.
    unit = max(table.shape[1] // 16, 256)
    for low, high in _merge_exchange(table.shape[1]):
        gaps = np.pad(table[:, high] - table[:, low], [(0, 0), (0, -len(low) % unit)])
        swaps = engine.run(programs.negative_columns, gaps)[:, : len(low)]
        table[:, low] += swaps
        table[:, high] -= swaps
    return table


def _merge_exchange(count: int) -> Iterator[tuple[Indices, Indices]]:
    """Batcher's sorting network for any length, as passes of disjoint pairs of positions."""
    powers = [1 << exponent for exponent in reversed(range((count - 1).bit_length()))]
    for bit in powers:
        for distance, wanted in [(bit, 0), *((q - bit, bit) for q in powers if q > bit)]:
            low = np.flatnonzero(np.arange(count - distance) & bit == wanted)
            if len(low):
                yield low, low + distance
