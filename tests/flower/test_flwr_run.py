import json
import sys
from pathlib import Path

import pytest

import fedpriv
from tests.processes import FEDPRIV, Family

FLWR = str(Path(sys.executable).with_name("flwr"))


def test_flwr_run_gives_the_simulators_result_and_names_the_right_flag(small, tmp_path):
    overrides = {key: value for key, value in small.items() if key != "runtime.workers"}
    assignments = " ".join(f"{key}={value}" for key, value in overrides.items())
    project = tmp_path / "project"
    command = [FLWR, "run", project, "--stream", "--run-config", f'set="{assignments}" out="run"']
    nodes = "num-supernodes=3 client-resources-num-cpus=1"
    with Family(FLWR_HOME=str(tmp_path / "home")) as family:
        assert family.run([*FEDPRIV, "init", "--flower", "--out", project])[0] == 0
        assert f"--federation-config '{nodes}'" in family.run(command)[1]
        output = family.run([*command, "--federation-config", nodes])[1]
    assert "Run folder" in output, output
    stored = json.loads((project / "run" / "result.json").read_text())
    simulated = fedpriv.run("demo", small, out=tmp_path / "simulated", quiet=True)
    assert stored["privacy"] == simulated.privacy
    assert stored["metrics"] == pytest.approx(simulated.metrics, abs=1e-3)
    assert {path.name for path in (project / "run").iterdir()} == {
        path.name for path in simulated.folder.iterdir()
    }
