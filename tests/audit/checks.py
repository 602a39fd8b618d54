"""What must hold of recorded runs. Each check raises AssertionError, naming what does not."""

import itertools
import math

import numpy as np
from scipy import stats

from tests.audit.recording import VICTIM

RARE = 1e-5  # A statistical check fails on a result that is less likely than this.


def planned_bound(recording, step):
    """An adaptive bound moves with noised counts, so it is taken from the step itself."""
    if step.stage != "train":
        return 1.0
    return step.bound if recording.plan.adaptive else recording.plan.experiment.privacy.clip_norm


def planned_noise(recording, step):
    plan = recording.plan
    privacy = plan.experiment.privacy
    std = recording.mechanism(step.stage).noise_multiplier * planned_bound(recording, step)
    if privacy.trust != "distributed":
        return std
    members = plan.clients_per_round if step.stage == "train" else plan.facts.clients
    return std / math.sqrt(members - privacy.colluders)


def check_sensitivity(first, second):
    """Returns each stage's largest move of a noise step's input, as a share of what is allowed."""
    shapes = [[(step.stage, step.values.shape) for step in run.steps] for run in (first, second)]
    assert shapes[0] == shapes[1], "the noise steps depend on the data"
    plan, largest, moved = first.plan, {}, dict.fromkeys(("statistics", "train", "scores"), 0)
    for step, other in zip(first.steps, second.steps, strict=True):
        change, bound = step.values - other.values, planned_bound(first, step)
        if step.stage == "train" and plan.adaptive:
            # The last value is the count. One vote must be to the noise as its multiplier says.
            mechanism = first.mechanism("train")
            vote = bound * mechanism.noise_multiplier / mechanism.count_multiplier
            assert abs(change[-1]) <= vote * 1.001, "one unit moved the count too far"
            change = change[:-1]
        share = float(np.linalg.norm(change)) / bound
        assert share <= 1.001, f"one unit moved a sum by {share:.2f} times the bound"
        largest[step.stage] = max(largest.get(step.stage, 0), share)
        moved[step.stage] += share > 1e-3
    steps = max(schedule.charged[1] for schedule in plan.training.values())
    charged = {"statistics": 1, "train": plan.rounds * steps, "scores": 1}
    assert all(moved[stage] <= charged[stage] for stage in moved), "a release was not charged"
    if plan.experiment.privacy.unit != "client":
        assert not (moved["scores"] and moved["train"]), "one unit is trained on and scored"
    return largest


def check_nothing_else_differs(first, second):
    assert first.sent == second.sent, "the server's messages differ"
    # Under central trust the server is allowed to see what the victim sends.
    trusted = VICTIM if first.plan.experiment.privacy.trust == "central" else None
    replies = [[reply for reply in run.replies if reply[0] != trusted] for run in (first, second)]
    assert replies[0] == replies[1], "the clients' replies differ"
    assert first.files.keys() == second.files.keys()
    for name, content in first.files.items():
        assert content == second.files[name], f"{name} differs"


def check_noise(recording):
    """Of the planned size, Gaussian, on every coordinate, and new each time."""
    normals = []
    for step in recording.steps:
        normal = (step.noised - step.values) / planned_noise(recording, step)
        likely = stats.chi2(len(normal))
        size = min(likely.cdf(normal @ normal), likely.sf(normal @ normal))
        assert size > RARE / len(recording.steps), f"the noise is {normal.std():.2f} of the plan's"
        assert np.count_nonzero(normal) > 0.99 * len(normal) - 1, "some values get no noise"
        normals.append(normal)
    for one, other in itertools.combinations(normals, 2):
        count = min(len(one), len(other))
        overlap = one[:count] @ other[:count] / np.linalg.norm(one[:count])
        assert abs(overlap) < 6, "two steps share their noise"
    assert stats.kstest(np.concatenate(normals), "norm").pvalue > RARE, "the noise is not Gaussian"


def check_poisson(draws, units, rate):
    """Every unit must be in every draw with chance `rate`, whatever the other units and draws."""
    drawn = np.zeros((len(draws), units))
    for row, draw in zip(drawn, draws, strict=True):
        assert len(set(draw)) == len(draw), "a unit is in one draw twice"
        row[list(draw)] = 1
    assert stats.binomtest(int(drawn.sum()), drawn.size, rate).pvalue > RARE, "the rate is off"
    coins = (drawn - rate) / math.sqrt(rate * (1 - rate))
    for axis, what in ((1, "the sizes of the draws"), (0, "the numbers of times a unit is drawn")):
        sums = coins.sum(axis) / math.sqrt(coins.shape[axis])
        likely = stats.chi2(len(sums))
        assert RARE < likely.cdf(sums @ sums) < 1 - RARE, f"{what} are not those of Poisson draws"
    for earlier, later in ((coins[:-1], coins[1:]), (coins[:, :-1], coins[:, 1:])):
        assert abs((earlier * later).sum()) < 5 * math.sqrt(earlier.size), "draws are correlated"
