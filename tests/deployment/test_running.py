"""Whole runs, with each site a real process."""

import os
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from flwr.app import Array, ConfigRecord, RecordDict

import fedpriv
from fedpriv.deployment.guard import Guard
from fedpriv.deployment.link import Link
from fedpriv.deployment.record import site_record
from fedpriv.deployment.running import RunGrid
from fedpriv.errors import FedprivError
from fedpriv.experiment.files import experiment_toml
from fedpriv.flower.internals import to_bytes
from fedpriv.runs.checkpoint import has_checkpoint, load_checkpoint
from fedpriv.strategies.protocol import read_instruction
from tests.deployment.loopback import Proxy, wait_until
from tests.deployment.processes import NAMES, Deployment, made_up_rows, write_rows
from tests.tiny_models import save_tiny

SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
TOPICS = ["World", "Sports", "Business", "Sci/Tech"]
ROWS = {name: made_up_rows(60, name) for name in NAMES}


@pytest.fixture(scope="module")
def news():
    path = Path(os.environ.get("FEDPRIV_DATA", ""), "ag_news", "train.parquet")
    if not path.is_file():
        pytest.skip("FEDPRIV_DATA does not name a folder that holds ag_news")
    table = pyarrow.parquet.read_table(path).to_pylist()
    order = np.random.default_rng(0).permutation(len(table))[:4000]
    return [(table[row]["text"], TOPICS[table[row]["label"]]) for row in order]


@pytest.fixture
def watch(monkeypatch):
    """As each reply arrives, checks that its site has booked it. Collects the replies' bytes."""

    def watch(deployment):
        sent, settle = defaultdict(set), RunGrid.settle

        def checked(grid, site, instruction_id, otherwise):
            asked = site.asked[0] if site.asked else None
            settle(grid, site, instruction_id, otherwise)
            reply = grid._replies.get(instruction_id)
            if reply and reply.has_content() and reply.content.array_records:
                told = read_instruction(asked.content)
                (entry,) = deployment.sites[site.name].ledger.entries()
                booked = entry.answers[told.request.stage].attempt >= told.request.attempt
                paid = entry.charge.epsilon >= told.plan.epsilon
                key = site.name, told.request.stage, told.request.attempt
                sent[key].add(to_bytes(reply.content) if booked and paid else None)

        def locked(grid, *arguments):
            with grid._changed:
                checked(grid, *arguments)

        monkeypatch.setattr(RunGrid, "settle", locked)
        return sent

    return watch


def booked_once_each(sent):
    return all(len(replies) == 1 and None not in replies for replies in sent.values())


def simulated(experiment, out):
    return fedpriv.run(experiment, {"runtime.workers": 0}, out=out, quiet=True)


def test_sites_reach_the_simulations_accuracy_and_retrain_until_the_budget_is_spent(tmp_path, news):
    rows = {name: news[800 * n : 800 * n + 800] for n, name in enumerate(NAMES)}
    write_rows(tmp_path / "test.csv", news[3000:])
    policy = {"trust": ["local", "distributed"], "total_epsilon": 6.5}
    with Deployment(tmp_path, SMALL_BERT, rows, TOPICS, **policy).start() as deployment:
        changes = {"data__public_test": str(tmp_path / "test.csv"), "federation__rounds": 20}
        experiment = deployment.experiment(**changes)
        expected, first = simulated(experiment, tmp_path / "simulated"), deployment.run(experiment)
        assert first.privacy == expected.privacy
        assert first.metrics["accuracy"] > max(expected.metrics["accuracy"] - 0.04, 0.7)
        assert {p.name for p in first.folder.iterdir()} == {
            p.name for p in expected.folder.iterdir()
        }

        site = deployment.sites["a"]
        (kept,) = (site.folder / "runs").iterdir()
        assert "ε = 3" in (kept / "statement.txt").read_text()
        texts = [text for text, _ in news[3000:3020]]
        ours, theirs = (fedpriv.TrainedModel(f).predict(texts) for f in (kept, first.folder))
        assert ours == [pytest.approx(record, abs=1e-5) for record in theirs]

        # A new export, a restarted site and a new certificate change nothing in the ledger.
        write_rows(site.data_path, [*rows["a"], *news[2400:2600]])
        deployment.kill("b")
        deployment.start("b")
        deployment.coordinator.renew()
        masked = deployment.experiment(**changes, privacy__trust="distributed")
        second = deployment.run(masked, "second")
        assert load_checkpoint(second.folder).facts.sizes == {800: 2, 1000: 1}
        assert second.metrics["accuracy"] > max(expected.metrics["accuracy"] - 0.04, 0.7)

        with pytest.raises(FedprivError, match="b refused: what is left of its budget"):
            deployment.run(deployment.experiment(**changes, privacy__epsilon=0.6), "third")
        assert not (tmp_path / "third").exists()
    for each in deployment.sites.values():
        assert each.ledger.spent("record") == pytest.approx((6, 2e-5), rel=0.002)
    record = site_record(site)
    assert record.count("the final model is kept here") == 2
    assert "Refusals: 1" in record
    secrets = [key.read_text().splitlines()[1] for key in tmp_path.glob("*/*.key")]
    logs = "".join(log.read_text() for log in [*tmp_path.glob("*.out"), *tmp_path.glob("*/*.log")])
    assert len(secrets) == 8
    assert "round 20/20" in logs
    assert not any(secret in logs for secret in [*secrets, "flwr-", rows["a"][0][0]])


