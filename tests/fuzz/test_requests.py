"""Messages from a server, as a site's guard reads them."""

import json

from flwr.app import Array, Error, Message, MetricRecord

from fedpriv.deployment import messages
from fedpriv.deployment.guard import Guard
from fedpriv.deployment.models import weights_digest
from fedpriv.deployment.policy import RULES
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Experiment
from fedpriv.experiment.validation import dotted_keys
from fedpriv.flower.internals import act_as_server, to_bytes
from fedpriv.training import loop
from fedpriv.training.tasks import load_task
from tests.deployment.processes import Deployment
from tests.deployment.test_guard import MASKED, ROWS, Server
from tests.fuzz.cases import NUMBERS, fuzz, mangled, mutated, odd, over_the_wire

SETTINGS = list(dotted_keys(Experiment))
KEYS = {
    "experiment": SETTINGS,
    "job": [*(f"experiment.{key}" for key in SETTINGS), *["facts.sizes", "facts.test_units"] * 4],
    "request": ["stage", "attempt", "clip_norm", "statistics.noise_std", "statistics.mean"],
}
JOBS = [
    {"model.tune": "head+lora"},
    {},
    MASKED,
    {"privacy.trust": "central"},
    {"training.local_steps": 2, "training.sample_rate": 0.3},
]
REFUSALS = {to_bytes(Error(messages.REFUSED, rule)) for rule in RULES}


def first_arrays(job, folder):
    model = job.experiment.model.model_copy(update={"name": folder})
    return load_task(model, job.facts.labels, seed=0).initial_parameters()


def request(server, jobs, digest, luck):
    job, arrays = luck.choice(jobs)
    job = job.model_copy(update={"run": luck.randbytes(16).hex()})
    kind = luck.choice([messages.OPEN, messages.OFFER, messages.FINAL, *["train"] * 4])
    stage, attempt = luck.choice([("statistics", 1), ("train", 1), ("scores", 8)])
    content = server.content(job, arrays, stage=stage, attempt=attempt, members=[0, 1, 2])
    if kind == messages.OPEN:
        content = messages.opening(job.experiment)
    elif kind == messages.OFFER:
        content = messages.offer(job, digest)
    elif kind == messages.FINAL:
        server.send(content)  # A site keeps the model of a run that it was in.
        content["metrics"] = MetricRecord(
            {ascii(odd(luck)).strip("'"): float(luck.choice(NUMBERS))}
        )

    record, choice = content["fedpriv"], luck.random()
    key = luck.choice([key for key in (*KEYS, "job") if key in record])
    if choice < 0.8:
        record[key] = json.dumps(mutated(json.loads(record[key]), luck, KEYS[key]))
    elif choice < 0.9 and "arrays" in content:
        name, values = next(iter(arrays.items()))
        array = Array(values + float(luck.choice(NUMBERS[:-3])))
        array.data = mangled(array.data, luck) if luck.random() < 0.5 else array.data
        content["arrays"][name] = array
    else:
        content = over_the_wire(content, luck)
    return content, kind


def test_a_request_is_answered_within_the_policy_or_gets_a_plain_no(
    tmp_path, tiny_bert, monkeypatch
):
    act_as_server()
    policy = {
        "trust": ["local", "distributed", "central"],
        "total_epsilon": 1e6,
        "total_delta": 0.9,
    }
    deployment = Deployment(tmp_path, tiny_bert, ROWS, **policy)
    site, server = deployment.sites["a"], Server(deployment)
    guard, digest = Guard(site), weights_digest(tiny_bert)
    jobs = [(job, first_arrays(job, tiny_bert)) for job in map(server.job, JOBS)]
    server.send = lambda content, kind="train": guard.answer(Message(content, 2, kind))

    failures, empty_ledger, steps = [], site.ledger.path.read_bytes(), loop._step_count
    monkeypatch.setattr(guard, "_failed", lambda error: failures.append(error) or b"")
    # A job may fairly ask for hours of training.
    monkeypatch.setattr(loop, "_step_count", lambda *arguments: min(steps(*arguments), 2))

    def read(luck):
        failures.clear()
        site.ledger.path.write_bytes(empty_ledger)
        (site.folder / "a.ledger-copy").unlink(missing_ok=True)
        reply = server.send(*request(server, jobs, digest, luck))
        assert site.ledger.spent("record") <= (3, 1e-5)
        if failures:
            raise failures[0]
        if reply in REFUSALS:
            raise FedprivError

    fuzz(read, 80)
