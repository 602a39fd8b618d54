"""One aggregation for every guarantee: `contribute`, an associative `add`, then `release`."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedpriv.experiment.settings import chosen
from fedpriv.privacy.clipping import Clipped, clip_and_sum
from fedpriv.privacy.dpsgd import PrivateMean, private_mean
from fedpriv.privacy.masking import Encoded, Ring
from fedpriv.privacy.mechanism import AdaptiveBound, Mechanism
from fedpriv.privacy.noise import add_noise, split_count, standard_normal, with_count
from fedpriv.privacy.plan import Plan
from fedpriv.privacy.randomness import Randomness

Stage = Literal["statistics", "train", "scores"]
Vector = NDArray[Any]

# Names under which a client reports numbers that the aggregation itself uses.
CLIP_NORM, NOISE_VARIANCE, WITHIN = "clip-norm", "noise-variance", "within-bound"


@dataclass(frozen=True)
class Parts:
    """What some clients computed, a row each.

    A vector is a mean, unless noise is still to come: then it is a sum of clipped units, or a
    whole client's update. Its weight is the public number of units that it stands for.
    """

    vectors: Vector
    weights: Vector
    metrics: dict[str, Vector] = field(default_factory=dict)

    @classmethod
    def single(cls, vector: Vector, weight: float, metrics: dict[str, float]) -> Self:
        columns = {name: np.array([value], float) for name, value in metrics.items()}
        return cls(vector[None], np.array([weight], float), columns)


@dataclass
class Total:
    values: Vector
    weight: float = 0.0
    within: float = 0.0
    variance: float = 0.0
    """Of the noise that clients have put into `values`."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Weighted sums."""

    def add(self, other: "Total") -> None:
        """In place, since a new array for each client would cost more than the sum."""
        self.values += other.values
        self.weight += other.weight
        self.within += other.within
        self.variance += other.variance
        for name, value in other.metrics.items():
            self.metrics[name] = self.metrics.get(name, 0.0) + value


@dataclass(frozen=True)
class Released:
    """What may leave the aggregation."""

    mean: NDArray[np.float64]
    weight: float
    variance: float
    clip_norm: float | None
    """The bound for the next round."""
    metrics: dict[str, float]


@dataclass(frozen=True)
class Aggregation:
    size: int
    most_units: float = math.inf
    """The most that one client can stand for, whatever it reports."""
    mechanism: Mechanism | None = None
    """The noise on the sum. None if there is none, or if each client has added its own."""
    clip_norm: float | None = None
    clips_clients: bool = False
    adaptive: AdaptiveBound | None = None
    divisor: float | None = None
    """Planned in advance where it is secret who took part."""
    ring: Ring | None = None
    keeps_metrics: bool = True

    def empty(self) -> Total:
        if self.ring is None:
            return Total(np.zeros(self.size))
        return Total(np.zeros(self.size + (self._count_scale > 0), self.ring.dtype))

    def contribute(self, parts: Parts) -> Total:
        """Weight or clip the vectors, and sum them."""
        weights = np.minimum(parts.weights, self.most_units)
        weights = np.ones_like(weights) if self.clips_clients else weights
        reported = dict(parts.metrics)
        variances, votes = reported.pop(NOISE_VARIANCE, 0.0), reported.pop(WITHIN, 0.0)
        metrics = {name: float(weights @ v) for name, v in reported.items() if self.keeps_metrics}
        total = Total(np.zeros(0), float(weights.sum()), metrics=metrics)
        if self.mechanism is None:
            variance = float(np.sum(weights**2 * variances))
            return replace(
                total, values=weights.astype(parts.vectors.dtype) @ parts.vectors, variance=variance
            )
        vectors = torch.from_numpy(parts.vectors)
        if self.clips_clients:
            clipped = clip_and_sum(vectors, chosen(self.clip_norm))
            return replace(total, values=clipped.total.numpy(), within=clipped.within)
        # The clients have clipped each unit. These limits bind only on a reply that was forged.
        clipped = clip_and_sum(vectors, 1.01 * chosen(self.clip_norm) * self.most_units)
        within = float(np.clip(votes, -self.most_units / 2, self.most_units / 2).sum())
        return replace(total, values=clipped.total.numpy(), within=within)

    def encode(self, total: Total, randomness: Randomness) -> Encoded:
        """Put one client's contribution on the ring with its share of the noise, to be masked."""
        ring = chosen(self.ring)
        if self.mechanism is None:
            return ring.encode(total.values)
        values = with_count(self._clipped(total), self.mechanism).double().numpy()
        return ring.encode(values, standard_normal(len(values), randomness).numpy())

    def release(self, total: Total, randomness: Randomness) -> Released | None:
        """Decode, noise and divide. None if nobody contributed and nothing has to be hidden."""
        weight = self.divisor or total.weight
        if not weight:
            return None
        metrics = {name: value / total.weight for name, value in total.metrics.items()}
        values = total.values if self.ring is None else self.ring.decode(total.values)
        if self.mechanism is None:
            clip_norm = metrics.pop(CLIP_NORM, self.clip_norm)
            return Released(values / weight, weight, total.variance / weight**2, clip_norm, metrics)
        mean = self._noised_mean(replace(total, values=values), weight, randomness)
        return Released(mean.values.numpy(), weight, mean.variance, mean.clip_norm, metrics)

    def _noised_mean(self, total: Total, weight: float, randomness: Randomness) -> PrivateMean:
        mechanism, clip_norm = chosen(self.mechanism), chosen(self.clip_norm)
        if self.ring is None:
            noised = add_noise(self._clipped(total), mechanism, randomness)
        else:
            noised = split_count(torch.from_numpy(total.values), clip_norm, mechanism)
        return private_mean(noised, weight, clip_norm, self.adaptive)

    def _clipped(self, total: Total) -> Clipped:
        return Clipped(torch.from_numpy(total.values), chosen(self.clip_norm), total.within)

    @property
    def _count_scale(self) -> float:
        return self.mechanism.count_scale(chosen(self.clip_norm)) if self.mechanism else 0.0


