"""Every guarantee, tried on neighbouring data sets through `fedpriv.run`."""

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian
from scipy import stats

from tests.audit.checks import (
    check_noise,
    check_nothing_else_differs,
    check_poisson,
    check_sensitivity,
    planned_noise,
)
from tests.audit.recording import record

ADAPTIVE = {"privacy__clipping": "adaptive"}
SAMPLED = {"training__sample_rate": 0.7, "federation__rounds": 5}
EVERY_ROW = {"training__sample_rate": 1.0}

# Each row of the table of guarantees as the defaults run it, then the mechanisms' other paths.
JOBS = {
    "record-local": ("record", "local", {}),
    "record-distributed": ("record", "distributed", {}),
    "record-central": ("record", "central", {}),
    "person-local": ("person", "local", {}),
    "person-distributed": ("person", "distributed", {}),
    "person-central": ("person", "central", {}),
    "client-central": ("client", "central", {}),
    "client-distributed": ("client", "distributed", {}),
    "local-steps-adaptive": (
        "record",
        "local",
        {"tune": "lora", "training__local_steps": 2, **SAMPLED, **ADAPTIVE},
    ),
    "flower-strategy": (
        "record",
        "local",
        {"federation__strategy": "flwr.serverapp.strategy:FedMedian"},
    ),
    "head-then-adapter": ("person", "local", {"tune": "head+lora", **SAMPLED}),
    "masked-head-then-adapter": ("record", "distributed", {"tune": "head+lora", **EVERY_ROW}),
    "shared-layers": ("record", "local", {"model": "albert", "tune": "full", **EVERY_ROW}),
    "tied-embedding": ("person", "central", {"model": "gpt2", "tune": "full", **SAMPLED}),
    "masked-adaptive": ("person", "distributed", {"tune": "lora", **SAMPLED, **ADAPTIVE}),
    "sampled-clients-adaptive": (
        "client",
        "central",
        {"tune": "lora", "federation__clients_per_round": 2, "federation__rounds": 5, **ADAPTIVE},
    ),
}
SIDE_BY_SIDE = ["record-local", "person-central", "client-central", "local-steps-adaptive"]


@pytest.mark.parametrize(
    ("name", "each_reply"), [*((name, True) for name in JOBS), *((n, False) for n in SIDE_BY_SIDE)]
)
def test_one_unit_moves_each_noised_sum_within_the_bound_and_moves_nothing_else(
    name, each_reply, job, tmp_path
):
    unit, trust, more = JOBS[name]
    settings = job(unit, trust, **more)
    first = record(settings, tmp_path, each_reply=each_reply)
    second = record(settings, tmp_path, each_reply=each_reply, replay=first)
    largest = check_sensitivity(first, second)
    assert largest["train"] > 0.95, "the unit never reached the bound, so nothing was tried"
    check_nothing_else_differs(first, second)
    check_noise(first)


@pytest.mark.parametrize(
    ("unit", "trust"), [("record", "local"), ("person", "distributed"), ("person", "central")]
)
def test_a_held_out_unit_moves_only_the_noised_scores(unit, trust, job, tmp_path):
    first = record(job(unit, trust), tmp_path)
    second = record(job(unit, trust), tmp_path, replay=first, held_out=True)
    largest = check_sensitivity(first, second)
    assert largest["scores"] > 0.3
    assert max(largest["train"], largest["statistics"]) < 1e-3
    check_nothing_else_differs(first, second)


@pytest.mark.parametrize(("unit", "trust"), [("record", "local"), ("client", "central")])
def test_the_moves_that_one_unit_made_add_up_to_nearly_the_claimed_epsilon(
    unit, trust, job, tmp_path
):
    """Without sampling, Gaussian steps compose exactly, so this needs no accountant."""
    settings = job(unit, trust, privacy__epsilon=2.0, privacy__clip_norm=0.001)
    first = record(settings, tmp_path)
    second = record(settings, tmp_path, replay=first)
    moves = [
        np.linalg.norm(step.values - other.values) / planned_noise(first, step)
        for step, other in zip(first.steps, second.steps, strict=True)
    ]
    assert 1.7 < get_epsilon_gaussian(1 / np.linalg.norm(moves), 1e-5) <= 2.0


def test_masks_alone_hide_each_reply_and_keep_the_model(job, tmp_path):
    masked = record(job("none", "distributed"), tmp_path)
    unmasked = record(job("none", None), tmp_path)
    sent = b"".join(content["arrays", "values"][128:] for _, content in masked.replies)
    assert stats.chisquare(np.bincount(np.frombuffer(sent, np.uint8))).pvalue > 1e-4
    heads = [run.files["model/classifier/model.safetensors"][1] for run in (masked, unmasked)]
    np.testing.assert_allclose(*(np.frombuffer(head, np.float32) for head in heads), atol=1e-3)


def test_the_rows_that_reach_the_model_are_poisson_draws(job, tmp_path):
    settings = job(federation__clients=1, federation__rounds=1)
    run = record(settings | {"training.sample_rate": 0.25, "training.local_steps": 120}, tmp_path)
    draws = [step.rows for step in run.steps if step.stage == "train"]
    assert len(draws) == 120
    check_poisson(draws, run.plan.facts.train_units, 0.25)


def test_the_clients_of_dp_fedavg_are_poisson_draws(job, tmp_path):
    more = {"federation__clients": 45, "federation__clients_per_round": 15}
    run = record(
        job("client", "central", federation__rounds=60, **more), tmp_path, each_reply=False
    )
    check_poisson([clients for stage, clients, _ in run.sent if stage == "train"], 45, 1 / 3)
