"""A sampled Gaussian release, as a plain value: what runs is what is accounted."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import FedprivError
from fedpriv.privacy.randomness import Randomness


@dataclass(frozen=True)
class Mechanism:
    """Draw each of `units` with chance `sample_rate`, sum what they give, and add noise."""

    noise_multiplier: float
    units: int = 1
    sample_rate: float = 1.0
    count_multiplier: float | None = None
    """The noise on an adaptive bound's count, as a multiple of one vote."""
    max_batch_size: int | None = None

    def __post_init__(self) -> None:
        multipliers = (self.noise_multiplier, self.count_multiplier or self.noise_multiplier)
        if self.count_multiplier == 0 or not all(0 < z < math.inf for z in multipliers):
            raise FedprivError("A noise multiplier must be a positive number.")
        if not (0 < self.sample_rate <= 1 and self.units >= 1):
            raise FedprivError("A mechanism needs at least one unit and a sample rate in (0, 1].")

    @property
    def expected_size(self) -> float:
        """The divisor. The drawn size is secret."""
        return self.sample_rate * self.units

    @property
    def joint_multiplier(self) -> float:
        """The sum and the count come from one draw, so they are one event."""
        if self.count_multiplier is None:
            return self.noise_multiplier
        return 1 / math.hypot(1 / self.noise_multiplier, 1 / self.count_multiplier)

    def count_scale(self, clip_norm: float) -> float:
        """The sum's noise over the count's noise. A vote is a half."""
        if self.count_multiplier is None:
            return 0.0
        return self.noise_multiplier * clip_norm / (self.count_multiplier / 2)

    def draw(self, randomness: Randomness) -> NDArray[np.int64]:
        """One Poisson sample of unit numbers, which may be empty."""
        drawn = np.flatnonzero(randomness.bernoulli(self.units, self.sample_rate))
        if self.max_batch_size is not None and len(drawn) > self.max_batch_size:
            return np.sort(drawn[randomness.permutation(len(drawn))[: self.max_batch_size]])
        return drawn


@dataclass(frozen=True)
class AdaptiveBound:
    """Move the bound toward a quantile of the norms (Andrew et al. 2021)."""

    quantile: float = 0.5
    learning_rate: float = 0.2
    lowest: float = 1e-6
    highest: float = 1e6

    def moved(self, clip_norm: float, within: float, expected_size: float) -> float:
        share_within = 0.5 + within / expected_size
        # Heavy noise on a small batch's count must not fling the bound about.
        error = min(max(share_within - self.quantile, -1.0), 1.0)
        moved = clip_norm * math.exp(-self.learning_rate * error)
        return min(max(moved, self.lowest), self.highest)
