import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import fedpriv
from fedpriv.cli.main import app
from tests.processes import FEDPRIV


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--help"], 0, "Simulate an experiment"),
        (["run", "demo", "--set", "privacy.epsilom=1"], 1, "Did you mean privacy.epsilon"),
        (["run", "demo", "--set", "privacy.epsilon=nan"], 1, "privacy.epsilon"),
        (["run", "ag-nws"], 1, "ag-news"),
        (["run", "demo", "--set", "data.source=missing.csv"], 1, "missing.csv"),
        (["run", "demo", "--set", "model.name=./absent"], 1, "Cannot find the model"),
        (["run", "demo", "--out", "/dev/null/run"], 1, "Cannot write in /dev/null/run"),
        (["sweep", "demo", "--vary", "seed=0,1", "--metric", "acuracy"], 1, "from accuracy"),
        (["resume", "nowhere"], 1, "There is no folder"),
        (["plan", "demo", "--rows", "many"], 1, "--rows"),
        (["plan", "demo"], 0, "Signal to noise"),
    ],
)
def test_help_plans_and_mistakes_need_no_torch(arguments, status, said, tmp_path):
    command = [sys.executable, "-X", "importtime", *FEDPRIV[1:], *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and said in done.stdout + done.stderr
    assert "typer" in imported and "torch" not in imported and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_help_describes_each_argument_once_and_cuts_no_line_short():
    overview, predict = (
        subprocess.check_output([*FEDPRIV, *words, "--help"], text=True)
        for words in ([], ["predict"])
    )
    assert "..." not in overview.partition("Commands:")[2]
    assert predict.count("A run folder, or the model/ of one.") == 1 and "\\" not in predict


def test_an_output_that_is_full_or_has_no_epsilon_gives_no_traceback(tmp_path):
    command = [*FEDPRIV, "plan", "demo", "--rows", "100", "--json"]
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "ε" in json.loads(subprocess.check_output(command, env=narrow))["statement"][0]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode and "Error: No space left on device." in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("plan ticket.toml", "Did you mean tickets.toml"),
        ("plan ag-nws", "Did you mean ag-news?"),
        ("plan branches", "is a folder"),
        ("plan tickets.toml --set data.source=branches/nroth.csv", "mean branches/north.csv"),
        ("plan tickets.toml --set data.labels=a,b", 'such as ["a", "b"]'),
        ("plan tickets.toml --set data.label=2024", "in quotes"),
        ("plan elsewhere/tickets.toml", "elsewhere/branches cannot be read"),
        ("plan pasted.toml", "The line is 'source = “a.csv”'. Text goes between straight quotes"),
        ("plan tickets.toml --set privacy.epsilon=0,5", "such as 0.5"),
        ("run", "'mine' (data.text)"),
        ("site init a --data branches/north.csv --labels x,y --text body", "'body' (--text)"),
        ("site init a --data branches/north.csv --labels x,y --total-epsilon 0", "--total-epsilon"),
    ],
)
def test_a_slip_is_answered_with_what_to_type(words, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = '[data]\nsource = "branches"\n'
    for name, text in {
        "branches/north.csv": "text,label\na,x\nb,y\n",
        "tickets.toml": source,
        "pasted.toml": "[data]\nsource = “a.csv”\n",
        "elsewhere/tickets.toml": source,
        "experiment.toml": source + 'text = "mine"',
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    error = CliRunner().invoke(app, words.split()).exception
    assert isinstance(error, fedpriv.FedprivError) and said in str(error)


def test_a_plan_needs_only_row_counts():
    options = ["--set", "data.source=not-here.csv", "--set", "federation.clients=3"]
    command = [*FEDPRIV, "plan", "demo", *options, "--rows", "1000,500,4000", "--json"]
    plan = json.loads(subprocess.check_output(command))
    assert [client["units"] for client in plan["clients"]] == [400, 800, 3200]
    assert 2.98 < plan["privacy"]["epsilon"] <= 3 and plan["verdict"] == "promising"


def test_the_signal_to_noise_ratio_has_its_closed_form():
    fixed = {"privacy.noise_multiplier": 5.0, "federation.rounds": 16, "training.sample_rate": 0.5}
    local, central = (
        fedpriv.plan("demo", fixed | {"privacy.trust": trust}, rows=[100] * 10)
        for trust in ("local", "central")
    )
    assert central.signal_to_noise == pytest.approx(500 * 4 / (5 * (385 * 2) ** 0.5))
    assert central.signal_to_noise / local.signal_to_noise == pytest.approx(10**0.5)


def test_a_hopeless_run_is_called_so_with_what_would_help():
    text = str(fedpriv.plan("demo", {"model.tune": "full", "privacy.epsilon": 0.5}, rows=[300]))
    assert all(words in text for words in ("hopeless", '"head"', '"distributed"'))
