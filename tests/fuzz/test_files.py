"""Settings, keys and ledgers, as damaged or hostile files."""

import hashlib
import json
import tomllib

import pytest
import tomli_w

from fedpriv.deployment.coordinator import Coordinator, ServerSettings
from fedpriv.deployment.link import Link
from fedpriv.deployment.policy import SiteSettings
from fedpriv.deployment.record import site_record
from fedpriv.deployment.site import Site
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import experiment_toml, load_experiment, recipes
from fedpriv.experiment.settings import Experiment
from fedpriv.experiment.validation import dotted_keys
from fedpriv.privacy.plan import plan_with_defaults
from fedpriv.privacy.statement import statement
from fedpriv.vertical.job import Job, load_job
from fedpriv.vertical.keys import credentials_of, make_keys
from fedpriv.vertical.schedule import Schedule
from tests.deployment.processes import Deployment, made_up_rows
from tests.deployment.test_ledger import ask, charge
from tests.fuzz.cases import fuzz, mangled, mutated

VERTICAL_JOB = """address = "localhost:7411"
first = { name = "a", id = "i" }
second = { name = "b", id = "i", label = "y" }"""
SCHEMAS = {"experiment": Experiment, "site": SiteSettings, "server": ServerSettings, "job": Job}


def harmed(path, luck):
    content = path.read_bytes()
    if luck.random() < 0.3 or path.suffix not in (".toml", ".json", ".jsonl", ".ledger"):
        return mangled(content, luck)
    if path.suffix == ".toml":
        tree = mutated(tomllib.loads(content.decode()), luck, list(dotted_keys(SCHEMAS[path.stem])))
        try:
            return tomli_w.dumps(tree).encode(errors="backslashreplace")
        except (TypeError, AttributeError):  # TOML has no null, and only a table at the top.
            return mangled(content, luck)
    if path.suffix == ".ledger":
        body = json.dumps(mutated(json.loads(content.partition(b"\n")[2]), luck)).encode()
        return hashlib.sha256(body).hexdigest().encode() + b"\n" + body
    return json.dumps(mutated(json.loads(content), luck)).encode()


def fuzz_files(paths, read, cases):
    read()

    def read_one(luck):
        path = luck.choice(paths)
        original = path.read_bytes()
        path.write_bytes(harmed(path, luck))
        try:
            read()
        finally:
            path.write_bytes(original)

    fuzz(read_one, cases)


@pytest.fixture
def deployment(tmp_path):
    return Deployment(tmp_path, "model", {"a": made_up_rows(20)})


def test_an_experiment_gives_a_plan_within_its_budget_or_is_refused(tmp_path):
    paths = [
        tmp_path / name / "experiment.toml"
        for name in ("demo", "ag-news-dp-fedavg", "ag-news-lora")
    ]
    for path in paths:
        path.parent.mkdir()
        path.write_bytes(recipes()[path.parent.name].read_bytes())

    def read(luck):
        path = luck.choice(paths).with_name("harmed.toml")
        path.write_bytes(harmed(path.with_name("experiment.toml"), luck))
        experiment = load_experiment(path)
        facts = Facts(sizes={500: experiment.federation.clients or 3}, labels=["a", "b"])
        plan = plan_with_defaults(experiment, facts)
        assert (plan.epsilon or 0) <= (plan.experiment.privacy.epsilon or float("inf"))
        assert statement(plan) and experiment_toml(plan.experiment)

    fuzz(read, 100)


def test_a_sites_folder_is_read_or_refused(deployment):
    folder = deployment.sites["a"].folder
    ask(deployment.sites["a"].ledger)

    def read():
        site = Site(folder)
        site.read_export(strict=False)
        site_record(site).encode()
        site.application()
        site.keyring(["a"])
        site.ledger.check(charge("two"), site.policy.budget._replace(epsilon=6))
        Link(site.federation(), site.node_key())  # It connects only when asked to serve.

    names = (
        "site.toml " * 5
        + "federation.json pins.json events.jsonl node.key mask.key ledgers/a.ledger"
    )
    fuzz_files([folder / name for name in names.split()], read, 200)


def test_a_coordinators_folder_is_read_or_refused(deployment):
    folder = deployment.coordinator.folder

    def read():
        coordinator = Coordinator(folder)
        coordinator.tls()
        coordinator.federation()

    names = "server.toml server.toml sites/a.json sites/a.json authority.pem server.pem server.key"
    fuzz_files([folder / name for name in names.split()], read, 100)


def test_a_vertical_job_is_read_or_refused(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(VERTICAL_JOB)
    certificates = [make_keys(name, tmp_path) for name in "ab"]

    def read():
        job = load_job(path)
        json.dumps(job.settings(), allow_nan=False)
        credentials_of(job, 0)
        Schedule.of(job.training, 500)

    fuzz_files([path] * 6 + certificates, read, 200)