def test_with_no_noise_sites_reach_the_simulations_weights_with_masks_or_without(tmp_path, news):
    rows = {
        name: news[start : start + 20 + start]
        for name, start in zip(NAMES, (0, 20, 60), strict=True)
    }
    policy = {"unit": "none", "trust": ["local", "distributed"]}
    with Deployment(tmp_path, SMALL_BERT, rows, TOPICS, **policy).start() as deployment:
        plain = {"privacy__unit": "none", "model__tune": "lora", "federation__rounds": 2}
        plain |= {"training__optimizer": "sgd", "training__learning_rate": 0.1}
        plain |= {"model__lora_alpha": 8.0}  # gentle steps, which do not blow rounding up
        expected = simulated(deployment.experiment(**plain), tmp_path / "simulated")
        weights = load_checkpoint(expected.folder).arrays
        # These start at zero, and move a hundred times further than the tolerance below.
        assert all(np.abs(array).max() > 5e-3 for name, array in weights.items() if "_B" in name)
        assert any("_B" in name for name in weights)
        for out, trust in {"plain": None, "masked": "distributed"}.items():
            result = deployment.run(deployment.experiment(**plain, privacy__trust=trust), out)
            for name, array in load_checkpoint(result.folder).arrays.items():
                np.testing.assert_allclose(array, weights[name], atol=5e-5)
            assert result.metrics == pytest.approx(expected.metrics, abs=1e-4)
    assert "NOT PRIVATE" in site_record(deployment.sites["a"])


