"""The steps that are not linear, as JAX functions of fixed-point integers for SPU to compile.

Results that are not whole numbers come back as products, which the caller rescales.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedpriv.vertical.fixed_point import ONE, Floats, encode

Secret = Any

# Scores this close are equal: an encrypted product may be off in its last bits.
_TIE = 1 << 8


class _Tail:
    """A function of x >= 0 that falls to zero, fitted by 2**k straight pieces.

    A binary search finds the piece in k comparisons, each of which costs as much as ten selections.
    """

    def __init__(self, function: Callable[[Floats], Floats], bends: Sequence[float]) -> None:
        knots, grid = np.array([0, *bends]), np.linspace(0, bends[-1], 2000)
        hats = np.stack([np.interp(grid, knots, unit) for unit in np.eye(len(knots))], axis=1)
        start = function(grid)[0]
        inner = np.linalg.lstsq(hats[:, 1:-1], function(grid) - start * hats[:, 0])[0]
        # Rounded, so that two machines' linear algebra cannot disagree about a constant.
        heights = np.round([start, *inner, 0], 4)
        slopes = np.append(np.diff(heights) / np.diff(knots), 0)
        self._bends = encode(bends)[:, None]
        self._slopes = encode(slopes)[:, None]
        self._intercepts = encode(heights - slopes * knots)[:, None] * ONE

    def __call__(self, x: Secret) -> Secret:
        lines, bends = x * self._slopes + self._intercepts, self._bends
        while half := len(lines) // 2:
            below = x < bends[half - 1]
            lines = jnp.where(below, lines[:half], lines[half:])
            bends = jnp.where(below, bends[: half - 1], bends[half:])
        return lines[0]


_SIGMOID_TAIL = _Tail(lambda x: 1 / (1 + np.exp(x)), (0.8, 1.5, 2.2, 2.95, 3.85, 5.05, 7.2))
_SOFTPLUS_TAIL = _Tail(
    lambda x: np.log1p(np.exp(-x)),
    (0.25, 0.5, 0.8, 1.1, 1.4, 1.75, 2.1, 2.5, 2.95, 3.45, 4.0, 4.7, 5.5, 6.7, 8.8),
)


def sigmoid(odds: Secret) -> Secret:
    """The logistic function, within 0.005."""
    negative = odds < 0
    tail = _SIGMOID_TAIL(jnp.where(negative, -odds, odds))
    return jnp.where(negative, tail, ONE * ONE - tail)


def log_loss(odds: Secret, labels: Secret) -> Secret:
    """Each row's loss, within 0.002."""
    margin = jnp.where(labels > 0, odds, -odds)
    error = jnp.where(margin < 0, -margin, 0)
    return error * ONE + _SOFTPLUS_TAIL(margin + 2 * error)


def negative_columns(rows: Secret) -> Secret:
    """The columns whose first entry is negative, and zeros for the others."""
    return jnp.where(rows[0] < 0, rows, 0)


def doubled_rank_sum(scores: Secret, labels: Secret) -> Secret:
    """Twice the sum of the positive rows' ranks among sorted scores. Ties share their mean rank."""
    count = len(scores)
    both_ways = jnp.stack([scores, -scores[::-1]])
    before = jnp.concatenate([both_ways[:, :1] - 2 * _TIE, both_ways[:, :-1]], axis=1)
    tied = both_ways - before < _TIE
    # Each pass doubles how far back a row has looked for the start of its tie.
    start, reach = jnp.broadcast_to(jnp.arange(count), (2, count)), 1
    while reach < count:
        start = jnp.where(tied, jnp.roll(start, reach, axis=1), start)
        tied, reach = tied & jnp.roll(tied, reach, axis=1), 2 * reach
    first, last = start[0], count - 1 - start[1, ::-1]
    return jnp.sum(jnp.where(labels > 0, first + last, 0), keepdims=True)
