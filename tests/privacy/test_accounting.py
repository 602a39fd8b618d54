import dp_accounting as dp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.errors import FedprivError
from fedpriv.privacy.accounting import calibrate, spent_epsilon
from fedpriv.privacy.mechanism import Mechanism


def spent(times, delta=1e-5, **mechanism):
    return spent_epsilon(((Mechanism(**mechanism), times),), delta)


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "delta", "expected"),
    [
        (1, 5, 1, 1e-5, 0.7255),
        (0.01, 4, 10_000, 1e-5, 0.947),
        (256 / 60_000, 1.1, 14_063, 1e-5, 2.382),
        (0.05, 1, 100, 1e-6, 4.107),
    ],
)
def test_epsilon_matches_the_reference(rate, noise, steps, delta, expected):
    assert 0.999 <= spent(steps, delta, noise_multiplier=noise, sample_rate=rate) / expected <= 1.01


@pytest.mark.parametrize(
    ("cap", "count", "expected"), [(12, 0.8, 8.977), (None, 0.8, 2.28), (12, None, 1.09)]
)
def test_the_cap_and_the_count_are_both_charged(cap, count, expected):
    common = {"noise_multiplier": 1.5, "units": 500, "sample_rate": 0.016}
    epsilon = spent(20, max_batch_size=cap, count_multiplier=count, **common)
    assert epsilon == pytest.approx(expected, abs=0.006)


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.floats(0.8, 20), st.floats(0.002, 0.9), st.integers(1, 300), st.floats(3, 50))
def test_a_mixed_plan_matches_the_librarys_accountant_on_a_fine_grid(noise, rate, steps, side):
    accountant = dp.pld.PLDAccountant(dp.NeighboringRelation.REPLACE_SPECIAL, 2e-4)
    accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    accountant.compose(dp.GaussianDpEvent(side))
    ours = spent_epsilon(((Mechanism(side), 1), (Mechanism(noise, 1, rate), steps)), 1e-6)
    assert 0.998 <= ours / accountant.get_epsilon(1e-6) <= 1.01


@pytest.mark.parametrize("epsilon", [0.05, 3, 100])
@pytest.mark.parametrize(("rate", "steps"), [(1, 1), (0.01, 1), (0.5, 30), (0.001, 100_000)])
def test_calibration_ends_just_below_the_target(epsilon, rate, steps):
    noise = calibrate(lambda z: ((Mechanism(z, 1, rate), steps),), epsilon, 1e-5)
    assert 0.98 * epsilon <= spent(steps, noise_multiplier=noise, sample_rate=rate) <= epsilon


def test_a_target_that_the_count_alone_exceeds_is_refused():
    with pytest.raises(FedprivError, match="No noise reaches"):
        calibrate(lambda z: ((Mechanism(z, 1, 0.5, count_multiplier=0.8), 30),), 1.0, 1e-5)
