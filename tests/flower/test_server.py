import json
import os

import numpy as np
import pytest
from flwr.serverapp import strategy as stock

import fedpriv
from fedpriv.errors import FedprivError
from fedpriv.flower.client import Responder
from fedpriv.runs.checkpoint import Checkpoint, load_checkpoint
from fedpriv.simulations.experiment_host import ExperimentHost
from fedpriv.simulations.hosts import Host
from fedpriv.strategies import DPFedAvg

GUARANTEES = [
    ("record", "local"),
    ("record", "central"),
    ("record", "distributed"),
    ("client", "central"),
    ("client", "distributed"),
    ("none", "distributed"),
    ("none", None),
]


@pytest.fixture
def run(small, tmp_path):
    folders = (tmp_path / str(number) for number in range(100))

    def run(overrides=(), **options):
        settings = small | dict(overrides)
        return fedpriv.run("demo", settings, **{"out": next(folders), "quiet": True} | options)

    return run


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("fedpriv.runs.report.write_report", lambda result: None)


def weights(result):
    return np.concatenate([a.ravel() for a in load_checkpoint(result.folder).arrays.values()])


def guarantee(unit, trust):
    return {"privacy.unit": unit, "privacy.trust": trust}


@pytest.mark.parametrize(("unit", "trust"), GUARANTEES)
def test_every_guarantee_runs_on_private_rows_and_writes_its_folder(run, unit, trust):
    result = run(guarantee(unit, trust) | {"data.public": False})
    stored = json.loads((result.folder / "result.json").read_text())
    assert (stored["format"], stored["privacy"]["unit"]) == (1, unit)
    assert [entry["round"] for entry in stored["history"]] == [1, 2, 3]
    assert result.details["scores"]["noised"] == (unit != "none")
    if unit != "none":
        assert 2.9 < stored["history"][-1]["epsilon"] == stored["privacy"]["epsilon"] <= 3
        assert set(stored["history"][0]) == {"round", "epsilon", "clip_norm"}
    assert fedpriv.plan(result.folder / "experiment.toml").privacy == result.privacy


@pytest.mark.parametrize("strategy", ["fedavgm", "fedadam", "fedprox"])
@pytest.mark.parametrize(
    ("unit", "trust"), [("record", "local"), ("client", "central"), ("none", None)]
)
def test_each_strategy_changes_the_model_and_not_epsilon(run, strategy, unit, trust):
    fixed = {"training.local_steps": 2, "training.learning_rate": 1.0, "federation.rounds": 2}
    plain = run(guarantee(unit, trust) | fixed)
    other = run(guarantee(unit, trust) | fixed | {"federation.strategy": strategy})
    assert other.privacy["epsilon"] == plain.privacy["epsilon"]
    assert not np.array_equal(weights(other), weights(plain))


def test_a_study_repeats_and_a_private_run_does_not(run):
    assert np.array_equal(weights(run()), weights(run()))
    private = {"data.public": False}
    assert not np.array_equal(weights(run(private)), weights(run(private)))


def test_masks_alone_change_nothing(run):
    plain, masked = (run(guarantee("none", trust)) for trust in (None, "distributed"))
    np.testing.assert_allclose(weights(masked), weights(plain), atol=1e-5)


@pytest.mark.parametrize(("unit", "trust"), [("record", "local"), ("client", "central")])
def test_a_cohort_summed_in_the_worker_equals_replies_one_by_one(run, monkeypatch, unit, trust):
    overrides = guarantee(unit, trust) | {"model.tune": "lora", "model.dropout": True}
    overrides |= {"training.local_steps": 2, "privacy.clipping": "adaptive"}
    with monkeypatch.context() as patch:
        patch.setattr(Responder, "reply", None)
        together = run(overrides)
    monkeypatch.setattr(ExperimentHost, "fold", Host.fold)
    np.testing.assert_allclose(weights(run(overrides)), weights(together), atol=1e-5)


