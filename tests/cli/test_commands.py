import json
import subprocess
import sys

import pytest

import fedpriv
from tests.processes import FEDPRIV


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--help"], 0, "Simulate an experiment"),
        (["run", "demo", "--set", "privacy.epsilom=1"], 1, "Did you mean privacy.epsilon"),
        (["run", "demo", "--set", "privacy.epsilon=nan"], 1, "privacy.epsilon"),
        (["run", "ag-nws"], 1, "ag-news"),
        (["run", "demo", "--set", "data.source=missing.csv"], 1, "missing.csv"),
        (["resume", "nowhere"], 1, "no run began"),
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
