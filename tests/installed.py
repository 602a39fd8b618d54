"""fedpriv as a user gets it, in an environment of its own. scripts/check-install runs this.

As a script it downloads what a site with no internet needs. The tests then install from that.
"""

import json
import os
import select
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deployment.loopback import free_port
from tests.manual import NEWS, ROOT, blocks, write_notes
from tests.processes import Family, flower_settings

WORK = Path(os.environ["FEDPRIV_INSTALL"])
SITE = WORK / "site"
PAGE = blocks("docs/deployment.md")
DOWNLOAD, INSTALL = (block.text for block in PAGE if block.heading == "A site with no internet")
(EXPERIMENT,) = (block.text for block in PAGE if block.text.startswith("# experiment.toml"))
ENVIRONMENT = {
    "PATH": os.pathsep.join([f"{SITE}/env/bin", f"{WORK}/bin", os.environ["PATH"]]),
    "PYTHONPATH": "",
    "FEDPRIV_DATA": "",
    "PIP_QUIET": "1",
    "PIP_COMPILE": "0",  # Compiling every module ahead would take as long as all the rest.
    "PYTHONDONTWRITEBYTECODE": "",
}
SMALL = {"data.train_rows": 300, "data.test_rows": 100, "federation.clients": 3}


def download():
    (WORK / "bin").mkdir()
    (WORK / "bin/python3").symlink_to(Path(sys.executable).resolve())
    script = f"""
        git clone --quiet {shlex.quote(str(ROOT))} clone
        cd clone
        {DOWNLOAD}
        tools/bin/pip install --no-deps --target ../from-git "git+file://$PWD"
        mkdir ../site
        mv wheels e5-small-v2 ../site
        rm -rf "$PWD"
    """
    subprocess.run(["bash", "-ec", script], cwd=WORK, env=os.environ | ENVIRONMENT, check=True)


def shell(family, script, folder):
    status, output = family.run(["bash", "-ec", script], cwd=folder)
    assert status == 0, output
    return output


@pytest.fixture(scope="module", autouse=True)
def site():
    """Its cache of models is empty, and in the Hub's place is a port that notes any caller."""
    with socket.create_server(("127.0.0.1", 0)) as hub:
        cut_off = {"HF_HOME": str(WORK / "empty"), "HF_HUB_CACHE": str(WORK / "empty")}
        cut_off |= {"HF_HUB_OFFLINE": "0", "HF_HUB_ETAG_TIMEOUT": "1"}
        cut_off["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.getsockname()[1]}"
        with Family(**ENVIRONMENT, **cut_off) as family:
            write_notes(SITE / "notes.csv")
            shell(family, f"{INSTALL}\npip check", SITE)
            yield family
        assert select.select([hub], [], [], 0)[0] == [], "the site called the Hub"


@pytest.fixture
def user(tmp_path):
    """Flower's defaults hold, but for its calls home and Ray's. So it does install dependencies."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    settings = flower_settings(tmp_path) | {
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "UV_OFFLINE": "1",
    }
    with Family(**ENVIRONMENT, **settings) as family:
        yield lambda script: shell(family, script, tmp_path)


def result(folder):
    assert (folder / "report.html").is_file() and (folder / "model/README.md").is_file()
    return json.loads((folder / "result.json").read_bytes())


def test_a_git_url_installs_the_same_files_as_the_wheel(user):
    user(f"diff -r -x __pycache__ {WORK}/from-git/fedpriv {SITE}/env/lib/*/site-packages/fedpriv")


def test_the_command_the_api_and_flwr_run_give_one_result(user, tmp_path):
    assignments = [f"{key}={value}" for key, value in SMALL.items()]
    user(f"fedpriv run demo --set {' --set '.join(assignments)} --set runtime.workers=1 --out cli")
    (tmp_path / "use.py").write_text(
        "import sys, fedpriv\n"
        f"fedpriv.run('demo', {SMALL | {'runtime.workers': 0}}, out='api')\n"
        "print(sys.path, fedpriv.__file__)"
    )
    places = user("python use.py").splitlines()[-1]
    assert f"{SITE}/env" in places and str(ROOT) not in places
    said = user(
        "fedpriv init --flower --out project\n"
        f"""flwr run project --stream --run-config 'set="{" ".join(assignments)}" out="run"' """
        "--federation-config 'num-supernodes=3 client-resources-num-cpus=1'"
    )
    assert "Run folder" in said, said
    command, *others = (result(tmp_path / name) for name in ("cli", "api", "project/run"))
    assert command["metrics"]["accuracy"] > 0.6
    for other in others:
        assert other["privacy"] == command["privacy"]
        assert other["metrics"] == pytest.approx(command["metrics"], abs=1e-3)


def test_a_site_with_no_internet_takes_part_in_a_run(site, user, tmp_path):
    user(
        f"fedpriv server init server --host 127.0.0.1 --listen 127.0.0.1 --port {free_port()}\n"
        f"fedpriv server admit server {SITE}/hospital-a/hospital-a.application.json"
    )
    shell(site, f"fedpriv site join hospital-a {tmp_path}/server/federation.json", SITE)
    site.start(["fedpriv", "site", "run", "hospital-a"], cwd=SITE, stdout=None)
    (tmp_path / "experiment.toml").write_text(EXPERIMENT)
    user("fedpriv server run server experiment.toml --wait 120 --out run")
    shell(site, "fedpriv predict hospital-a/runs/* notes.csv --out labelled.json", SITE)
    assert 2.9 < result(tmp_path / "run")["privacy"]["epsilon"] <= 3
    rows = json.loads((SITE / "labelled.json").read_bytes())
    assert len(rows) == 120 and {row["predicted_label"] for row in rows} <= {*NEWS.values()}


if __name__ == "__main__":
    download()
