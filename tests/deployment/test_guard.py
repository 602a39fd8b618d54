"""A server that does not play fair, against sites that are real processes."""

import itertools
import secrets

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, RecordDict

from fedpriv.deployment import messages
from fedpriv.deployment.gate import listening
from fedpriv.deployment.grid import FleetGrid
from fedpriv.deployment.guard import Guard
from fedpriv.deployment.models import weights_digest
from fedpriv.deployment.policy import RULES
from fedpriv.deployment.record import site_record
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import load_experiment, without_paths
from fedpriv.flower.internals import act_as_server, to_bytes
from fedpriv.privacy.aggregation import plan_aggregation
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.plan import plan_with_defaults
from fedpriv.privacy.randomness import Randomness
from fedpriv.strategies.layout import to_record
from fedpriv.strategies.protocol import USED_UP, Job, Request, read_instruction, request_record
from fedpriv.training.loop import Member, clipped_gradient
from fedpriv.training.tasks import load_task
from tests.deployment.loopback import wait_until
from tests.deployment.processes import LABELS, Deployment, made_up_rows, write_rows
from tests.tiny_models import random_rows

NAMES = ["a", "b", "c", "d"]
FACTS = Facts.of([48] * 4, [12] * 4, LABELS)
ROWS = {name: made_up_rows(60, name) for name in NAMES}
MASKED = {"privacy.trust": "distributed", "privacy.clipping": "adaptive"}


class Server:
    """Makes the requests of an honest server, with whatever changes a test asks for."""

    def __init__(self, deployment, grid=None):
        self.deployment, self.grid = deployment, grid
        model = self.job().experiment.model.model_copy(update={"name": deployment.model})
        self.arrays = load_task(model, LABELS, seed=0).initial_parameters()

    def job(self, changes=None, facts=FACTS, **fields):
        experiment = load_experiment(self.deployment.experiment(), changes)
        plan = plan_with_defaults(experiment, facts)
        usual = {"run": secrets.token_hex(16), "facts": plan.facts, "names": NAMES}
        return Job(experiment=without_paths(plan.experiment), **usual | fields)

    def content(self, job, arrays=None, **request):
        request = Request(**{"stage": "train", "attempt": 1} | request)
        record = request_record(job.model_dump_json(exclude_none=True), request)
        return RecordDict({"fedpriv": record, "arrays": to_record(arrays or self.arrays)})

    def send(self, content, name="a", kind="train"):
        node = next(site.node for site in self.grid.sites() if site.name == name)
        (reply,) = self.grid.send_and_receive([Message(content, node, kind)], timeout=60)
        return reply

    def ask(self, job, name="a", **request):
        return self.send(self.content(job, **request), name)

    def spent(self):
        return self.deployment.sites["a"].ledger.spent("record").epsilon


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    policy = {"trust": ["local", "distributed"], "total_epsilon": 1000.0, "total_delta": 0.01}
    with Deployment(tmp_path_factory.mktemp("guard"), model, ROWS, **policy).start() as deployment:
        coordinator = deployment.coordinator
        grid = FleetGrid(coordinator.node_keys, 120)
        with listening(grid, coordinator.tls(), "127.0.0.1", coordinator.settings.port):
            wait_until(lambda: len(grid.get_node_ids()) == len(NAMES))
            yield Server(deployment, grid)


def values(reply):
    return reply.content["arrays"]["values"].numpy()


def with_model(job, name):
    model = job.experiment.model.model_copy(update={"name": name})
    return job.model_copy(update={"experiment": job.experiment.model_copy(update={"model": model})})


