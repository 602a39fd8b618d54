"""ε from mechanisms, and noise from ε, by privacy loss distributions (PLDs)."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from fedpriv.errors import FedprivError
from fedpriv.privacy.mechanism import Mechanism

Releases = tuple[tuple[Mechanism, int], ...]
"""Mechanisms that see the same units, each with the number of times it runs."""

LEAST_NOISE, MOST_NOISE = 0.05, 1e7
TOLERANCE = 2e-3  # Calibration leaves no more than this share of the noise to spare.
_STEP_ROUNDING = 1e-15  # What composing by FFT may lose of δ for each step.
_LEAST_INTERVAL = 1e-9  # On a finer grid the library's rounding errors outweigh the losses.


@lru_cache(maxsize=4096)
def spent_epsilon(releases: Releases, delta: float, stretches: int = 1) -> float:
    """An upper bound on ε, between data sets where one unit is replaced by a blank.

    Along a run, give the number of equal `stretches` so far: each then builds on the one before.
    """
    # Imported here: it takes a second, which clients and runs without noise need not pay.
    from dp_accounting import get_epsilon_gaussian

    releases = tuple((mechanism, times) for mechanism, times in releases if times)
    # Unsampled Gaussians compose exactly into one.
    precision = sum(times / m.joint_multiplier**2 for m, times in releases if not _is_sampled(m))
    sampled = [(m, times) for m, times in releases if _is_sampled(m)]
    if not sampled:
        return float(get_epsilon_gaussian(precision**-0.5, delta)) if precision else 0.0
    parts = [(Mechanism(precision**-0.5), 1)] if precision else []
    parts += sampled
    steps = sum(times for _, times in sampled)
    if not (doubt := steps * _STEP_ROUNDING) < delta / 2:
        raise FedprivError(
            f"δ = {delta:g} is too small to be accounted over {steps:,} steps. Raise privacy.delta "
            f"above {2 * doubt:.2g}, or take fewer steps."
        )
    interval = max(min(_interval(m) for m, _ in parts), *(_finest_interval(*p) for p in parts))
    total = None
    for mechanism, times in parts:
        count = 1 if times % stretches else stretches
        part = _repeated(mechanism, interval, times // count, count)
        total = part if total is None else total.compose(part)
    assert total is not None
    return float(total.get_epsilon_for_delta(delta - doubt))


def calibrate(releases_at: Callable[[float], Releases], epsilon: float, delta: float) -> float:
    """Nearly the least noise multiplier that keeps the releases within ε, and never less."""

    def excess(noise: float) -> float:
        return math.log(min(max(spent_epsilon(releases_at(noise), delta), 1e-9), 1e9) / epsilon)

    # A secant search on logarithms, where ε is nearly a line. Only a checked value is returned.
    too_little, enough = 0.0, math.inf
    noise, slope = _first_guess(releases_at(1.0), epsilon, delta), -1.3
    error = excess(noise)
    while True:
        too_little, enough = (noise, enough) if error > 0 else (too_little, noise)
        close = -TOLERANCE <= error <= 0 or enough <= too_little * (1 + TOLERANCE)
        if close or enough <= LEAST_NOISE:
            return enough
        if too_little >= MOST_NOISE:
            raise FedprivError(
                f"No noise reaches ε = {epsilon:g}: the fixed releases alone cost more. Raise "
                "privacy.epsilon or privacy.count_noise_multiplier."
            )
        step = min(max(-(error + TOLERANCE / 2) / slope, -0.7), 2.0)
        proposal = _rounded_up(min(max(noise * math.exp(step), LEAST_NOISE), MOST_NOISE))
        if not too_little < proposal < enough:
            middle = math.sqrt(too_little * enough) if too_little else max(enough / 2, LEAST_NOISE)
            proposal = _rounded_up(min(middle, 2 * too_little or middle, MOST_NOISE))
        previous, error = error, excess(proposal)
        slope = min((error - previous) / math.log(proposal / noise), -0.02)
        noise = proposal


def single_release_noise(epsilon: float, delta: float, share: float = 1.0) -> float:
    """The multiplier of one unsampled release that takes `share` of the budget, by variance."""
    from dp_accounting import get_sigma_gaussian

    exact = get_sigma_gaussian(epsilon, delta) / math.sqrt(share)
    return _rounded_up(exact * (1 + 1e-6))


def _is_sampled(mechanism: Mechanism) -> bool:
    return mechanism.sample_rate < 1 or mechanism.max_batch_size is not None


@lru_cache(maxsize=128)
def _repeated(mechanism: Mechanism, interval: float, times: int, stretches: int) -> Any:
    if stretches > 1:
        earlier = _repeated(mechanism, interval, times, stretches - 1)
        return earlier.compose(_repeated(mechanism, interval, times, 1))
    once = _distribution(mechanism, interval)
    return once.self_compose(times) if times > 1 else once


@lru_cache(maxsize=64)
def _distribution(mechanism: Mechanism, interval: float) -> Any:
    from dp_accounting import NeighboringRelation
    from dp_accounting.pld import privacy_loss_distribution as pld

    common = {
        "value_discretization_interval": interval,
        "neighboring_relation": NeighboringRelation.REPLACE_SPECIAL,
    }
    noise, rate = mechanism.joint_multiplier, mechanism.sample_rate
    if mechanism.max_batch_size is None:
        return pld.from_gaussian_mechanism(noise, sampling_prob=rate, **common)
    return pld.from_truncated_subsampled_gaussian_mechanism(
        mechanism.units, rate, mechanism.max_batch_size, noise, **common
    )


def _interval(mechanism: Mechanism) -> float:
    """A tenth of one step's spread of losses. Any grid errs upward, this one by about 0.1%."""
    noise = mechanism.joint_multiplier
    spread = mechanism.sample_rate * math.sqrt(math.expm1(min(noise**-2, 2.0)))
    return float(2.0 ** math.floor(math.log2(spread / 10)))


def _finest_interval(mechanism: Mechanism, times: int) -> float:
    """Keeps one step's distribution, and that of all steps, to a size that is quick to build."""
    noise, rate = mechanism.joint_multiplier, mechanism.sample_rate
    exponent = 10 / noise + 0.5 / noise**2
    reach = exponent if exponent > 30 else math.log1p(rate * math.expm1(exponent))
    # Of one step's loss, from above. The library keeps a range of about `times * variance / reach`.
    variance = rate * min(rate * math.expm1(min(noise**-2, 500)), noise**-2 + noise**-4 / 4)
    finest = max(reach / 20_000, times * variance / reach / 300_000, _LEAST_INTERVAL)
    return float(2.0 ** math.floor(math.log2(finest)))


def _first_guess(releases: Releases, epsilon: float, delta: float) -> float:
    """From the central limit of many sampled steps (Bu et al. 2020)."""
    mechanism, times = max(releases, key=lambda release: release[1])
    whole = single_release_noise(epsilon, delta)
    if mechanism.sample_rate == 1:
        guess = whole * math.sqrt(times)
    else:
        guess = math.log1p(1 / (whole**2 * mechanism.sample_rate**2 * times)) ** -0.5
    return _rounded_up(min(max(guess, LEAST_NOISE), MOST_NOISE))


def _rounded_up(value: float) -> float:
    """To five digits, so that machines that round differently still agree on a plan."""
    exponent = math.floor(math.log10(value)) - 4
    return float(f"{math.ceil(value / 10.0**exponent - 1e-9)}e{exponent}")