@pytest.mark.parametrize("unit", ["record", "none"])
def test_flowers_fedavg_runs_an_experiment_as_ours_does(run, unit):
    overrides = {"privacy.unit": unit, "training.local_steps": 2, "evaluation.on": "clients"}
    overrides |= {"privacy.clipping": "adaptive"} if unit == "record" else {}
    ours, theirs = run(overrides), run(overrides, strategy=stock.FedAvg())
    named = run(overrides | {"federation.strategy": "flwr.serverapp.strategy:FedAvg"})
    assert theirs.privacy == ours.privacy
    np.testing.assert_allclose(weights(theirs), weights(ours), rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(weights(named), weights(theirs), atol=1e-4)


def test_a_foreign_strategy_gets_no_exact_score_and_no_second_reply(run):
    class Greedy(stock.FedAvg):
        def configure_train(self, *arguments):
            return 2 * list(super().configure_train(*arguments))

    class Curious(stock.FedAvg):
        def aggregate_evaluate(self, *arguments):
            raise AssertionError("it saw the clients' scores")

    assert run({"data.public": False}, strategy=Curious()).privacy["protected"]
    with pytest.raises(FedprivError, match="one client twice"):
        run(strategy=Greedy())
    with pytest.raises(FedprivError, match="part of the guarantee"):
        run(guarantee("client", "central"), strategy=stock.FedAvg())
    with pytest.raises(FedprivError, match="no ε could be claimed"):
        run(guarantee("record", "central") | {"federation.strategy": "fedavg"}, strategy=Curious())


def test_a_strategy_object_sets_the_guarantee(run):
    privacy = run(strategy=DPFedAvg(noise_multiplier=4.0, clients_per_round=2)).privacy
    assert (privacy["unit"], privacy["noise_multiplier"]) == ("client", 4.0)
    assert privacy["sample_rate"] == pytest.approx(2 / 3)


def test_dropouts_cost_a_masked_round_and_are_charged(run):
    result = run(
        {"privacy.trust": "distributed", "federation.dropout": 0.3, "federation.rounds": 8}
    )
    assert 0 < sum(entry.get("skipped", False) for entry in result.history) < 8
    assert (np.diff([entry["epsilon"] for entry in result.history]) > 0).all()


@pytest.mark.parametrize("public", [True, False])
def test_a_failure_everywhere_is_an_error_whose_text_is_shown_only_in_a_study(
    run, monkeypatch, public
):
    def broken(*_):
        raise KeyError("a private word")

    monkeypatch.setattr(Responder, "_read", broken)
    with pytest.raises(FedprivError, match=r"Every client failed.*KeyError") as failure:
        run({"data.public": public})
    assert ("a private word" in str(failure.value)) == public


def test_a_run_never_overwrites_another(run):
    result = run()
    with pytest.raises(FedprivError, match="overwrites nothing"):
        run(out=result.folder)


STATEFUL = {
    "federation.strategy": "fedadam",
    "federation.rounds": 4,
    "training.optimizer": "adamw",
    "training.average_last": 0.75,
    "privacy.clipping": "adaptive",
}


def interrupted(run, monkeypatch, overrides, folder, saves):
    save, left = Checkpoint.save, iter(range(saves))

    def failing(self, folder):
        if next(left, None) is None:
            raise KeyboardInterrupt
        save(self, folder)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", failing)
        run(overrides, out=folder)


@pytest.mark.parametrize("saves", [1, 2, 4, 6])
def test_a_study_resumes_to_the_same_result(run, monkeypatch, tmp_path, saves):
    whole = run(STATEFUL)
    interrupted(run, monkeypatch, STATEFUL, tmp_path / "cut", saves)
    resumed = fedpriv.resume(tmp_path / "cut", quiet=True)
    assert (resumed.history, resumed.given) == (whole.history, whole.given)
    assert np.array_equal(weights(resumed), weights(whole))


@pytest.mark.parametrize("trust", ["local", "distributed", "central"])
def test_the_adapter_rests_in_the_heads_rounds_and_then_trains(run, monkeypatch, tmp_path, trust):
    job = {"model.tune": "head+lora", "federation.rounds": 4, "privacy.trust": trust}
    interrupted(run, monkeypatch, job, tmp_path / "cut", saves=4)
    state = load_checkpoint(tmp_path / "cut")
    assert state.round == state.experiment.training.head_rounds == 2
    head, adapter = state.arrays.values()
    assert not adapter.any()
    assert state.strategy["training.velocity"][: head.size].all()
    resumed = fedpriv.resume(tmp_path / "cut", quiet=True)
    assert weights(resumed).all()
    assert np.array_equal(weights(resumed), weights(run(job)))


def test_noised_scores_are_not_drawn_again_on_resume(run, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("fedpriv.flower.server.finish", None)
        run({"data.public": False}, out=tmp_path / "cut")
    first = load_checkpoint(tmp_path / "cut").scores["metrics"]
    assert fedpriv.resume(tmp_path / "cut", quiet=True).metrics == first


def test_a_resumed_run_keeps_its_plan(run, monkeypatch, tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("text,label\n" + "good,yes\nbad,no\n" * 40)
    own = {"data.source": str(rows), "data.train_rows": None, "data.test_rows": None}
    interrupted(run, monkeypatch, own, tmp_path / "cut", 3)
    with pytest.raises(FedprivError, match="fixed by the run's plan"):
        fedpriv.resume(tmp_path / "cut", {"federation.rounds": 9})
    with pytest.raises(FedprivError, match="no ε could be claimed"):
        fedpriv.resume(tmp_path / "cut", strategy=stock.FedAvg(), quiet=True)
    written = rows.stat().st_mtime_ns
    rows.write_text("text,label\n" + "bad,no\ngood,yes\n" * 40)
    with pytest.raises(FedprivError, match=r"rows\.csv has changed"):
        fedpriv.resume(tmp_path / "cut", quiet=True)
    rows.write_text("text,label\n" + "good,yes\nbad,no\n" * 41)
    os.utime(rows, ns=(written, written))
    with pytest.raises(FedprivError, match="have changed"):
        fedpriv.resume(tmp_path / "cut", quiet=True)
