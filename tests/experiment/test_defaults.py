import itertools
import math

import pytest
from dp_accounting import get_sigma_gaussian

import fedpriv
from fedpriv.experiment.defaults import CONSTANTS, with_defaults
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import experiment_from, experiment_toml, load_experiment
from fedpriv.privacy.plan import make_plan

GUARANTEES = [
    *itertools.product(("record",), ("local", "central", "distributed")),
    ("client", "central"),
    ("client", "distributed"),
    ("none", None),
]
WAYS = [
    *(("classification", tune) for tune in ("head", "head+lora", "full")),
    ("causal-lm", "lora"),
]


def planned(sizes=(1000,) * 10, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    facts = Facts.of(sizes, labels=["a", "b"])
    return make_plan(with_defaults(experiment_from({"data.source": "x"} | settings), facts), facts)


def drift(plan):
    """How far the calibrated noise moves each weight in the whole run, under local trust."""
    training, (units, schedule) = plan.experiment.training, *plan.training.items()
    std = schedule.mechanism.noise_multiplier * plan.experiment.privacy.clip_norm
    in_mean = std / (schedule.mechanism.sample_rate * units * math.sqrt(plan.facts.clients))
    steps = plan.rounds * schedule.steps
    return training.learning_rate / (1 - training.momentum) * in_mean * math.sqrt(steps)


@pytest.mark.parametrize(("unit", "trust"), GUARANTEES)
@pytest.mark.parametrize(("task", "tune"), WAYS)
@pytest.mark.parametrize("sizes", [(1, 2, 3), (40_000,) * 2000])
def test_every_job_gets_settings_that_load_again_to_the_same_plan(
    unit, trust, task, tune, sizes, tmp_path
):
    guarantee = {"privacy__unit": unit, "privacy__trust": trust}
    plan = planned(sizes, model__task=task, model__tune=tune, **guarantee)
    (tmp_path / "job.toml").write_text(experiment_toml(plan.experiment))
    again = with_defaults(load_experiment(tmp_path / "job.toml"), plan.facts)
    assert make_plan(again, plan.facts) == plan
    assert unit == "none" or 2.9 < plan.epsilon <= 3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"privacy__epsilon": 0.3},
        {"privacy__noise_multiplier": 12.0},
        {"privacy__clip_norm": 2.0, "federation__rounds": 100},
        {"training__batch_size": 100, "training__local_epochs": 1},
        {"training__momentum": 0.9},
        {"model__tune": "lora"},
        {"model__tune": "full", "privacy__epsilon": 1.0},
    ],
    ids=str,
)
def test_the_rate_lets_the_calibrated_noise_move_a_weight_by_the_set_drift(settings):
    plan = planned(**settings)
    assert drift(plan) == pytest.approx(CONSTANTS[plan.experiment.model.tune].drift, rel=0.25)


def test_the_heads_rate_is_the_formula_in_the_manual():
    noise = get_sigma_gaussian(1.0, 1e-5) * math.sqrt(10) / 10_000
    expected = 0.6 / math.hypot(noise, 1 / 10_000) / (30 * 0.3)
    rate = planned(privacy__epsilon=1.0).experiment.training.learning_rate
    assert rate == pytest.approx(expected, rel=0.01)


QUIET = {"privacy.trust": "central", "privacy.epsilon": 8.0}


@pytest.mark.parametrize(
    ("rows", "settings", "tune"),
    [
        (3300, QUIET, "head+lora"),
        (100_000, {}, "head+lora"),
        (3300, {}, "head"),
        (1000, QUIET, "head"),
        (3300, QUIET | {"training.sample_rate": 1.0}, "head"),
        (3300, QUIET | {"federation.rounds": 100}, "head"),
        (3300, QUIET | {"model.lora_rank": 4}, "lora"),
        (100_000, {"privacy.unit": "none"}, "head"),
    ],
    ids=str,
)
def test_an_adapter_joins_the_head_where_noise_is_slight_and_the_rest_is_left_open(
    rows, settings, tune
):
    assert planned((rows,) * 10, **settings).experiment.model.tune == tune


@pytest.mark.parametrize(
    ("settings", "head_rounds", "rounds"),
    [
        ({}, 40, 60),
        ({"federation.rounds": 30}, 20, 30),
        ({"training.head_rounds": 0}, 0, 20),
        ({"federation.strategy": "flwr.serverapp.strategy:FedMedian"}, None, 60),
    ],
    ids=str,
)
def test_the_adapters_rounds_make_three_passes_however_many_the_head_has_alone(
    settings, head_rounds, rounds
):
    plan = planned(model__tune="head+lora", **settings)
    training = plan.experiment.training
    assert (training.head_rounds, plan.rounds) == (head_rounds, rounds)
    assert training.sample_rate * (rounds - (head_rounds or 0)) == pytest.approx(3)


def test_the_users_settings_stand_and_their_rate_gets_no_momentum():
    given = {"federation.rounds": 7, "training.learning_rate": 0.123, "privacy.clip_norm": 4.0}
    settings = planned(model__tune="lora", training__optimizer="sgd", **given).experiment.settings()
    assert settings.items() >= given.items()
    assert settings["training.momentum"] == 0


@pytest.mark.parametrize("unit", ["record", "client", "none"])
def test_a_rate_given_alone_is_adamws_for_a_transformer_and_sgds_for_a_head(unit):
    given = {"privacy.unit": unit, "privacy.trust": "distributed", "training.learning_rate": 1e-3}
    plans = (planned(model__tune=tune, **given) for tune in ("lora", "full", "head"))
    assert [plan.experiment.training.optimizer for plan in plans] == ["adamw", "adamw", "sgd"]


def test_a_clients_number_of_rows_changes_nothing_where_it_is_secret():
    guarantee = {"privacy__unit": "client", "privacy__trust": "central"}
    few, many = (planned((rows,) * 200, **guarantee).experiment for rows in (1, 5000))
    assert few == many


def test_the_name_of_the_data_changes_nothing():
    settings = [planned(data__source=name).experiment for name in ("imdb", "ag_news", "x.csv")]
    assert settings[0].training == settings[1].training == settings[2].training


WHOLE_CLIENTS = {"privacy.unit": "client", "privacy.trust": "central", "federation.clients": 100}


@pytest.mark.parametrize(
    ("strategy", "guarantee"),
    [
        *((strategy, {}) for strategy in ("fedavg", "fedavgm", "fedadam", "fedprox")),
        ("fedavg", {"privacy.unit": "none"}),
        ("fedavg", WHOLE_CLIENTS),
        ("fedavg", {"model.tune": "head+lora"}),
        ("fedavg", {"model.tune": "head+lora", "privacy.unit": "none"}),
    ],
    ids=str,
)
def test_the_defaults_learn_with_every_strategy(strategy, guarantee, tmp_path):
    settings = {
        "data.source": "demo",
        "data.train_rows": 1000,
        "data.test_rows": 300,
        "federation.clients": 4,
        "federation.strategy": strategy,
        "model.name": "google/bert_uncased_L-2_H-128_A-2",
        "runtime.workers": 0,
    }
    metrics = fedpriv.run(
        experiment_from(settings | guarantee), out=tmp_path / "run", quiet=True
    ).metrics
    assert metrics["accuracy"] > 0.72
