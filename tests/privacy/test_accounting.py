import dp_accounting as dp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from fedpriv.errors import FedprivError
from fedpriv.privacy.accounting import calibrate, spent_epsilon
from fedpriv.privacy.mechanism import Mechanism
from tests.fuzz.cases import capped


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


@pytest.mark.parametrize(("noise", "rate"), [(0.05, 0.5), (10, 0.001), (1e6, 1e-6)])
def test_a_million_steps_are_accounted_on_a_grid_that_fits_in_memory(noise, rate):
    with capped():
        epsilon = spent(10**6, noise_multiplier=noise, sample_rate=rate)
    # So many steps are close to one Gaussian. With little noise, each drawn one costs 1 / 2σ².
    limit = dp.get_epsilon_gaussian(noise / rate / 1000, 1e-5) if noise > 1 else 200 * rate * 10**6
    assert 0.99 * limit <= epsilon <= (1.03 if noise > 1 else 1.5) * limit + 1e-4


def test_rounding_hides_no_loss_where_delta_is_tiny():
    noise, rate, steps, thresholds = 0.22, 7e-9, 9000, np.linspace(5, 15, 100)
    # An attack: guess that the unit is there if any one step's release passes a threshold.
    false_alarms = steps * norm.sf(thresholds)
    hits = 0.999 * (false_alarms + steps * rate * norm.sf(thresholds - 1 / noise))
    shown = np.log((hits - 2e-11).clip(1e-300) / false_alarms).max()
    assert 10 < shown <= spent(steps, 2e-11, noise_multiplier=noise, sample_rate=rate)
    with pytest.raises(FedprivError, match="too small"):
        spent(steps, 2e-12, noise_multiplier=noise, sample_rate=rate)
