"""A lower bound on ε from guesses at which canaries were trained on (Steinke et al. 2023)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.stats import binom

# Each attack calls this share of the highest scores "in", and this share of the lowest "out".
# The last suits a low sample rate, where a canary that was never drawn looks like a blank.
ATTACKS = ((0.45, 0.45), (0.2, 0.2), (0.04, 0.04), (0.1, 0.0))


@dataclass(frozen=True)
class Guesses:
    made: int
    right: int
    epsilon: float


def best_guesses(
    scores: NDArray[np.float64], included: NDArray[np.bool_], delta: float, confidence: float
) -> Guesses:
    """The attack that proves most. They share the chance of a false alarm, so choosing is free."""
    ranked, count = included[np.argsort(-scores, kind="stable")], len(scores)
    results = []
    for high, low in ATTACKS:
        called_in, called_out = ranked[: int(high * count)], ranked[count - int(low * count) :]
        made, right = len(called_in) + len(called_out), int(called_in.sum() + (~called_out).sum())
        level = (1 - confidence) / len(ATTACKS)
        results.append(Guesses(made, right, epsilon_bound(count, made, right, delta, level)))
    return max(results, key=lambda guesses: guesses.epsilon)


def epsilon_bound(canaries: int, made: int, right: int, delta: float, level: float) -> float:
    """The largest ε under which so many right guesses have a chance of at most `level`."""

    def excess(epsilon: float) -> float:
        guesses = binom(made, 1 / (1 + np.exp(-epsilon)))
        shortfalls = np.arange(1, right + 1)
        nearly = np.cumsum(guesses.pmf(right - shortfalls)) / shortfalls
        return float(guesses.sf(right - 1) + 2 * canaries * delta * nearly.max(initial=0) - level)

    return 0.0 if excess(0.0) >= 0 else float(brentq(excess, 0.0, 30.0))