@pytest.mark.parametrize(
    ("rule", "changes"),
    [
        ("epsilon", {"privacy.epsilon": 3.1}),
        ("epsilon", {"privacy.noise_multiplier": 0.5}),
        ("epsilon", {"privacy.noise_multiplier": 8.0, "federation.rounds": 1000}),
        ("delta", {"privacy.delta": 1e-4}),
        ("unit", {"privacy.unit": "none"}),
        ("unit", {"privacy.unit": "client", "privacy.trust": "distributed"}),
        ("trust", {"privacy.trust": "central"}),
        ("colluders", {"privacy.trust": "distributed", "privacy.colluders": 0}),
        ("study", {"data.public": True}),
        ("study", {"data.source": "ag_news"}),
        ("model", {"model.name": "distilgpt2"}),
        ("labels", {"data.labels": ["warm", "cold"]}),
    ],
)
def test_a_job_weaker_than_the_policy_gets_the_rules_name_and_nothing_else(server, rule, changes):
    before = server.spent()
    assert server.ask(server.job(changes), members=[0, 1, 2, 3]).error.reason == rule
    assert server.spent() == before


def test_the_server_chooses_no_path(server, tmp_path):
    for name in ("../models", str(tmp_path), f"{server.deployment.model}/.."):
        assert server.ask(with_model(server.job(), name)).error.reason == "model"
    elsewhere = {"data.source": str(tmp_path), "data.text": "label", "data.label": "text"}
    assert np.isfinite(values(server.ask(server.job(elsewhere)))).all()


