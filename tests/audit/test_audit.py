import json
import math

import numpy as np
import pytest
import torch
from scipy import stats
from typer.testing import CliRunner

from fedpriv.audit.bound import best_guesses, epsilon_bound
from fedpriv.audit.experiment import audit
from fedpriv.cli.main import app
from fedpriv.errors import FedprivError
from fedpriv.experiment.files import experiment_from, experiment_toml
from fedpriv.privacy import aggregation, noise
from fedpriv.training.gradients import engine
from tests.audit.recording import wrap

pytestmark = pytest.mark.usefixtures("repeatable_secrets")


@pytest.fixture
def a_tenth_of_the_noise(monkeypatch):
    for module in (noise, aggregation):
        wrap(monkeypatch, module, "standard_normal", lambda real, *given: real(*given) / 10)


def test_without_delta_the_bound_is_clopper_and_pearsons():
    share = stats.beta.ppf(0.05, 75, 26)
    assert epsilon_bound(100, 100, 75, 0, 0.05) == pytest.approx(math.log(share / (1 - share)))


def test_the_bound_gives_the_worked_examples_of_steinke_et_al():
    assert epsilon_bound(100, 100, 75, 1e-4, 0.05) == pytest.approx(0.699, abs=1e-3)
    assert epsilon_bound(1000, 100, 75, 1e-4, 0.05) == pytest.approx(0.673, abs=1e-3)


def test_on_randomised_response_the_bound_is_near_the_truth_and_seldom_above():
    generator, bounds = np.random.default_rng(0), []
    for _ in range(40):
        included = generator.random(1000) < 0.5
        told = included ^ (generator.random(1000) < 1 / (1 + math.e))
        bounds.append(best_guesses(told + generator.random(1000), included, 0, 0.95).epsilon)
    assert np.mean(np.array(bounds) > 1) <= 0.1
    assert np.median(bounds) > 0.8


GUARANTEES = [
    ("record", "local", {}),
    ("record", "local", {"tune": "lora", "training__local_steps": 2, "training__sample_rate": 1.0}),
    ("record", "central", {}),
    ("person", "distributed", {}),
    ("client", "central", {"federation__clients": 20}),
]


def audited(job, unit, trust, more):
    settings = job(unit, trust, **({"privacy__epsilon": 1.5} | more))
    return audit(experiment_from(settings), canaries=200, quiet=True)


@pytest.mark.parametrize(("unit", "trust", "more"), GUARANTEES)
def test_an_honest_run_passes(unit, trust, more, job):
    found = audited(job, unit, trust, more)
    assert found.lower_bound < found.claimed_epsilon <= 1.5 < found.ceiling
    assert found.canaries == 200
    assert "Passed" in str(found)


@pytest.mark.parametrize(("unit", "trust", "more"), GUARANTEES)
def test_a_run_with_almost_no_noise_fails(unit, trust, more, job, monkeypatch):
    for module in (noise, aggregation):
        wrap(monkeypatch, module, "standard_normal", lambda real, *given: real(*given) / 100)
    assert not audited(job, unit, trust, more).passed


def test_a_run_without_clipping_fails(job, monkeypatch):
    monkeypatch.setattr(engine, "clip_factors", lambda norms, _: torch.ones_like(norms))
    more = {"privacy__clip_norm": 0.001, "privacy__epsilon": 1.0}
    assert not audited(job, "record", "local", more).passed


def test_the_command_fails_on_a_tenth_of_the_noise(job, tmp_path, a_tenth_of_the_noise):
    path = tmp_path / "job.toml"
    path.write_text(experiment_toml(experiment_from(job(privacy__epsilon=1.5))))
    ran = CliRunner().invoke(app, ["audit", str(path), "--canaries", "600", "--json"])
    found = json.loads(ran.stdout)
    assert ran.exit_code == 1
    assert not found["passed"]
    assert found["lower_bound"] > found["claimed_epsilon"]


def test_too_few_canaries_are_called_inconclusive(job):
    found = audit(experiment_from(job(privacy__epsilon=8.0)), canaries=20, quiet=True)
    assert "Inconclusive" in str(found)


@pytest.mark.parametrize(
    ("unit", "options", "words"),
    [
        ("none", {}, "no ε is claimed"),
        ("record", {"confidence": float("nan")}, "confidence"),
        ("record", {"canaries": 0}, "canaries"),
    ],
)
def test_what_cannot_be_audited_is_refused(unit, options, words, job):
    with pytest.raises(FedprivError, match=words):
        audit(experiment_from(job(unit, None)), **options)
