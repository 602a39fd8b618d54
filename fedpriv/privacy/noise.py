"""Gaussian noise that does not give the value away through its low bits."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedpriv.privacy.clipping import Clipped
from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.randomness import Randomness

CHUNK = 1 << 16  # Values drawn at once: they stay in the processor's cache.
GRID_BITS = 16  # Noised values are multiples of about 2^-16 standard deviations.


@dataclass(frozen=True)
class Noised:
    """A sum and its adaptive count, which may now be released."""

    total: Tensor
    std: float
    within: float | None


def standard_normal(count: int, randomness: Randomness) -> Tensor:
    """Box and Muller's transform in float64. 63-bit uniforms put the tails' end at 9.4."""
    pairs = (count + 1) // 2
    words = (randomness.words(2 * pairs) >> np.uint64(1)).view(np.int64)
    radius, angle = torch.from_numpy(words).double().add_(0.5).view(2, pairs)
    radius.mul_(2.0**-63).log_().mul_(-2).sqrt_()
    angle.mul_(math.tau * 2.0**-63)
    return torch.cat([angle.cos().mul_(radius), angle.sin_().mul_(radius)])[:count]


def add_noise(clipped: Clipped, mechanism: Mechanism, randomness: Randomness) -> Noised:
    std = mechanism.noise_multiplier * clipped.clip_norm
    values = with_count(clipped, mechanism)
    return split_count(_perturbed(values, std, randomness), clipped.clip_norm, mechanism)


def with_count(clipped: Clipped, mechanism: Mechanism) -> Tensor:
    """Append the adaptive count, scaled so that one size of noise serves it and the sum."""
    if mechanism.count_multiplier is None:
        return clipped.total
    count = clipped.within * mechanism.count_scale(clipped.clip_norm)
    return torch.cat([clipped.total, clipped.total.new_tensor([count])])


def split_count(values: Tensor, clip_norm: float, mechanism: Mechanism) -> Noised:
    """Undo `with_count`, once the noise is in."""
    std = mechanism.noise_multiplier * clip_norm
    if mechanism.count_multiplier is None:
        return Noised(values, std, None)
    return Noised(values[:-1], std, float(values[-1]) / mechanism.count_scale(clip_norm))


def _perturbed(values: Tensor, std: float, randomness: Randomness) -> Tensor:
    """Add in float64, then round to a grid that does not depend on the values.

    Floating-point attacks ask which inputs could have made an output. On a grid 2^36 times
    coarser than the arithmetic, any input can make any output short of the tails' end.
    """
    step = 2.0 ** (math.frexp(std)[1] - 1 - GRID_BITS)
    noised = torch.empty_like(values, dtype=torch.promote_types(values.dtype, torch.float32))
    for part, out in zip(values.split(CHUNK), noised.split(CHUNK), strict=True):
        noise = standard_normal(len(part), randomness).to(part.device)
        out.copy_(noise.mul_(std / step).add_(part, alpha=1 / step).round_().mul_(step))
    # Rounding keeps the sign of what became zero, which is a bit finer than the grid.
    return noised.add_(0.0)