def stage_mechanism(plan: Plan, stage: Stage) -> Mechanism | None:
    """The noise of a stage, where all clients share it. A study's scores are exact."""
    if stage == "train":
        return next((schedule.mechanism for schedule in plan.training.values()), None)
    if stage == "statistics":
        return plan.statistics
    return None if plan.shows_exact_values else plan.scores


def plan_aggregation(
    plan: Plan,
    stage: Stage,
    size: int,
    clip_norm: float | None = None,
    members: int = 0,
    *,
    own_code: bool = False,
) -> Aggregation:
    """The one aggregation that server and clients each work out for an attempt at a stage.

    Clients that run their user's `own_code`, or are the units, have not told their numbers of rows.
    """
    privacy, facts = plan.experiment.privacy, plan.facts
    mechanism = None if privacy.trust == "local" else stage_mechanism(plan, stage)
    clips_clients = mechanism is not None and privacy.unit == "client"
    most_units = max(facts.test_units, 1) if stage == "scores" else max(facts.sizes)
    unknown = own_code or privacy.unit == "client"
    central = mechanism is not None and privacy.trust == "central"
    aggregation = Aggregation(
        size,
        most_units=1 if clips_clients else math.inf if unknown else most_units,
        mechanism=mechanism,
        # Each unit's statistics and scores have a norm of at most 1.
        clip_norm=plan.bound(clip_norm) if stage == "train" else 1.0,
        clips_clients=clips_clients,
        adaptive=plan.adaptive if stage == "train" else None,
        divisor=_expected_units(plan, stage) if central else None,
        keeps_metrics=mechanism is None or plan.shows_exact_values,
    )
    if privacy.trust != "distributed":
        return aggregation
    if mechanism is None:
        return replace(aggregation, ring=Ring.exact(members=members, weight=most_units))
    bound, std = chosen(aggregation.clip_norm), mechanism.noise_multiplier
    ring = Ring.noised(
        bound=math.hypot(bound, mechanism.count_scale(bound) / 2),
        noise_std=std * bound,
        size=size + 1,
        members=members,
        colluders=chosen(privacy.colluders),
        units=int(aggregation.most_units),
    )
    return replace(aggregation, ring=ring)


def _expected_units(plan: Plan, stage: Stage) -> float:
    facts = plan.facts
    if plan.experiment.privacy.unit == "client":
        return plan.clients_per_round if stage == "train" else facts.clients
    if stage == "train":
        return sum(plan.training[n].mechanism.expected_size * k for n, k in facts.sizes.items())
    return facts.train_units if stage == "statistics" else facts.test_units
