"""The held-out rows, batches and step sizes, all from facts that both parties know."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import FedprivError
from fedpriv.vertical.fixed_point import Floats
from fedpriv.vertical.job import Job, Training

Indices = NDArray[np.intp]

FEWEST_TEST_ROWS, MOST_TEST_ROWS = 20, 20_000


def split(job: Job, rows: Indices) -> tuple[Indices, Indices]:
    """Training and test rows, as scikit-learn's `train_test_split` picks them for the same seed."""
    if job.test_fraction is None:
        held_out = min(math.ceil(0.2 * len(rows)), MOST_TEST_ROWS)
        held_out = held_out if held_out >= FEWEST_TEST_ROWS else 0
    else:
        held_out = math.ceil(job.test_fraction * len(rows))
    # RandomState, since its stream is the same in every version of NumPy.
    shuffled = rows[np.random.RandomState(job.seed).permutation(len(rows))]
    return shuffled[held_out:], shuffled[:held_out]


def class_weights(labels: Floats, setting: float | str | None) -> Floats:
    """Each row's weight. Their mean is 1, so that the same step sizes and penalty hold."""
    if isinstance(setting, str):
        setting = float((1 - labels.mean()) / labels.mean())
    weights = np.where(labels, setting or 1.0, 1.0)
    return weights / float(weights.mean())


@dataclass(frozen=True)
class Schedule:
    batches: list[slice]
    epochs: int
    rates: list[float]
    """The learning rate of each step."""
    momentum: float
    ridge: float | None
    """What whitening adds to each variance, or None for no whitening."""
    l2: float
    """The penalty's factor beside the mean loss."""

    @classmethod
    def of(cls, training: Training, rows: int) -> "Schedule":
        count = math.ceil(rows / training.batch_size)
        edges = [rows * position // count for position in range(count + 1)]
        batches = [slice(*pair) for pair in pairwise(edges)]
        # Small tables are often close to separable, which takes more steps, and theirs are cheap.
        wanted_steps = min(max(100_000 * count / rows, 50), 160)
        epochs = training.epochs or math.ceil(wanted_steps / count)
        steps, l2 = epochs * count, training.l2 / rows
        if training.optimizer == "sgd":
            rate = training.learning_rate or 0.1
            if rate * l2 > 1:
                raise FedprivError(
                    f"With {rows:,} training rows, training.l2 would flip the weights' signs "
                    "at every step. Lower it, or training.learning_rate."
                )
            return cls(batches, epochs, [rate] * steps, 0.0, None, l2)

        # With each party's columns whitened, the loss curves by at most 1/2 whatever the data,
        # and Nesterov's method is stable up to a rate of 2.7. Small batches need less.
        batch_rows = rows / count
        rate = training.learning_rate or (2.5 if count == 1 else 2.5 * min(1, batch_rows / 1024))
        ridge = 8 * max(training.l2, 1) / rows
        if count == 1:
            return cls(batches, epochs, [rate] * steps, 0.85, ridge, l2)
        # The fall in the second half averages the batches' noise away. The larger ridge keeps a
        # rare category from throwing the weights whenever it turns up in a batch.
        rates = [rate * min(1, 2 * (steps - step) / steps) for step in range(steps)]
        return cls(batches, epochs, rates, 0.8, ridge + 4 / batch_rows, l2)
