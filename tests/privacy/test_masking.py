import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.sparse.csgraph import connected_components

from fedpriv.errors import FedprivError
from fedpriv.privacy.masking import Keyring, Ring, _neighbours

SECRET = b"a secret for one test"


def masked(client, encoded, members, context=b"attempt 1", colluders=0):
    return Keyring.simulated(SECRET, client).mask(encoded, members, context, colluders=colluders)


def masked_sum(encoded):
    members = range(len(encoded))
    return sum(masked(client, encoded[client], members) for client in members)


def looks_uniform(encoded):
    counts = np.bincount(encoded.view(np.uint8), minlength=256)
    return stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize("members", [1, 2, 3, 33, 34, 70])
@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_masks_cancel_in_the_sum(members, dtype):
    size = 40_001 if members < 4 else 7
    encoded = np.random.default_rng(0).integers(0, 2**32, (members, size), dtype)
    assert np.array_equal(masked_sum(encoded), encoded.sum(axis=0, dtype=dtype))


def test_every_sum_short_of_all_members_looks_uniform():
    sent = [masked(client, np.zeros(50_000, np.uint32), range(4)) for client in range(4)]
    for count in (1, 2, 3):
        assert all(looks_uniform(sum(some)) for some in itertools.combinations(sent, count))


def test_a_mask_does_not_repeat_along_the_vector():
    sent = masked(0, np.zeros(100_000, np.uint64), range(2))
    assert len(np.unique(sent)) == sent.size


@pytest.mark.parametrize(
    "told", [{"context": b"attempt 2"}, {"members": [0, 1, 2, 3]}, {"colluders": 1}]
)
def test_a_member_who_was_told_something_else_spoils_the_sum(told):
    zeros = np.zeros(50_000, np.uint32)
    total = masked(0, zeros, range(3)) + masked(1, zeros, range(3))
    assert looks_uniform(total + masked(2, zeros, **{"members": range(3), **told}))


@pytest.mark.parametrize("members", [[1, 2], [0, 1, 1], [0, 0, 0]])
def test_a_member_list_without_the_client_or_with_repeats_is_refused(members):
    with pytest.raises(FedprivError, match="member list"):
        masked(0, np.zeros(3, np.uint32), members)


@pytest.mark.parametrize(("members", "colluders"), [(100, 31), (100, 32), (101, 70), (40, 38)])
def test_the_other_members_stay_joined_by_masks_whoever_colludes(members, colluders):
    keys = [bytes([number]) for number in range(members)]
    joined = np.zeros((members, members), bool)
    for position in range(members):
        joined[position, [key[0] for key in _neighbours(keys, position, colluders)]] = True
    assert np.array_equal(joined, joined.T)
    # The best attack on a circle takes out two stretches of it.
    for first in range(colluders + 1):
        gone = {*range(first), *range(first + 1, colluders + 1)}
        honest = [position for position in range(members) if position not in gone]
        assert connected_components(joined[np.ix_(honest, honest)])[0] == 1


def test_large_values_of_many_clients_add_up_exactly():
    ring = Ring.exact(members=100, weight=5_000)
    values = np.random.default_rng(0).integers(4e12, 5e12, (100, 20)) / 1024
    values[:, 10:] *= -1
    total = ring.decode(masked_sum([ring.encode(vector) for vector in values]))
    assert total.tolist() == [float(sum(map(Fraction, column))) for column in values.T]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e12, -1e12])
def test_a_value_out_of_range_is_an_error_and_never_wraps(value):
    with pytest.raises(FedprivError, match="learning_rate"):
        Ring.exact(members=10).encode(np.array([0.0, value, 1.0]))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    bound=st.floats(1e-4, 1e3),
    multiplier=st.floats(0.05, 500),
    size=st.integers(1, 10**8),
    members=st.integers(1, 1000),
    units=st.integers(1, 10**6),
    sign=st.sampled_from([-1, 1]),
)
def test_the_largest_sum_and_far_out_noise_do_not_wrap(
    bound, multiplier, size, members, units, sign
):
    std = bound * multiplier
    ring = Ring.noised(bound=bound, noise_std=std, size=size, members=members, units=units)
    normal = sign * 15 / math.sqrt(members)
    one = ring.encode(np.array([sign * bound * units]), np.array([normal]))
    expected = members * (sign * bound * units + normal * ring.share_std)
    total = ring.decode(one * ring.dtype.type(members))
    assert total[0] == pytest.approx(expected, abs=2 * members * ring.step)
    assert ring.share_std / ring.step >= 2**8


def test_the_noise_covers_what_rounding_adds_to_one_units_influence():
    size, multiplier = 10_000, 2.0
    ring = Ring.noised(bound=1.0, noise_std=multiplier, size=size, members=1, units=50)
    others = np.full(size, ring.step * 0.999)  # just short of a step, so that the unit tips it over
    unit = np.full(size, (math.floor(0.01 / ring.step) + 0.002) * ring.step)
    assert np.linalg.norm(unit) <= 1
    without, with_unit = (ring.decode(ring.encode(v, 0 * v)) for v in (others, others + unit))
    influence = np.linalg.norm(with_unit - without)
    assert influence > 1
    assert multiplier * influence <= ring.share_std <= multiplier * 1.001


@pytest.mark.parametrize("colluders", [0, 3])
def test_the_shares_of_those_who_do_not_collude_make_one_copy_of_the_noise(colluders):
    size, generator = 100_000, np.random.default_rng(0)
    ring = Ring.noised(bound=0.5, noise_std=3.0, size=size, members=10, colluders=colluders)
    shares = [ring.encode(np.zeros(size), generator.standard_normal(size)) for _ in range(10)]
    noise = ring.decode(sum(shares[colluders:]))
    assert noise.std() == pytest.approx(3.0, rel=0.01)
    assert stats.kstest(noise / 3.0, "norm").pvalue > 1e-3


def test_a_noised_ring_does_not_encode_without_fine_noise():
    ring = Ring.noised(bound=1.0, noise_std=1.0, size=3, members=2)
    for normals in (None, np.ones(3, np.float32), np.ones(1)):
        with pytest.raises(ValueError, match="normal"):
            ring.encode(np.zeros(3), normals)
