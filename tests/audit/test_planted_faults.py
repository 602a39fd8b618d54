"""The checks have teeth: each fault, planted in the real code, is caught, and for its reason."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedpriv.privacy import aggregation, noise
from fedpriv.privacy.clipping import Clipped
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.randomness import Randomness
from fedpriv.training import loop
from fedpriv.training.gradients import engine
from fedpriv.training.gradients.factors import Factors, squared_norms
from fedpriv.training.gradients.sums import Held, row_squares
from tests.audit.checks import (
    check_noise,
    check_nothing_else_differs,
    check_poisson,
    check_sensitivity,
)
from tests.audit.recording import record, wrap

TRUSTS = ["local", "central", "distributed"]


def neighbours(settings, scratch):
    first = record(settings, scratch)
    return first, record(settings, scratch, replay=first)


def plant_in_the_sampler_of_noise(monkeypatch, faulty):
    for module in (noise, aggregation):
        wrap(monkeypatch, module, "standard_normal", faulty)


@pytest.mark.parametrize("trust", TRUSTS)
def test_a_tenth_of_the_noise_is_caught(trust, job, tmp_path, monkeypatch):
    plant_in_the_sampler_of_noise(monkeypatch, lambda real, *arguments: real(*arguments) / 10)
    with pytest.raises(AssertionError, match=r"the noise is 0\.\d\d of the plan's"):
        check_noise(record(job("record", trust), tmp_path))


@pytest.mark.parametrize("trust", TRUSTS)
def test_the_same_noise_twice_is_caught(trust, job, tmp_path, monkeypatch):
    calls = itertools.count()
    plant_in_the_sampler_of_noise(
        monkeypatch, lambda real, count, _: real(count, Randomness.seeded(next(calls) // 2))
    )
    with pytest.raises(AssertionError, match="two steps share their noise"):
        check_noise(record(job("record", trust), tmp_path))


def test_no_clipping_of_rows_is_caught(job, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "clip_factors", lambda norms, _: torch.ones_like(norms))
    with pytest.raises(AssertionError, match="times the bound"):
        check_sensitivity(*neighbours(job("record", "local"), tmp_path))


def test_no_clipping_of_clients_is_caught(job, tmp_path, monkeypatch):
    monkeypatch.setattr(
        aggregation, "clip_and_sum", lambda rows, bound: Clipped(rows.sum(0), bound)
    )
    with pytest.raises(AssertionError, match="times the bound"):
        check_sensitivity(*neighbours(job("client", "central"), tmp_path))


def test_clipping_after_averaging_is_caught(job, tmp_path, monkeypatch):
    def clip_the_mean(real, cohort, values, count):
        clipped = []
        for member, whole in zip(cohort.members, real(cohort, values, count), strict=False):
            mean_norm = float(whole.total.norm()) / member.dpsgd.mechanism.expected_size
            clipped.append(replace(whole, total=whole.total * min(1, whole.clip_norm / mean_norm)))
        return clipped

    monkeypatch.setattr(engine, "clip_factors", lambda norms, _: torch.ones_like(norms))
    wrap(monkeypatch, loop._Cohort, "clipped", clip_the_mean)
    with pytest.raises(AssertionError, match="times the bound"):
        check_sensitivity(*neighbours(job(privacy__clip_norm=0.01), tmp_path))


def test_shuffled_batches_are_caught(job, tmp_path, monkeypatch):
    waiting = []

    def next_batch(dpsgd, randomness):
        if not waiting:
            waiting.extend(np.array_split(randomness.permutation(dpsgd.mechanism.units), 4))
        return waiting.pop()

    monkeypatch.setattr(DPSGD, "draw", next_batch)
    settings = job(federation__clients=1, federation__rounds=1)
    run = record(settings | {"training.sample_rate": 0.25, "training.local_steps": 120}, tmp_path)
    draws = [step.rows for step in run.steps if step.stage == "train"]
    with pytest.raises(AssertionError, match="not those of Poisson draws"):
        check_poisson(draws, run.plan.facts.train_units, 0.25)


def test_a_tied_weights_uses_clipped_apart_are_caught(job, tmp_path, monkeypatch):
    def add(real, held, name, use):
        squares = squared_norms([use]) if isinstance(use, Factors) else row_squares(use)
        held.squares_apart = getattr(held, "squares_apart", 0) + squares
        real(held, name, use)

    wrap(monkeypatch, Held, "add", add)
    monkeypatch.setattr(Held, "norms", lambda held, _: held.squares_apart.sqrt())
    settings = job(model="albert", tune="full", training__sample_rate=1.0)
    with pytest.raises(AssertionError, match="times the bound"):
        check_sensitivity(*neighbours(settings, tmp_path))


def test_a_gradients_norm_hidden_in_a_reply_is_caught(job, tmp_path, monkeypatch):
    def with_a_norm(real, dpsgd, clipped, randomness):
        mean = real(dpsgd, clipped, randomness)
        return replace(mean, variance=mean.variance * (1 + 1e-6 * float(clipped.total.norm())))

    wrap(monkeypatch, DPSGD, "release", with_a_norm)
    first, second = neighbours(job(), tmp_path)
    check_sensitivity(first, second)
    with pytest.raises(AssertionError, match="replies differ"):
        check_nothing_else_differs(first, second)
