import numpy as np
import pytest
from flwr.client import NumPyClient

import fedpriv
from fedpriv.experiment.files import load_experiment


class Idle(NumPyClient):
    def fit(self, parameters, config):
        return parameters, 1, {}


def simulate(**options):
    options |= {"clients": 2, "rounds": 1, "initial_parameters": [np.zeros(3)], "workers": 0}
    return fedpriv.simulate(lambda _: Idle(), **options)


def test_settings_may_be_a_dict_and_hold_tuples_and_numpy_values():
    given = {"data": {"source": "demo", "labels": ("a", "b")}, "federation.clients": np.int64(4)}
    plain = {"data.source": "demo", "data.labels": ["a", "b"], "federation.clients": 4}
    assert load_experiment(given) == load_experiment(plain)
    assert fedpriv.plan(given, rows=400).clients() == fedpriv.plan(plain, rows=[100] * 4).clients()
    with pytest.raises(fedpriv.FedprivError, match="should be a dict"):
        fedpriv.run("demo", "privacy.epsilon=1")
    with pytest.raises(fedpriv.FedprivError, match=r"not -1\b"):
        fedpriv.sweep("demo", {"privacy.epsilon": np.array([1.0, -1.0])})


def test_own_clients_do_not_train_for_a_folder_that_cannot_be_written():
    with pytest.raises(fedpriv.FedprivError, match="Cannot write in"):
        simulate(out="/dev/null/run", evaluate_fn=lambda *_: pytest.fail("a round was run"))


def test_own_clients_are_told_what_is_wrong_and_that_they_cannot_resume(tmp_path, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(fedpriv.FedprivError, match="named scores"):
        simulate(out=tmp_path, evaluate_fn=lambda *_: (0.5, {}))
    with pytest.raises(KeyboardInterrupt):
        simulate(out=tmp_path, evaluate_fn=interrupt)
    assert "cannot be resumed" in capsys.readouterr().err
