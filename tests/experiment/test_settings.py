import math
import tomllib

import pytest

from fedpriv.errors import FedprivError
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import (
    experiment_from,
    experiment_toml,
    load_experiment,
    parse_overrides,
    recipes,
    shared_settings,
    without_paths,
)
from fedpriv.experiment.settings import Experiment
from fedpriv.experiment.starter import commented, write_starter
from fedpriv.privacy.plan import plan_with_defaults


def saved(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "job.toml"
    path.write_bytes(text.encode(encoding))
    return path


def test_an_experiment_is_private_unless_it_says_otherwise():
    experiment = experiment_from({"data.source": "tickets.csv"})
    assert (experiment.privacy.unit, experiment.data.is_study) == ("record", False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy.epsilom": 1}, r"privacy.epsilom is not a setting. Did you mean privacy.epsilon"),
        ({"training.rounds": 1}, r"Did you mean federation.rounds"),
        ({"privcy.epsilon": 1}, r"privcy is not a setting. Did you mean privacy"),
        ({"epsilon": 1}, r"Did you mean privacy.epsilon"),
        ({"privacy": 1}, r"privacy: should be a table"),
        ({"seed.x": 1}, r"seed"),
        ({"privacy.epsilon": "3"}, r"privacy.epsilon: should be a number"),
        ({"privacy.epsilon": True}, r"privacy.epsilon: should be a number"),
        ({"privacy.epsilon": math.nan}, r"privacy.epsilon: should be a finite"),
        ({"privacy.clip_norm": math.inf}, r"privacy.clip_norm: should be a finite"),
        ({"privacy.min_clip_norm": 1e-40}, r"privacy.min_clip_norm: should be greater"),
        ({"privacy.epsilon": 0}, r"privacy.epsilon: should be greater"),
        ({"federation.rounds": 2.5}, r"federation.rounds: should be a whole number"),
        ({"federation.strategy": "fedsgd"}, r"federation.strategy: should be fedavg, "),
        ({"data.text": 3}, r"data.text: "),
        ({"privacy.unit": "none", "privacy.epsilon": 1}, r"privacy.epsilon would have no effect"),
        ({"privacy.unit": "none", "privacy.trust": "local"}, r"privacy.trust would have no effect"),
        ({"federation.alpha": 0.1}, r"federation.alpha would have no effect"),
        ({"model.tune": "head", "model.lora_rank": 4}, r"model.lora_rank would have no effect"),
        ({"privacy.clip_quantile": 0.5}, r"privacy.clip_quantile would have no effect"),
        ({"data.person": "user"}, r"data.person would have no effect"),
        ({"privacy.epsilon": 1, "privacy.noise_multiplier": 1}, r"set the same thing"),
        ({"privacy.unit": "client"}, r"needs privacy.trust"),
        ({"privacy.unit": "client", "privacy.trust": "local"}, r"drowns any model"),
        ({"privacy.unit": "person"}, r"needs data.person"),
        ({"data.public": False, "federation.partition": "dirichlet"}, r"would void ε"),
        ({"data.public": False, "evaluation.on": "server"}, r"needs data.public_test"),
        ({"privacy.trust": "central", "training.local_steps": 2}, r"a round is one step"),
        ({"privacy.trust": "central", "federation.strategy": "a:B"}, r"part of the guarantee"),
        ({"federation.strategy": "dp-fedavg", "privacy.unit": "record"}, r"needs privacy.unit"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, message):
    with pytest.raises(FedprivError, match=message):
        experiment_from({"data.source": "demo"} | settings)


def test_the_source_is_required():
    with pytest.raises(FedprivError, match=r"data\.source is required"):
        experiment_from({})


def test_dp_fedavg_is_fedavg_with_central_client_privacy():
    experiment = load_experiment("ag_news", {"federation.strategy": "dp-fedavg"})
    assert experiment.federation.strategy == "fedavg"
    assert (experiment.privacy.unit, experiment.privacy.trust) == ("client", "central")


def test_an_override_sets_aside_what_it_makes_idle():
    assert load_experiment("ag-news", {"privacy.unit": "none"}).privacy.epsilon is None
    assert load_experiment("ag-news", {"privacy.noise_multiplier": 2}).privacy.epsilon is None
    assert load_experiment("ag-news", {"federation.partition": "iid"}).federation.alpha is None


def test_an_override_does_not_hide_an_idle_setting_of_the_file(tmp_path):
    path = saved(tmp_path, '[data]\nsource = "demo"\n[federation]\nalpha = 0.3\n')
    with pytest.raises(FedprivError, match=r"federation\.alpha would have no effect"):
        load_experiment(path, {"seed": 1})


def test_overrides_are_toml_or_text():
    given = ["a=1", "b=1e-5", "c=true", "d=x/y.csv", 'e=["p", "q"]', "f=", " g = h=i "]
    expected = {"a": 1, "b": 1e-5, "c": True, "d": "x/y.csv", "e": ["p", "q"], "f": None}
    assert parse_overrides(given) == expected | {"g": "h=i"}
    with pytest.raises(FedprivError, match="KEY=VALUE"):
        parse_overrides(["privacy.epsilon"])


def test_paths_are_relative_to_the_file_and_stay_out_of_what_is_shared(tmp_path):
    (tmp_path / "rows.csv").touch()
    experiment = load_experiment(saved(tmp_path, '[data]\r\nsource = "rows.csv"\r\n', "utf-8-sig"))
    assert experiment.data.source == str(tmp_path / "rows.csv")
    assert shared_settings(experiment)["data.source"] == "rows.csv"


def test_a_private_folder_called_like_a_built_in_never_becomes_a_study(tmp_path):
    (tmp_path / "imdb").mkdir()
    experiment = load_experiment(saved(tmp_path, '[data]\nsource = "./imdb"'))
    assert not experiment.data.is_study
    assert not without_paths(experiment).data.is_study


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("[data", "utf-8", "not valid TOML"),
        ("# é", "utf-16", "UTF-8"),
        ("#" * 2**21, "utf-8", "MiB"),
    ],
    ids=["syntax", "encoding", "size"],
)
def test_an_unreadable_file_says_why(tmp_path, text, encoding, message):
    with pytest.raises(FedprivError, match=message):
        load_experiment(saved(tmp_path, text, encoding))


