"""Real models on real data."""

import json

import pytest

import fedpriv
from tests.processes import FEDPRIV, Family


def test_the_demo_runs_from_the_command_line_and_learns(tmp_path):
    with Family(FEDPRIV_DATA="") as family:
        status, output = family.run([*FEDPRIV, "run"], cwd=tmp_path)
        assert status == 0 and not family.alive(), output
    (stored,) = tmp_path.glob("runs/*/result.json")
    metrics = json.loads(stored.read_text())["metrics"]
    assert metrics["accuracy"] > metrics["majority_baseline"] + 0.4
    assert "round 1/" in output and "ε spent 3" in output and "NOT protected" in output
    assert "INFO" not in output and "Warning" not in output


@pytest.mark.parametrize(("recipe", "least"), [("ag-news", 0.855), ("ag-news-dp-fedavg", 0.85)])
def test_a_recipe_reaches_its_accuracy(real_data, recipe, least, tmp_path):
    result = fedpriv.run(recipe, {"runtime.workers": 0}, out=tmp_path, quiet=True)
    assert result.metrics["accuracy"] >= least
    assert 2.98 < result.privacy["epsilon"] <= 3
