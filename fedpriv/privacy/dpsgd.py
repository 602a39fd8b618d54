"""The private half of a DP-SGD step: the draw before the gradient, and the noise after it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpriv.privacy.clipping import Clipped
from fedpriv.privacy.mechanism import AdaptiveBound, Mechanism
from fedpriv.privacy.noise import Noised, add_noise
from fedpriv.privacy.randomness import Randomness


@dataclass(frozen=True)
class PrivateMean:
    values: Tensor
    variance: float
    """Of the noise in each coordinate."""
    clip_norm: float
    """The bound for the next step."""


@dataclass(frozen=True)
class DPSGD:
    """One client's round: `steps` steps, the first of them bounded by `clip_norm`."""

    mechanism: Mechanism
    clip_norm: float
    steps: int = 1
    adaptive: AdaptiveBound | None = None

    def draw(self, randomness: Randomness) -> NDArray[np.int64]:
        return self.mechanism.draw(randomness)

    def release(self, clipped: Clipped, randomness: Randomness) -> PrivateMean:
        """The noised mean gradient. Call it once for each draw, an empty one too."""
        noised = add_noise(clipped, self.mechanism, randomness)
        return private_mean(noised, self.mechanism.expected_size, clipped.clip_norm, self.adaptive)


def private_mean(
    noised: Noised, expected_size: float, clip_norm: float, adaptive: AdaptiveBound | None
) -> PrivateMean:
    if adaptive is not None and noised.within is not None:
        clip_norm = adaptive.moved(clip_norm, noised.within, expected_size)
    return PrivateMean(noised.total / expected_size, (noised.std / expected_size) ** 2, clip_norm)
