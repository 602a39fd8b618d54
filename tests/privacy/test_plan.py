import math

import dp_accounting as dp
import pytest

from fedpriv.errors import FedprivError
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import experiment_from, load_experiment
from fedpriv.privacy.plan import plan_with_defaults
from fedpriv.privacy.statement import privacy_fields, shown_epsilon, statement

CLIENT = {"privacy.unit": "client", "privacy.trust": "central"}


def planned(sizes, tests=(), **settings):
    dotted = {key.replace("__", "."): value for key, value in settings.items()}
    experiment = experiment_from({"data.source": "rows.csv"} | dotted)
    return plan_with_defaults(experiment, Facts.of(sizes, tests, ["a", "b"]))


def by_the_library(plan, units, extra=()):
    """What actually runs at one client, given to dp_accounting as events."""
    schedule = plan.schedule(units)
    run, accountant = schedule.mechanism, dp.pld.PLDAccountant(value_discretization_interval=5e-4)
    noise = (run.noise_multiplier**-2 + (run.count_multiplier or math.inf) ** -2) ** -0.5
    step = dp.PoissonSampledDpEvent(run.sample_rate, dp.GaussianDpEvent(noise))
    accountant.compose(step, schedule.steps * plan.rounds)
    for release in filter(None, (plan.statistics, *extra)):
        accountant.compose(dp.GaussianDpEvent(release.noise_multiplier))
    return accountant.get_epsilon(plan.experiment.privacy.delta)


def test_ten_clients_with_their_own_rows_spend_the_budget_once():
    plan = planned([900] * 10, [100] * 10, privacy__epsilon=3)
    assert 2.98 <= plan.epsilon <= 3
    assert by_the_library(plan, 900) == pytest.approx(3, abs=0.02)
    assert dp.get_epsilon_gaussian(plan.scores.noise_multiplier, 1e-5) == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize("trust", ["local", "central", "distributed"])
def test_no_client_exceeds_the_budget_whatever_its_size(trust):
    sizes = [7, 33, 64, 1000]
    plan = planned(
        sizes, training__batch_size=32, privacy__trust=trust, privacy__clipping="adaptive"
    )
    spent = [by_the_library(plan, units) for units in sizes]
    assert 2.98 <= max(spent) <= 3.003
    assert plan.schedule(7).mechanism.sample_rate == 1
    if trust != "local":
        assert (
            len({schedule.mechanism.noise_multiplier for schedule in plan.training.values()}) == 1
        )


def test_clients_that_are_calibrated_together_are_covered():
    sizes = list(range(40, 120, 2))
    plan = planned(sizes, training__batch_size=16, training__local_epochs=1, federation__rounds=3)
    assert len({schedule.charged for schedule in plan.training.values()}) < len(sizes)
    assert all(2.5 < by_the_library(plan, units) <= 3.003 for units in sizes[::7])


def test_scores_on_a_protected_client_share_its_budget():
    plan = planned([5] * 500, [1] * 500, federation__clients_per_round=50, **CLIENT)
    assert by_the_library(plan, 1, [plan.scores]) == pytest.approx(3, abs=0.02)
    assert plan.epsilon_after(plan.rounds - 1) < plan.epsilon <= 3


def test_a_protected_clients_number_of_rows_is_not_in_the_plan():
    assert planned([5, 9, 70], [1, 1, 9], **CLIENT) == planned([1, 2, 3], [0, 0, 0], **CLIENT)


def test_choosing_clients_earns_nothing_against_the_server():
    few, everyone = {"federation.clients_per_round": 10}, {"federation.clients_per_round": 100}
    for unit in ({"federation.rounds": 9}, CLIENT | {"privacy.trust": "distributed"}):
        unit = unit | {"privacy.noise_multiplier": 9.0, "privacy.statistics_share": 0.0}
        one, other = (planned([50] * 100, **unit, **asked) for asked in (few, everyone))
        assert one.epsilon == other.epsilon
    central = planned([50] * 100, **CLIENT, **few)
    assert central.client_epsilon(1, credit_sampling=False) > 5 * central.epsilon


def test_the_gpt2_recipe_follows_the_reference_curve():
    plan = plan_with_defaults(load_experiment("ag-news-gpt2"), Facts.of([500]))
    curve = [plan.epsilon_after(steps) for steps in (1, 5, 10, 15, 20)]
    assert curve == pytest.approx([6.036, 7.603, 8.258, 8.664, 8.977], abs=1e-3)


def test_a_long_runs_curve_never_understates():
    plan = planned([900], federation__rounds=1000, training__sample_rate=0.01)
    shorter = {"privacy.noise_multiplier": plan.schedule(900).mechanism.noise_multiplier}
    exact = planned(
        [900],
        federation__rounds=333,
        training__sample_rate=0.01,
        privacy__statistics_share=0,
        **shorter,
    )
    assert exact.epsilon <= plan.epsilon_after(333) < plan.epsilon


def test_the_count_takes_a_small_share_by_default():
    fixed, adaptive = (planned([1000], privacy__clipping=kind) for kind in ("fixed", "adaptive"))
    noises = [plan.schedule(1000).mechanism.noise_multiplier for plan in (fixed, adaptive)]
    assert 1 < noises[1] / noises[0] < 1.04


def test_delta_shrinks_with_the_units_and_may_not_reach_their_inverse():
    assert planned([100]).experiment.privacy.delta == 1e-5
    assert planned([10**6]).experiment.privacy.delta == pytest.approx(1e-7)
    with pytest.raises(FedprivError, match=r"privacy\.delta"):
        planned([50, 50], privacy__delta=0.01)


def test_a_run_without_privacy_claims_nothing():
    plan = planned([10], privacy__unit="none")
    assert privacy_fields(plan)["epsilon"] is None
    assert "NOT private" in statement(plan)[0]


def test_a_study_says_that_it_protects_nobody():
    study, real = planned([100], data__public=True), planned([100])
    assert "NOT protected" in statement(study)[0] and not privacy_fields(study)["protected"]
    assert "NOT" not in statement(real)[0] and privacy_fields(real)["protected"]


def test_a_printed_epsilon_is_rounded_up():
    assert [shown_epsilon(e) for e in (2.9969, 8.9711, 0.050001, 3.0)] == [
        "3",
        "8.98",
        "0.0501",
        "3",
    ]


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        (
            [500],
            {"training__local_steps": 10**9, "training__sample_rate": 0.5},
            "limit is 1,000,000",
        ),
        ([500], {"training__local_epochs": 1, "training__sample_rate": 1e-9}, "limit is 1,000,000"),
        (range(100, 200), {"training__batch_size": 8, "training__max_batch_size": 30}, "32 sizes"),
    ],
)
def test_a_plan_that_would_take_too_long_to_account_is_refused(sizes, settings, message):
    with pytest.raises(FedprivError, match=message):
        planned(sizes, **settings)