def test_a_written_experiment_can_only_lose_its_study_flag():
    study = experiment_from({"data.source": "rows.csv", "data.public": True})
    assert "public" not in experiment_toml(study)
    private = experiment_from({"data.source": "demo", "data.public": False})
    assert "public = false" in experiment_toml(private)


@pytest.mark.parametrize("recipe", recipes())
def test_a_completed_recipe_loads_again_to_the_same_plan(recipe, tmp_path):
    experiment = load_experiment(recipe)
    facts = Facts.of([20] * (experiment.federation.clients or 10), [5], ["a", "b"])
    plan = plan_with_defaults(experiment, facts)
    again = load_experiment(saved(tmp_path, experiment_toml(plan.experiment)))
    assert plan_with_defaults(again, facts) == plan


@pytest.mark.parametrize("recipe", recipes())
def test_a_commented_starter_says_what_its_recipe_says(recipe):
    text = commented(tomllib.loads(recipes()[recipe].read_text()))
    assert Experiment.model_validate(tomllib.loads(text)) == load_experiment(recipe)


def test_a_starter_overwrites_nothing(tmp_path):
    (tmp_path / "experiment.toml").write_text("mine")
    with pytest.raises(FedprivError, match="exists already"):
        write_starter("demo", tmp_path, flower=False)
    assert (tmp_path / "experiment.toml").read_text() == "mine"


def test_classes_may_be_listed_as_numbers():
    assert experiment_from({"data.source": "x", "data.labels": [0, 1]}).data.labels == ["0", "1"]


def test_a_data_file_in_place_of_an_experiment_says_what_to_do(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label")
    with pytest.raises(FedprivError, match="fedpriv init"):
        load_experiment(tmp_path / "rows.csv")
