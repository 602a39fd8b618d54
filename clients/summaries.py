"""A client's releases beside training: scores on its test rows, and the head's statistics."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from fedpriv.data.rows import Indices
from fedpriv.privacy.aggregation import NOISE_VARIANCE, Parts, stage_mechanism
from fedpriv.privacy.clipping import Clipped, clip_and_sum
from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.noise import add_noise
from fedpriv.privacy.plan import Plan
from fedpriv.privacy.randomness import Randomness
from fedpriv.runs.scores import score_sums, scores_from, sums_size
from fedpriv.training.batches import Prepared
from fedpriv.training.task import Parameters, Task


@runtime_checkable
class Summarising(Protocol):
    """A task that trains better once it knows the mean of some vector over all rows."""

    statistics_size: int

    def statistics(self, prepared: Prepared) -> NDArray[Any]: ...

    def use_statistics(self, mean: NDArray[Any] | None, noise_std: float) -> None: ...


def score_part(
    task: Task, plan: Plan, parameters: Parameters, test: Prepared, randomness: Randomness
) -> Parts:
    labels, kind = plan.facts.labels, plan.experiment.model.task
    mechanism = stage_mechanism(plan, "scores")
    units = _units(plan, test, mechanism)
    count, sums = int(units.max(initial=-1)) + 1, np.zeros(sums_size(len(labels)))
    if count:
        predicted = task.predict(parameters, test)
        rows = predicted.probabilities, predicted.loss, predicted.targets, test.labels, units
        sums = score_sums(*rows, len(labels), private=mechanism is not None)
    if mechanism is not None:
        return _protected(Clipped(torch.from_numpy(sums), 1.0), count, plan, mechanism, randomness)
    # Flower's strategies want the same names from every client, even from one with no rows.
    exact = scores_from(sums, labels, kind).metrics
    metrics = {name: exact.get(name, 0.0) for name in ["loss", *["accuracy"] * bool(labels)]}
    return Parts.single(sums / max(count, 1), count, metrics)


def statistics_part(
    task: Summarising, plan: Plan, train: Prepared, randomness: Randomness
) -> Parts:
    mechanism = stage_mechanism(plan, "statistics")
    units = _units(plan, train, mechanism)
    rows = np.where(train.targets[:, None] > 0, task.statistics(train), 0.0)
    sizes = np.bincount(units)
    means = np.zeros((len(sizes), rows.shape[1]))
    np.add.at(means, units, rows / sizes[units, None])
    clipped = clip_and_sum(torch.from_numpy(means), 1.0)
    if mechanism is None:
        return Parts.single(clipped.total.numpy() / len(sizes), len(sizes), {})
    return _protected(clipped, len(sizes), plan, mechanism, randomness)


def _units(plan: Plan, rows: Prepared, mechanism: Mechanism | None) -> Indices:
    whole_client = mechanism is not None and plan.experiment.privacy.unit == "client"
    return np.zeros_like(rows.units) if whole_client else rows.units


def _protected(
    clipped: Clipped, units: int, plan: Plan, mechanism: Mechanism, randomness: Randomness
) -> Parts:
    if plan.experiment.privacy.trust != "local" or not units:
        return Parts.single(clipped.total.numpy(), units, {})
    noised = add_noise(clipped, mechanism, randomness)
    variance = {NOISE_VARIANCE: (noised.std / units) ** 2}
    return Parts.single(noised.total.numpy() / units, units, variance)
