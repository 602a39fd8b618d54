import dp_accounting as dp
import numpy as np
import pytest
from flwr.app import ConfigRecord

from fedpriv.errors import FedprivError
from fedpriv.privacy.randomness import Randomness
from fedpriv.strategies import DPFedAvg, FedAvgM
from tests.strategies.plain import PlainGrid, record, values

SIZE = 20_000


@pytest.fixture(autouse=True)
def same_noise(monkeypatch):
    """Each run of a test sees the same sequence of streams."""
    numbers = iter(())

    def restart():
        nonlocal numbers
        numbers = iter(range(10**6))

    restart()
    monkeypatch.setattr(Randomness, "secret", lambda: Randomness.seeded(next(numbers)))
    monkeypatch.setattr("fedpriv.strategies.fedavg.time.sleep", lambda _: None)
    return restart


def trained(train, clients=4, rounds=1, start=None, **options):
    strategy = DPFedAvg(**{"noise_multiplier": 1.0, "clip_norm": 0.1} | options)
    start = start or record(a=np.zeros(SIZE), b=np.zeros(2))
    return strategy.start(PlainGrid(clients, train), start, rounds)


def unchanged(client, arrays, config):
    return arrays, 1


def influence(update, same_noise):
    """What client 0's reply does to the sum, next to a reply that changes nothing."""
    results = []
    for first in (update, lambda arrays: (arrays, 1)):
        same_noise()
        result = trained(lambda client, arrays, _, f=first: (arrays, 1) if client else f(arrays))
        results.append(np.concatenate(list(values(result.arrays).values())))
    return 4 * (results[0] - results[1])


def test_unchanged_models_give_noise_of_the_planned_size():
    assert values(trained(unchanged).arrays)["a"].std() == pytest.approx(0.1 / 4, rel=0.02)


def test_a_million_rows_buy_no_more_than_the_bound(same_noise):
    moved = influence(lambda arrays: (arrays | {"b": np.array([3e6, 4e6])}, 10**6), same_noise)
    assert moved[-2:] == pytest.approx([0.06, 0.08], abs=1e-5)


@pytest.mark.parametrize(
    "b", [[np.nan, 1.0], [np.inf, 0.0], [1e200, 0.0], [1.0, 2.0, 3.0], [[1.0, 2.0]], ["x", "y"]]
)
def test_an_unusable_update_is_a_blank(b, same_noise):
    assert not influence(lambda arrays: (arrays | {"b": b}, 1), same_noise).any()


def test_arrays_in_another_order_are_matched_by_name(same_noise):
    moved = influence(
        lambda arrays: ({"b": np.array([0.0, 0.05]), "a": arrays["a"]}, 1), same_noise
    )
    assert moved[-1] == pytest.approx(0.05, abs=1e-5) and not moved[:-1].any()


def test_integer_buffers_stay_the_servers():
    start = record(w=np.zeros(3, np.float32), steps=np.array([7, 8]))
    result = values(trained(lambda _, a, __: (a | {"steps": [99, 99]}, 1), start=start).arrays)
    assert result["steps"].tolist() == [7, 8]
    assert (result["steps"].dtype, result["w"].dtype) == (np.int64, np.float32)


def test_failures_change_neither_noise_nor_divisor():
    def half_fail(client, arrays, config):
        if client % 2:
            raise RuntimeError("gone")
        return arrays | {"a": arrays["a"] + 1}, 1

    moved = values(trained(half_fail, clients=40).arrays)["a"]
    assert moved.std() == pytest.approx(0.1 / 40, rel=0.02)
    assert moved.mean() == pytest.approx(0.5 * 0.1 / SIZE**0.5, rel=0.15)


def test_a_round_with_nobody_is_noised_and_charged():
    grid, strategy = PlainGrid(50, unchanged), DPFedAvg(noise_multiplier=1.0, clients_per_round=1)
    models = []
    result = strategy.start(
        grid, record(w=np.zeros(2000)), 12, evaluate_fn=lambda _, a: models.append(a)
    )
    assert len({number for number, _ in grid.asked}) < 12
    steps = np.diff([values(model)["w"] for model in models], axis=0)
    assert steps.std(axis=1) == pytest.approx(1.0, rel=0.07)
    spent = [result.train_metrics_clientapp[number]["epsilon"] for number in range(1, 13)]
    assert (np.diff(spent) > 0).all()


def test_nothing_that_clients_report_gets_out():
    result = trained(unchanged, rounds=2)
    assert set(result.train_metrics_clientapp[2]) == {"epsilon", "clip-norm"}
    assert not result.evaluate_metrics_clientapp


def test_epsilon_is_that_of_the_sampled_gaussian():
    strategy = DPFedAvg(epsilon=2.0, clients_per_round=10, base=FedAvgM())
    strategy.start(PlainGrid(100, unchanged), record(w=np.zeros(1)), 8)
    noise = strategy.plan.schedule(1).mechanism.noise_multiplier
    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(dp.PoissonSampledDpEvent(0.1, dp.GaussianDpEvent(noise)), 8)
    assert accountant.get_epsilon(1e-5) == pytest.approx(2.0, abs=0.01)


@pytest.mark.parametrize("start", [0.1, 10.0])
def test_an_adaptive_bound_finds_the_quantile(start):
    def spread(client, arrays, config):
        return {"w": arrays["w"] + 0.5 + client / 29}, 1

    options = {"clipping": "adaptive", "clip_norm": start, "noise_multiplier": 0.3}
    result = trained(spread, clients=30, rounds=45, start=record(w=np.zeros(1)), **options)
    assert result.train_metrics_clientapp[45]["clip-norm"] == pytest.approx(1.0, abs=0.12)


def test_a_round_beyond_the_budget_is_refused():
    strategy, grid = DPFedAvg(epsilon=1.0), PlainGrid(3, unchanged)
    with pytest.raises(FedprivError, match=r"start\(\)"):
        strategy.configure_train(1, record(w=np.zeros(1)), ConfigRecord(), grid)
    strategy.start(grid, record(w=np.zeros(1)), 2)
    for number in (2, 3):
        with pytest.raises(FedprivError, match="budget"):
            strategy.configure_train(number, record(w=np.zeros(1)), ConfigRecord(), grid)


def test_a_subclass_that_reads_the_updates_gets_no_epsilon():
    class Peeking(DPFedAvg):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    with pytest.raises(FedprivError, match="no ε could be claimed"):
        Peeking().start(PlainGrid(3, unchanged), record(w=np.zeros(1)), 1)


def test_a_job_that_fails_everywhere_does_not_pass_as_noise():
    def broken(*_):
        raise RuntimeError("no such column")

    with pytest.raises(FedprivError, match="no such column"):
        trained(broken, clients=100, rounds=2, clients_per_round=3)
