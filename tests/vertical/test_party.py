"""A bank and an insurer, each running the real command in its own folder."""

import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from scipy.special import expit

from fedpriv.errors import FedprivError
from fedpriv.runs.result import Result
from fedpriv.vertical import make_keys, predict
from fedpriv.vertical.shares import Share
from tests.vertical.parties import needs_spu

pytestmark = needs_spu

NAMES = ("bank", "insurer")
JOB = """
address = "127.0.0.1:{port}"
timeout = {timeout}
open = "{open}"
[first]
name = "bank"
label = "defaulted"
[second]
name = "insurer"
id = "Kunde"
[training]
epochs = {epochs}
"""
SHARED = ["007", "Åsa", "顧客-1", "a,b", "two\nlines", "=1+1", *(f"c{n}" for n in range(194))]
RANDOM = np.random.default_rng(0)
INCOME, ACCIDENTS = RANDOM.normal(size=(2, 200)).round(2)
DEFAULTED = 3 * ACCIDENTS - INCOME + RANDOM.logistic(size=200) > 0


class Pair:
    def __init__(self, root):
        self.root, self.running = root, []
        for name in NAMES:
            (root / name / "temporary files").mkdir(parents=True)
            make_keys(name, root / name)
        for name, peer in (NAMES, NAMES[::-1]):
            shutil.copy(root / name / f"{name}.pem", root / peer)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.job()
        bank = [*zip(SHARED, INCOME, np.where(DEFAULTED, "yes", "no"), strict=True), ("8", 0, "no")]
        accidents = [str(value).replace(".", ",") for value in ACCIDENTS]
        insurer = [*zip(SHARED, accidents, strict=True), ("7", "1e300"), ("008", "")]
        self.table("bank", [("id", "income", "defaulted"), *bank])
        self.table("insurer", [("Kunde", "accidents"), *insurer[::-1]])

    def job(self, names=NAMES, **changes):
        values = {"port": self.port, "timeout": 60, "open": "own", "epochs": 8} | changes
        for name in names:
            (self.root / name / "job.toml").write_text(JOB.format(**values))

    def table(self, name, rows):
        with (self.root / name / "t.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="," if name == "bank" else ";").writerows(rows)

    def start(self, command, *options):
        launch = [sys.executable, "-c", "from fedpriv.cli.main import main; main()", "vertical"]
        self.running = [
            subprocess.Popen(
                [*launch, command, "job.toml", "t.csv", "--as", name, *options],
                cwd=self.root / name,
                env=os.environ | {"TMPDIR": str(self.root / name / "temporary files")},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for name in NAMES
        ]
        return self.running

    def both(self, command, *options, status=0):
        outputs = [p.communicate(timeout=120)[0] for p in self.start(command, *options)]
        assert [process.returncode for process in self.running] == [status] * 2, outputs
        return outputs

    def has_run(self):
        return any((self.root / name / "run").exists() for name in NAMES)

    def stop(self):
        for process in self.running:
            process.kill()
            process.communicate()


@pytest.fixture
def pair(tmp_path):
    yield (pair := Pair(tmp_path))
    pair.stop()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    pair = Pair(tmp_path_factory.mktemp("trained"))
    try:
        pair.both("train", "--out", "run")
        yield pair
    finally:
        pair.stop()


def opened(pair, name):
    return json.loads((pair.root / name / "run/model/weights.json").read_text())["parties"]


def test_rows_align_in_any_order_and_both_learn_the_same_scores(trained):
    bank, insurer = (Result.load(trained.root / name / "run") for name in NAMES)
    work = bank.details["tables"]["Work"][0]
    assert work["Training rows"] + work["Held-out rows"] == len(SHARED)
    assert bank.metrics == insurer.metrics and bank.metrics["auc"] > 0.85


def test_a_party_s_folder_holds_nothing_of_the_other_s_and_no_id(trained):
    for name, foreign in (("bank", b"accidents"), ("insurer", b"income")):
        assert list(opened(trained, name)) == [name]
        for path in (trained.root / name / "run").rglob("*.*"):
            assert foreign not in path.read_bytes() and "顧客".encode() not in path.read_bytes()
            assert path.parent.name != "model" or path.stat().st_mode & 0o777 == 0o600


def test_only_the_label_holder_gets_scores_and_they_are_the_model_s(trained):
    outputs = trained.both("predict", "--run", "run")
    assert "The scores went to bank" in outputs[1]
    assert not (trained.root / "insurer/scores.csv").exists()
    with (trained.root / "bank/scores.csv").open(newline="", encoding="utf-8-sig") as file:
        _, *rows, unmatched = csv.reader(file)
    bank, insurer = (opened(trained, name)[name] for name in NAMES)
    odds = bank["offset"] + bank["columns"]["income"]["weight"] * INCOME
    odds += insurer["offset"] + insurer["columns"]["accidents"]["weight"] * ACCIDENTS
    assert [name for name, _ in rows] == [name.replace("=", "'=") for name in SHARED]
    np.testing.assert_allclose([float(score) for _, score in rows], expit(odds), atol=1e-5)
    assert unmatched == ["8", ""]


def test_shares_from_different_runs_are_refused(trained, pair):
    for name in NAMES:
        share = Share.load(trained.root / name / "run", name)
        about = share.about.model_copy(update={"run": f"run of {name}"})
        Share(about, share.weights).save(pair.root / name)
    for output in pair.both("predict", "--run", ".", status=1):
        assert "come from different runs" in output
    assert not list(pair.root.glob("*/scores.csv"))


@pytest.mark.parametrize(
    ("party", "changes", "message"),
    [
        ("insurer", {"run": "bank/run"}, "holds no insurer.share.safetensors"),
        ("insurer", {"out": "s.csv"}, "scores go to bank alone"),
        ("bank", {"out": "bank/t.csv"}, "already exists"),
        ("bank", {"key": "insurer/insurer.key"}, "belong together"),
        ("bank", {"key": "none.key"}, "fedpriv vertical keys bank"),
        ("bank", {"party": "Bnak"}, "parties are bank and insurer"),
    ],
)
def test_a_mistake_is_refused_before_any_waiting(trained, monkeypatch, party, changes, message):
    monkeypatch.chdir(trained.root)
    arguments = {"party": party, "run": f"{party}/run"} | changes
    with pytest.raises(FedprivError, match=message):
        predict(f"{party}/job.toml", f"{party}/t.csv", **arguments)


def test_a_damaged_share_is_refused(trained, tmp_path):
    content = (trained.root / "bank/run/model/bank.share.safetensors").read_bytes()
    (tmp_path / "bank.share.safetensors").write_bytes(content[:-3])
    with pytest.raises(FedprivError, match="is damaged"):
        Share.load(tmp_path, "bank")


def test_another_job_is_refused_with_the_difference(pair):
    pair.job(["insurer"], open="model")
    bank, insurer = pair.both("train", "--out", "run", status=1)
    assert "another job: open is 'own' here and 'model' there" in bank
    assert "another job: open is 'model' here and 'own' there" in insurer
    assert not pair.has_run()


def test_no_overlap_is_an_error_at_both(pair):
    pair.table("insurer", [("Kunde", "accidents"), ("7", 1)])
    for output in pair.both("train", "--out", "run", status=1):
        assert "no id in common" in output
    assert not pair.has_run()


@pytest.mark.parametrize(
    ("fate", "message"),
    [("killed", "connection to insurer was lost"), ("frozen", "insurer has been silent for 5 s")],
)
def test_a_peer_lost_in_training_leaves_no_model_process_or_file(pair, fate, message):
    pair.job(epochs=70, timeout=5 if fate == "frozen" else 60)
    bank, insurer = pair.start("train", "--out", "run")
    assert any(line.startswith("step") for line in insurer.stdout)
    workers = [psutil.Process(process.pid).children()[0] for process in (bank, insurer)]
    scratches = [Path(worker.cwd()) for worker in workers]
    if fate == "frozen":
        workers[1].send_signal(signal.SIGSTOP)
    else:
        insurer.kill()
    started, output = time.monotonic(), bank.communicate(timeout=50)[0]
    if fate == "frozen":
        workers[1].send_signal(signal.SIGCONT)
    insurer.communicate(timeout=50)
    assert bank.returncode == 1 and message in output and "Traceback" not in output
    assert time.monotonic() - started < 30
    assert not list(pair.root.glob("*/run/*model*")) and not any(map(Path.exists, scratches))
    assert not workers[0].is_running()
    assert not workers[1].is_running() or workers[1].status() == psutil.STATUS_ZOMBIE
    traces = b"".join(path.read_bytes() for path in Path("/tmp").glob("psi_*.trace"))
    assert bytes(scratches[0]) not in traces
