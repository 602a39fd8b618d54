import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

from fedpriv.errors import FedprivError
from fedpriv.privacy.clipping import Clipped, clip_and_sum
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.mechanism import AdaptiveBound, Mechanism
from fedpriv.privacy.noise import add_noise
from fedpriv.privacy.randomness import Randomness


def test_noise_is_gaussian_independent_and_scaled_by_the_bound():
    noised = add_noise(
        Clipped(torch.full((300_001,), 7.0), 0.5), Mechanism(3), Randomness.seeded(1)
    )
    noise = noised.total.double().numpy() - 7
    assert stats.kstest(noise, stats.norm(0, 1.5).cdf).pvalue > 0.01
    assert len(np.unique(noise[:1000])) > 990
    for lag in (1, 2**15, 2**16):
        assert abs(np.corrcoef(noise[lag:] ** 2, noise[:-lag] ** 2)[0, 1]) < 0.01
        assert abs(np.corrcoef(noise[lag:], noise[:-lag])[0, 1]) < 0.01


@pytest.mark.parametrize("value", [0.0, 1 / 3, -1e-9])
def test_outputs_lie_on_one_grid_whatever_the_input(value):
    total = torch.full((10_000,), value, dtype=torch.float64)
    steps = add_noise(Clipped(total, 1.0), Mechanism(1), Randomness.seeded(2)).total * 2**16
    assert torch.equal(steps, steps.round())


def test_the_count_gets_its_own_noise_for_votes_of_a_half():
    mechanism, randomness = Mechanism(1.5, count_multiplier=0.8), Randomness.seeded(3)
    clipped = Clipped(torch.zeros(1), 0.1, within=2.5)
    counts = [add_noise(clipped, mechanism, randomness).within for _ in range(2000)]
    assert stats.kstest(counts, stats.norm(2.5, 0.4).cdf).pvalue > 0.01


def test_secret_streams_differ_and_cannot_be_copied():
    assert Randomness.secret().seed() != Randomness.secret().seed()
    assert Randomness.seeded(1, "a").seed() == Randomness.seeded(1, "a").seed()
    assert Randomness.seeded(1, 23).seed() != Randomness.seeded(12, 3).seed()
    with pytest.raises(TypeError):
        pickle.dumps(Randomness.secret())


def test_draws_are_poisson():
    mechanism, randomness = Mechanism(1, 40, 0.1), Randomness.seeded(4)
    draws = [mechanism.draw(randomness) for _ in range(4000)]
    sizes = np.bincount([min(len(draw), 9) for draw in draws])
    expected = np.append(stats.binom.pmf(range(9), 40, 0.1), stats.binom.sf(8, 40, 0.1))
    assert stats.chisquare(sizes, 4000 * expected).pvalue > 0.01
    assert stats.chisquare(np.bincount(np.concatenate(draws))).pvalue > 0.01


def test_a_capped_draw_favours_nobody():
    mechanism, randomness = Mechanism(1, 20, 0.9, max_batch_size=5), Randomness.seeded(5)
    draws = [mechanism.draw(randomness) for _ in range(2000)]
    assert {len(draw) for draw in draws} == {5}
    assert stats.chisquare(np.bincount(np.concatenate(draws))).pvalue > 0.01


def test_an_empty_draw_is_pure_noise_over_the_expected_size():
    dpsgd = DPSGD(Mechanism(2, 100, 0.04), clip_norm=0.5)
    mean = dpsgd.release(Clipped(torch.zeros(50_000), 0.5), Randomness.seeded(6))
    assert float(mean.values.std()) == pytest.approx(2 * 0.5 / 4, rel=0.02)
    assert mean.variance == pytest.approx(0.25**2)


def test_blanks_and_non_finite_contributions_add_nothing_and_do_not_vote():
    rows = [[3.0, 4.0], [0.1, 0.0], [0.2, 0.0], [0.0, 0.0], [math.nan, 1.0], [math.inf, 0.0]]
    clipped = clip_and_sum(torch.tensor(rows), 1.0)
    assert clipped.total.tolist() == pytest.approx([0.9, 0.8])
    assert clipped.within == 0.5


def test_an_adaptive_bound_keeps_to_its_limits():
    bound = AdaptiveBound(0.5, 1.0, lowest=0.9, highest=1.1)
    assert (bound.moved(1, 1e9, 10), bound.moved(1, -1e9, 10), bound.moved(1, 0, 10)) == (
        0.9,
        1.1,
        1,
    )


@pytest.mark.parametrize("noise", [0, -1, math.nan, math.inf])
def test_a_mechanism_without_real_noise_is_refused(noise):
    with pytest.raises(FedprivError):
        Mechanism(noise)


def test_a_float32_update_of_millions_of_values_is_clipped_to_the_bound():
    clipped = clip_and_sum(torch.full((1, 5_000_003), 0.3), 1.0)
    assert float(clipped.total.double().norm()) == pytest.approx(1, abs=1e-6)