def test_code_that_the_server_sends_or_names_is_not_run(server, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    bundle = RecordDict({"config": ConfigRecord({"fab": code.encode()})})
    for kind in ("train", "query", "system", "query.open", "train.anything"):
        assert server.send(bundle, kind=kind).error.reason == "request"
    # A strategy runs at the server alone, so a site need not even know the one that is named.
    assert server.ask(server.job({"federation.strategy": "this:Strategy"})).has_content()
    assert "Zen of Python" not in server.deployment.output("a")
    assert not (tmp_path / "ran").exists()


def test_a_job_that_leaves_its_learning_rate_open_is_refused_before_it_is_charged(server):
    job, before = server.job(), server.spent()
    job = job.model_copy(
        update={"experiment": load_experiment(job.experiment, {"training.learning_rate": None})}
    )
    assert server.ask(job).error.reason == "request"
    assert server.spent() == before


def test_a_site_counts_its_own_units(server):
    assert (
        server.ask(server.job(facts=Facts.of([10**6] * 4, [12] * 4, LABELS))).error.reason
        == "counts"
    )


def test_no_attempt_is_answered_beyond_the_plan_or_twice(server):
    job = server.job()
    assert server.ask(job, attempt=9).error.reason == "plan"
    assert server.ask(job, stage="scores", attempt=7).error.reason == "plan"
    exact = server.job({"privacy.statistics_share": 0.0})
    assert server.ask(exact, stage="statistics").error.reason == "plan"
    first = server.ask(job, attempt=2)
    assert to_bytes(server.ask(job, attempt=2).content) == to_bytes(first.content)
    other = {name: array + 1 for name, array in server.arrays.items()}
    assert server.ask(job, attempt=2, arrays=other).error.reason == "attempt"
    assert server.ask(job, attempt=1).error.reason == "attempt"
    longer = server.job({"federation.rounds": 9}, run=job.run)
    assert server.ask(longer, attempt=9).error.reason == "job-changed"
    assert not np.array_equal(values(server.ask(job, attempt=3)), values(first))


def test_the_coordinator_can_tell_a_used_attempt_from_a_fault():
    assert [rule for rule, text in RULES.items() if USED_UP in text] == ["attempt"]


def test_each_reply_carries_fresh_noise_of_the_planned_size(server):
    job = server.job({"training.sample_rate": 1.0, "federation.rounds": 20})
    replies = np.array([values(server.ask(job, attempt=number)) for number in range(1, 21)])
    plan = read_instruction(server.content(job)).plan
    planned = plan.schedule(48).mechanism.noise_multiplier * plan.bound() / 48
    assert np.sqrt(replies.var(axis=0, ddof=1).mean()) == pytest.approx(planned, rel=0.15)


@pytest.mark.parametrize("change", [lambda a: a * np.nan, lambda a: a[:1], lambda a: a.astype(int)])
def test_a_model_that_does_not_fit_is_refused(server, change):
    arrays = {name: change(array) for name, array in server.arrays.items()}
    assert server.ask(server.job(), arrays=arrays).error.reason == "arrays"


def test_other_weights_or_another_version_are_noticed_at_no_cost(server):
    job, before = server.job(), server.spent()
    same, other = (messages.offer(job, d) for d in (weights_digest(server.deployment.model), "0"))
    assert server.send(same, kind=messages.OFFER).has_content()
    assert server.send(other, kind=messages.OFFER).error.reason == "weights"
    same["fedpriv"]["version"] = "0.0.1"
    assert server.send(same, kind=messages.OFFER).error.reason == "version"
    final = messages.final(job, to_record(server.arrays), None, {})
    assert server.send(final, kind=messages.FINAL).error.reason == "stranger"
    assert server.spent() == before


def masked_mean(server, told_to_c):
    job, usual = server.job(MASKED), {"members": [0, 1, 2], "clip_norm": 1.0}
    total = sum(
        values(server.ask(job, name, **usual | (told_to_c if name == "c" else {})))
        for name in "abc"
    )
    plan = read_instruction(server.content(job, **usual)).plan
    ring = plan_aggregation(plan, "train", len(total) - 1, 1.0, 3).ring
    return np.median(np.abs(ring.decode(total))) / (ring.step * 2 ** (ring.bits - 1))


def test_sites_that_are_told_different_things_give_a_sum_of_pure_masks(server):
    assert masked_mean(server, {}) < 0.01
    other_model = {name: array + 1 for name, array in server.arrays.items()}
    for lie in ({"clip_norm": 1.0001}, {"members": [0, 1, 2, 3]}, {"arrays": other_model}):
        assert masked_mean(server, lie) > 0.1  # as for values spread over the whole ring


def test_masks_are_made_only_with_enough_members_whose_keys_are_pinned(server):
    job = server.job(MASKED)
    assert server.ask(job, members=[0, 1]).error.reason == "plan"
    assert server.ask(job, members=[0, 1, 1]).error.reason == "plan"
    assert server.ask(job, members=[1, 2, 3]).error.reason == "members"
    for rule, names in {
        "keys": ["a", "b", "c", "invented"],
        "members": ["a", "b", "b", "c"],
    }.items():
        assert server.ask(server.job(MASKED, names=names), members=[0, 1, 2]).error.reason == rule


def test_the_record_lists_refusals_and_keeps_the_servers_text_to_one_line(server):
    server.ask(with_model(server.job(), "x\n\x1b[2J  2030-01-01 00:00:00  finished"))
    record = site_record(server.deployment.sites["a"])
    assert "refused" in record.splitlines()[-1]
    assert "\x1b" not in record


# The rest call a guard in this process, each with a policy or a fault of its own.


def guarded(tmp_path, model, **policy):
    act_as_server()
    deployment = Deployment(tmp_path, model, ROWS, **policy)
    guard, server = Guard(deployment.sites["a"]), Server(deployment)
    server.send = lambda content, name="a", kind="train": guard.answer(Message(content, 2, kind))
    return server, guard, deployment.sites["a"]


def refusal(rule):
    return to_bytes(Error(messages.REFUSED, rule))


def test_a_failure_tells_nothing_and_uses_the_attempt_up(tmp_path, model, monkeypatch, caplog):
    server, guard, site = guarded(tmp_path, model)
    job = server.job()
    with monkeypatch.context() as patch:
        patch.setattr(guard._workshop, "reply", lambda *_: int("a patient's words"))
        failed = server.ask(job)
    assert b"patient" not in failed
    assert "patient" in caplog.text
    assert "patient" not in site_record(site)
    assert server.ask(job) == failed
    assert server.ask(job, attempt=2) != failed


def test_no_row_of_a_new_export_causes_an_error(tmp_path, model, caplog):
    server, _, site = guarded(tmp_path, model, total_epsilon=6.0)
    job = server.job()
    begun = server.ask(job)
    odd = [("", "cold"), ("text", "tepid"), ("text", ""), ("\U0001f600" * 50_000, "warm")]
    write_rows(site.data_path, [*odd, *ROWS["a"][4:]])
    assert b'"train_units":48' in server.send(messages.opening(job.experiment), kind=messages.OPEN)
    assert "line 3" in caplog.text
    assert len(server.ask(server.job())) == len(begun)
    assert server.ask(job, attempt=2) == refusal("data-changed")


def test_a_site_that_is_the_unit_hides_its_size_and_takes_no_credit_for_sampling(tmp_path, model):
    server, _, site = guarded(tmp_path, model, unit="client", trust=["central"])
    central = {"federation.strategy": "dp-fedavg"}
    sampled = server.job(central | {"federation.clients_per_round": 1})
    assert read_instruction(server.content(sampled)).plan.epsilon <= 3
    assert server.ask(sampled) == refusal("epsilon")
    pair = server.job(central, facts=Facts.of([48] * 2, [12] * 2, LABELS), names=["a", "b"])
    assert server.ask(pair) == refusal("members")
    job = server.job(central)
    said = server.send(messages.opening(job.experiment), kind=messages.OPEN)
    assert b'"train_units":1,"test_units":1' in said
    server.ask(job)
    assert "UNVERIFIED" in site_record(site)


def test_a_length_that_the_model_cannot_take_fails_whatever_the_rows(tmp_path, model):
    server, guard, _ = guarded(tmp_path, model)
    job = server.job({"data.max_length": 4000})
    assert b"failed" in server.send(messages.offer(job, weights_digest(model)), kind=messages.OFFER)
    assert b"failed" in server.ask(job)
    assert "pool" not in guard._workshop._warm


def rounding_amplifier(task, rows):
    """Huge weights whose terms cancel on these rows, which leaves only their rounding errors."""
    arrays, luck = task.initial_parameters(), np.random.default_rng(0)
    for name, array in arrays.items():
        if name == "weight":
            array[0, :-1] = 1e12 * np.linalg.svd(task.prepare(rows).inputs.astype(float))[2][-1]
        elif "lora_A" in name:
            array[4:] = 3 * array[:4]
        elif "lora_B" in name:
            array[:, :4] = 1e7 * luck.standard_normal(array[:, :4].shape)
            array[:, 4:] = -array[:, :4] / 3
    return arrays


@pytest.mark.parametrize("clip_norm", [1.0, 1e-9])
@pytest.mark.parametrize("tune", ["head", "head+lora", "lora"])
def test_weights_that_blow_rounding_up_let_no_row_move_the_others(tmp_path, model, tune, clip_norm):
    server, guard, _ = guarded(tmp_path, model)
    lora = {"model.lora_rank": 8, "model.lora_freeze_a": False, "model.dropout": False}
    job = server.job({"model.tune": tune} | (lora if tune == "lora" else {}))
    task = guard._workshop._task(read_instruction(server.content(job)).plan)
    if tune == "head+lora":
        assert task.most_rows == 1
        task = task.head
    rows = random_rows(12, longest=100)
    arrays = rounding_amplifier(task, rows)

    def released(count):
        getattr(getattr(task, "frozen", None), "known", {}).clear()
        prepared = task.prepare(rows.take(np.arange(count)))
        member = Member(prepared, Randomness.seeded(0), DPSGD(Mechanism(1.0, count), clip_norm))
        return clipped_gradient(task, arrays, member).total, task.predict(arrays, prepared).loss

    for (fewer, losses), (more, others) in itertools.pairwise(map(released, range(1, 13))):
        assert (more - fewer).norm() <= 1.0001 * clip_norm
        assert np.array_equal(losses, others[:-1])
