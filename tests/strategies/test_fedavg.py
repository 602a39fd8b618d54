import numpy as np
import pytest
from flwr.serverapp import strategy as stock

from fedpriv.errors import FedprivError
from fedpriv.strategies import FedAdam, FedAvg, FedAvgM, FedProx
from tests.strategies.plain import PlainGrid, record, values


def descend(client, arrays, config):
    target, pull = np.arange(3.0) * (client + 1), config.get("proximal-mu", 0.0)
    return {"w": arrays["w"] + (target - arrays["w"]) / (2 + pull)}, (33, 64, 5)[client]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (FedAvg(), stock.FedAvg()),
        (
            FedAvgM(server_learning_rate=0.7),
            stock.FedAvgM(server_learning_rate=0.7, server_momentum=0.9),
        ),
        (FedAdam(server_learning_rate=0.1), stock.FedAdam(eta=0.1)),
        (FedProx(proximal_mu=0.5), stock.FedProx(proximal_mu=0.5)),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_a_strategy_gives_what_flowers_gives(ours, theirs):
    one, other = (s.start(PlainGrid(3, descend), record(w=np.ones(3)), 5) for s in (ours, theirs))
    np.testing.assert_allclose(values(one.arrays)["w"], values(other.arrays)["w"], rtol=1e-9)
    assert one.train_metrics_clientapp[5]["loss"] == pytest.approx((64 + 2 * 5) / 102)
    assert one.evaluate_metrics_clientapp[5]["score"] == pytest.approx(8 / 6)


def test_it_also_runs_under_flowers_own_loop():
    ours = stock.Strategy.start(FedAvg(), PlainGrid(3, descend), record(w=np.ones(3)), 2)
    theirs = stock.FedAvg().start(PlainGrid(3, descend), record(w=np.ones(3)), 2)
    np.testing.assert_allclose(values(ours.arrays)["w"], values(theirs.arrays)["w"])


def test_clients_are_weighted_by_rows():
    grid = PlainGrid(2, lambda client, *_: ({"w": np.full(1, float(client))}, (33, 64)[client]))
    assert values(FedAvg().start(grid, record(w=np.zeros(1)), 1).arrays)["w"] == pytest.approx(
        64 / 97
    )


def test_a_round_asks_the_stated_number_of_clients():
    grid = PlainGrid(10, lambda client, arrays, _: (arrays, 1))
    FedAvg(clients_per_round=3).start(grid, record(w=np.zeros(1)), 20)
    assert np.bincount([number for number, _ in grid.asked])[1:].tolist() == [3] * 20
    assert len({client for _, client in grid.asked}) == 10


def test_a_job_that_fails_everywhere_stops_with_the_cause():
    def broken(*_):
        raise RuntimeError("no such column")

    with pytest.raises(FedprivError, match="Every client failed in round 1: no such column"):
        FedAvg().start(PlainGrid(3, broken), record(w=np.zeros(1)), 3)


def test_a_bad_argument_is_refused_at_once():
    with pytest.raises(FedprivError, match="server_momentum"):
        FedAvgM(server_momentum=float("nan"))
