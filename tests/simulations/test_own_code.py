import numpy as np
import psutil
import pytest
from flwr.serverapp import strategy as stock

import fedpriv
from fedpriv.errors import FedprivError
from fedpriv.strategies import DPFedAvg
from tests.simulations.own import Halfway, expected


@pytest.fixture
def simulate(tmp_path):
    def simulate(client_fn=Halfway, **options):
        defaults = {"clients": 4, "rounds": 3, "workers": 0, "out": tmp_path / "run", "quiet": True}
        return fedpriv.simulate(client_fn, **defaults | options)

    return simulate


@pytest.mark.parametrize("strategy", [None, stock.FedAvg()], ids=["ours", "Flower's"])
def test_a_users_client_trains_keeps_its_state_and_gets_a_run_folder(simulate, strategy):
    result = simulate(lambda context: Halfway(context).to_client(), strategy=strategy)
    assert result.metrics["loss"] == pytest.approx(expected(4, 3))
    assert result.parameters[0] == pytest.approx(expected(4, 3))
    assert [entry["train_visits"] for entry in result.history] == [1, 2, 3]
    assert result.privacy["epsilon"] is None and (result.folder / "report.html").exists()


@pytest.mark.usefixtures("repeatable_secrets")
def test_under_dp_fedavg_it_gets_an_epsilon_and_reports_nothing(simulate):
    result = simulate(
        clients=400,
        strategy=DPFedAvg(epsilon=2.0, clients_per_round=100),
        initial_parameters=[np.zeros(2)],
        evaluate_fn=lambda _, arrays: {"length": np.linalg.norm(arrays[0])},
    )
    assert 1.98 < result.privacy["epsilon"] <= 2 and result.privacy["protected"]
    assert result.metrics["length"] == pytest.approx(3, abs=1)
    assert set(result.history[-1]) == {"round", "epsilon", "clip_norm", "length"}
    assert "client code" in result.statement[-1]


def test_a_private_run_takes_no_first_model_from_a_client(simulate):
    with pytest.raises(FedprivError, match="initial_parameters"):
        simulate(strategy=DPFedAvg())


def test_a_broken_client_is_an_error_that_shows_the_line(simulate, tmp_path):
    class Broken(Halfway):
        def fit(self, parameters, config):
            return parameters[7]

    with pytest.raises(FedprivError, match=r"(?s)IndexError.*parameters\[7\]"):
        simulate(Broken)
    assert not (tmp_path / "run").exists()


def test_a_dropout_rate_drops_that_share(simulate):
    asked = []

    def counted(context):
        asked.append(1)
        return Halfway(context)

    simulate(
        counted, clients=500, rounds=2, dropout=0.3, strategy=DPFedAvg(), initial_parameters=[[0.0]]
    )
    assert len(asked) == pytest.approx(700, abs=80)


def test_memory_stays_flat_over_200_rounds(simulate):
    sizes = []
    simulate(
        rounds=200,
        initial_parameters=[np.zeros(100_000)],
        evaluate_fn=lambda *_: sizes.append(psutil.Process().memory_info().rss) or {},
    )
    # Keeping one model a round would take 120 MB.
    assert sizes[-1] - sizes[49] < 30e6


def test_under_dp_fedavg_an_error_shows_its_line_and_not_its_text(simulate):
    class Quoting(Halfway):
        def fit(self, parameters, config):
            return float("".join(["Ann", " Lee"]))

    class Short(Halfway):
        def fit(self, parameters, config):
            return parameters

    private = {"strategy": DPFedAvg(), "initial_parameters": [np.zeros(2)]}
    with pytest.raises(FedprivError, match=r"(?s)ValueError.*withheld.*return float") as caught:
        simulate(Quoting, **private)
    assert "Ann Lee" not in str(caught.value)
    with pytest.raises(FedprivError, match="fit must return"):
        simulate(Short, **private)