@pytest.mark.parametrize(("unit", "task"), [("person", "classification"), ("client", "causal-lm")])
def test_people_and_whole_sites_are_protected_under_masks(tmp_path, model, unit, task):
    rows = {name: [(*row, n // 3) for n, row in enumerate(ROWS[name])] for name in NAMES}
    changes = {"privacy__unit": unit, "privacy__trust": "distributed", "model__task": task}
    options = {"unit": unit, "trust": ["distributed"]}
    if unit == "person":
        changes["data__person"] = "person"
    else:
        model, options["labels"] = save_tiny(tmp_path / "writer", "gpt2"), None
    with Deployment(tmp_path, model, rows, **options).start() as deployment:
        result = deployment.run(deployment.experiment(**changes, federation__rounds=2))
    assert load_checkpoint(result.folder).facts.sizes == {16 if unit == "person" else 1: 3}
    assert result.details["scores"]["noised"]
    assert not any("failed_clients" in entry for entry in result.history)
    assert deployment.sites["a"].ledger.spent(unit).epsilon == result.privacy["epsilon"]
    assert len(list((tmp_path / "a" / "runs").glob("*/model/config.json"))) == 1


def test_a_late_site_a_killed_site_and_a_cut_link_cost_a_masked_run_no_round(
    tmp_path, model, watch
):
    with (
        Deployment(tmp_path, model, ROWS, trust=["distributed"]) as deployment,
        Proxy(deployment.coordinator.settings.port) as proxy,
    ):
        sent = watch(deployment)
        deployment.start("a").start("b", HTTPS_PROXY=proxy.url)
        threading.Timer(1.5, deployment.start, ["c"]).start()

        def trouble(number):
            if number == 2:
                deployment.freeze("a")
                threading.Timer(0.3, lambda: (deployment.kill("a"), deployment.start("a"))).start()
            if number == 5:
                proxy.cut()
                threading.Timer(0.5, proxy.mend).start()

        experiment = deployment.experiment(privacy__trust="distributed")
        result = deployment.run(experiment, after_round=trouble)
    assert [entry.get("failed_clients", 0) for entry in result.history] == [0] * 8
    assert {(name, "train", n) for name in NAMES for n in range(1, 9)} <= sent.keys()
    assert booked_once_each(sent)
    assert deployment.output("a").count("Connected to") >= 2
    assert deployment.output("b").count("Connected to") >= 2


def test_a_masked_run_goes_on_without_a_site_that_stays_away(tmp_path, model, watch):
    rows = ROWS | {"d": made_up_rows(60)}
    with Deployment(tmp_path, model, rows, trust=["distributed"]).start() as deployment:
        sent = watch(deployment)
        experiment = deployment.experiment(privacy__trust="distributed")

        def lose_d(number):
            return number == 3 and deployment.kill("d")

        result = deployment.run(experiment, after_round=lose_d, patience=5)
        assert [entry.get("failed_clients", 0) for entry in result.history] == [
            0,
            0,
            0,
            1,
            0,
            0,
            0,
            0,
        ]
        assert (
            max(np.abs(array).max() for array in load_checkpoint(result.folder).arrays.values())
            < 1e3
        )
        assert booked_once_each(sent)
        # The final model reaches it later, at no cost.
        assert not (tmp_path / "d" / "runs").exists()
        deployment.start("d")
        assert deployment.run(None).metrics == result.metrics
        assert len(list((tmp_path / "d" / "runs").glob("*/model"))) == 1


def test_a_killed_server_resumes_with_nothing_charged_or_drawn_twice(tmp_path, model, watch):
    with Deployment(tmp_path, model, ROWS).start() as deployment:
        file, out = tmp_path / "experiment.toml", tmp_path / "run"
        file.write_text(experiment_toml(deployment.experiment(federation__rounds=100)))
        command = ("server", "run", tmp_path / "server", file, "--out", out, "--resume")
        deployment.launch("server", *command)
        wait_until(lambda: has_checkpoint(out) and load_checkpoint(out).round >= 2)
        # With one site stalled, the others' replies to the next round die with the server.
        deployment.freeze("c")
        ledger = deployment.sites["a"].ledger
        wait_until(
            lambda: ledger.entries()[0].answers["train"].attempt > load_checkpoint(out).round
        )
        deployment.kill("server")
        deployment.kill("c")
        deployment.start("c")
        assert not (out / "result.json").exists()
        with pytest.raises(FedprivError, match="fedpriv server resume"):
            fedpriv.resume(out)
        sent = watch(deployment)
        result = deployment.run(None)
    assert [entry["round"] for entry in result.history] == list(range(1, 101))
    assert not any("failed_clients" in entry for entry in result.history)
    assert booked_once_each(sent)
    (entry,) = ledger.entries()
    assert (entry.charge.epsilon, entry.answers["train"].attempt) == (
        result.privacy["epsilon"],
        100,
    )
    assert entry.replies == 100 + len(entry.answers) - 1


def spoiled(content, fault):
    record = content["arrays"]
    values = record["values"].numpy()
    if fault == "no arrays":
        del content["arrays"]
    elif fault == "not an array":
        record["values"] = Array("float32", values.shape, "numpy.ndarray", b"junk")
    else:
        record["values"] = Array(values[:-1] if fault == "short" else values * np.nan)
    return to_bytes(content)


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_a_sites_faulty_replies_do_not_harm_the_run(tmp_path, model, trust):
    rows = ROWS | {"d": made_up_rows(60)}
    with Deployment(tmp_path, model, rows, trust=[trust]).start(*NAMES) as deployment:
        site, faults = deployment.sites["d"], ["short", "not finite", "no arrays", "not an array"]
        guard, link = Guard(site), Link(site.federation(), site.node_key())
        reply = guard._workshop.reply

        def answer(message):
            if message.metadata.message_type != "train":
                return guard.answer(message)
            told = read_instruction(message.content)
            if told.request.attempt == 5:
                return to_bytes(RecordDict({"c": ConfigRecord({"x": bytes(2**26 + 2**20)})}))
            content = reply(guard._export, told, message).content
            return spoiled(content, faults[(told.request.attempt - 1) % 4])

        deployment.threads.submit(link.serve, answer)
        try:
            result = deployment.run(deployment.experiment(privacy__trust=trust))
        finally:
            link.stop()
    failed = [entry.get("failed_clients", 0) for entry in result.history]
    # Under masks a faulty reply costs everybody that attempt, so its site is left out.
    assert failed == ([1] * 8 if trust == "local" else [1] + [0] * 7)
    weights = np.concatenate([a.ravel() for a in load_checkpoint(result.folder).arrays.values()])
    assert 0 < np.abs(weights).max() < 1e3


def test_a_site_stops_when_it_is_removed_or_its_ledger_is_lost(tmp_path, model):
    with Deployment(tmp_path, model, ROWS).start() as deployment:
        wait_until(lambda: (tmp_path / "a" / "site.log").exists())
        deployment.launch("twin", "site", "run", tmp_path / "a")

        def trouble(number):
            if number == 2:
                deployment.coordinator.remove("b")
                deployment.sites["c"].ledger.path.unlink()

        result = deployment.run(deployment.experiment(), after_round=trouble, patience=5)
        assert result.history[-1]["failed_clients"] == 2
        for name, why in {
            "twin": "running already",
            "b": "was removed",
            "c": "lost or damaged",
        }.items():
            deployment.processes[name].join(60)
            assert deployment.processes[name].exitcode == 1
            assert why in deployment.output(name).splitlines()[-1]
        deployment.start("c").processes["c"].join(60)
        assert deployment.processes["c"].exitcode == 1
        assert not deployment.sites["c"].ledger.path.exists()
        deployment.processes["a"].terminate()
        deployment.processes["a"].join(60)
        assert deployment.processes["a"].exitcode == 0
