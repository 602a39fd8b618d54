"""Secure results against NumPy, SciPy and scikit-learn on the joined secrets."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from fedpriv.errors import FedprivError
from fedpriv.vertical.fixed_point import ONE, decode, encode
from fedpriv.vertical.job import Training
from tests.vertical.parties import together

pytest.importorskip("spu", reason="the vertical extra is not installed")

from fedpriv.vertical import programs, regression
from fedpriv.vertical.engine import Engine, Matrices


def small(session):
    return Engine(session, comparisons=0, multiplications=0)


def share_of(secret, rank):
    mask = np.random.default_rng(1).integers(-(2**63), 2**63, np.shape(secret))
    return mask if rank else secret - mask


def view(x, y, rank, split):
    """The first party has the first `split` columns, and the second the rest and the labels."""
    widths = [split, x.shape[1] - split + 1]
    if rank == 0:
        return regression.Columns(x[:, :split], widths)
    return regression.Columns(np.c_[x[:, split:], np.ones(len(x))], widths, y * 1.0)


def test_the_sigmoid_and_the_loss_hold_over_the_whole_range():
    odds = np.r_[np.linspace(-12, 12, 481), -2e5, 2e5, -1e-6]
    labels = np.arange(len(odds)) % 2

    def work(session):
        engine, rank = small(session), session.rank
        shared = engine.rescale(share_of(encode(odds) * ONE, rank))
        scores = engine.run(programs.sigmoid, shared)
        losses = engine.run(programs.log_loss, shared, share_of(labels, rank))
        return engine.rescale(np.stack([scores, losses]))

    scores, losses = decode(np.add(*together(work)))
    np.testing.assert_allclose(scores, expit(odds), atol=0.005)
    np.testing.assert_allclose(losses, np.logaddexp(0, np.where(labels, -odds, odds)), atol=0.002)


@pytest.mark.parametrize("multiplications", [0, 10**9], ids=["unpacked", "packed"])
def test_private_matrices_multiply_secrets_and_never_reuse_a_mask(multiplications):
    random = np.random.default_rng(0)
    matrices = [random.normal(size=(600, 20)), random.normal(size=(600, 1))]
    vectors = [random.normal(size=20), random.normal(size=1)]

    def work(session):
        engine = Engine(session, comparisons=0, multiplications=multiplications)
        own = Matrices(engine, matrices[session.rank], [m.shape for m in matrices], 2)
        shares = [share_of(encode(vector), session.rank) for vector in vectors]
        seen, receive = [], session.link.receive

        def recording(name):
            content = receive(name)
            seen.extend([content] if name == "masked" else [])
            return content

        session.link.receive = recording
        products = [own.times(shares) for _ in range(2)]
        with pytest.raises(IndexError):
            own.times(shares)
        assert (
            len({*seen, share_of(encode(vectors[session.rank]), 1 - session.rank).tobytes()}) == 3
        )
        return products

    expected = [matrix @ vector for matrix, vector in zip(matrices, vectors, strict=True)]
    np.testing.assert_allclose(decode(np.add(*together(work))) / ONE, [expected] * 2, atol=1e-5)


@pytest.mark.parametrize("kind", ["continuous", "tied", "all tied"])
def test_the_auc_is_exact_even_with_ties(kind):
    random = np.random.default_rng(2)
    x = random.normal(size=(77, 2))
    y = x.sum(axis=1) + random.normal(size=77) > 1
    x = {"continuous": x, "tied": x.round(), "all tied": 0 * x}[kind]

    def work(session):
        weights = [share_of(encode(part), session.rank) for part in ([1.0], [0.5, -1.0])]
        return regression.evaluate(small(session), view(x, y, session.rank, 1), weights, 1)

    first, second = together(work)
    scores = expit(x @ [1, 0.5] - 1)
    assert first == second
    assert first["auc"] == round(roc_auc_score(y, scores), 5)
    assert first["loss"] == pytest.approx(log_loss(y, scores), abs=1e-3)


def test_the_sorting_network_sorts_every_length():
    for count in range(2, 140):
        values = np.random.default_rng(count).integers(0, 50, (20, count))
        expected = np.sort(values)
        for low, high in regression._merge_exchange(count):
            assert len({*low, *high}) == 2 * len(low)
            values[:, low], values[:, high] = np.sort([values[:, low], values[:, high]], axis=0)
        np.testing.assert_array_equal(values, expected)


def test_minibatches_with_a_penalty_and_a_class_weight_reach_the_optimum():
    random = np.random.default_rng(3)
    x = random.normal(size=(300, 4)) @ (np.eye(4) + 0.4)
    y = x @ [1, -1, 0.5, 0] + random.logistic(size=300) > 1.5
    x += 0.5  # Columns need not be centred.
    training = Training(batch_size=100, epochs=16, l2=20, class_weight="balanced")

    def work(session):
        rows = view(x, y, session.rank, 2)
        return np.concatenate(regression.fit(small(session), rows, training, lambda *_: None))

    expected = LogisticRegression(C=1 / 20, class_weight="balanced").fit(x, y)
    weights = decode(np.add(*together(work)))
    np.testing.assert_allclose(weights, np.append(expected.coef_, expected.intercept_), atol=0.02)


def test_programs_that_differ_in_a_constant_are_refused():
    def work(session):
        with pytest.raises(FedprivError, match="compiled different programs"):
            small(session).run(lambda x: x * (2 + session.rank), np.ones(3, np.int64))

    together(work)
