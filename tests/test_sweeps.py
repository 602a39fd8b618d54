import csv
import os
import subprocess
import time

import pytest
from typer.testing import CliRunner

import fedpriv
from fedpriv.cli.reports import app
from fedpriv.data.demo import demo_table
from fedpriv.data.writing import table_bytes
from fedpriv.errors import FedprivError
from fedpriv.runs.progress import Progress
from fedpriv.sweeps import parse_grid
from fedpriv.training.features import Encoder
from tests.tiny_models import save_tiny

BUDGETS = {"privacy.epsilon": [1, 4]}


@pytest.fixture
def experiment(tmp_path):
    table = demo_table("train", 120)
    rows = list(zip(table.column("text"), table.column("label"), strict=True))
    (tmp_path / "t.csv").write_bytes(table_bytes(".csv", ["text", "label"], rows))
    save_tiny(tmp_path / "tiny")
    (tmp_path / "e.toml").write_text(
        'data.source = "t.csv"\nmodel.name = "tiny"\nruntime.workers = 0\n'
        "federation = {clients = 2, rounds = 3}\n"
    )
    return tmp_path / "e.toml"


def finished(folder):
    return {path.parent.name: path.stat().st_mtime_ns for path in folder.glob("*/result.json")}


def test_values_are_toml_or_else_text():
    grid = parse_grid(["seed=0, 1", "privacy.unit=record,none", 'data.text=["a","b"],"c"'])
    assert grid == {
        "seed": [0, 1],
        "privacy.unit": ["record", "none"],
        "data.text": [["a", "b"], "c"],
    }
    with pytest.raises(FedprivError, match="each key once"):
        parse_grid(["seed=0", "seed=1"])


def test_a_grid_runs_each_different_experiment_once_and_compares_them(experiment, tmp_path):
    grid = ["privacy.epsilon=1,4", "privacy.unit=record,none", "seed=0,1"]
    command = ["sweep", str(experiment), "--out", str(tmp_path / "all")]
    printed = CliRunner().invoke(app, command + [f"--vary={part}" for part in grid])
    assert printed.exit_code == 0 and "no ε covers them together" in printed.stdout
    with (tmp_path / "all" / "comparison.csv").open(encoding="utf-8-sig") as file:
        rows = [(r["unit"], r["privacy.epsilon"], r["runs"]) for r in csv.DictReader(file)]
    assert rows == [("record", "1", "2"), ("record", "4", "2"), ("none", "", "2")]


def test_features_are_computed_once_and_what_is_done_is_skipped(experiment, tmp_path, monkeypatch):
    out, encoded, original = tmp_path / "all", [], Encoder.pooled_features

    def counting(self, rows, *arguments, **options):
        encoded.append(len(rows))
        return original(self, rows, *arguments, **options)

    monkeypatch.setattr(Encoder, "pooled_features", counting)
    assert "together they cost ε = 5" in fedpriv.sweep(experiment, BUDGETS, out=out).cost
    before, at_first = finished(out), sum(encoded)
    fedpriv.sweep(experiment, BUDGETS | {"seed": [0, 1]}, out=out, quiet=True)
    assert len(finished(out)) == 4 and before.items() <= finished(out).items()
    assert sum(encoded) == at_first > 100

    fedpriv.sweep(experiment, BUDGETS, {"federation.rounds": 2}, out=out, quiet=True)
    assert len(finished(out)) == 6, "another experiment is not taken for done"
    # An older export that is moved into place keeps its own time.
    os.utime(tmp_path / "t.csv", (time.time() - 3600,) * 2)
    with pytest.raises(FedprivError, match=r"t\.csv has changed since") as caught:
        fedpriv.sweep(experiment, BUDGETS, out=out, quiet=True)
    subprocess.run([*str(caught.value).split("`")[1].split(), tmp_path / "t.csv"], check=True)
    assert len(fedpriv.sweep(experiment, BUDGETS, out=out, quiet=True).results) == 2


def test_an_interrupted_run_goes_on_and_repeats_no_round(experiment, tmp_path, monkeypatch):
    rounds = []

    def interrupt_once(self, entry, *_):
        rounds.append(entry["round"])
        if rounds == [1, 2]:
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "round", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        fedpriv.sweep(experiment, BUDGETS, out=tmp_path / "all", quiet=True)
    fedpriv.sweep(experiment, BUDGETS, out=tmp_path / "all", quiet=True)
    assert rounds == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"privacy.epsilon": [1, -1]}, "privacy.epsilon"),
        ({"privacy.epsilom": [1]}, "privacy.epsilom"),
        ({"federation.alpha": [0.1, 1]}, "federation.alpha would have no effect in any run"),
        ({"runtime.workers": [1, 2]}, "cannot vary"),
        ({"seed": []}, "a list of values"),
        ({"seed": range(10**6)}, "limit is 1,000"),
    ],
)
def test_a_faulty_grid_is_refused_before_any_run(experiment, tmp_path, vary, message):
    with pytest.raises(FedprivError, match=message):
        fedpriv.sweep(experiment, vary, out=tmp_path / "all")
    assert not (tmp_path / "all").exists()
