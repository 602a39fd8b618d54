import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat

from fedpriv.runs.result import Result
from tests.vertical.parties import needs_spu

pytestmark = needs_spu

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "vertical.ipynb"


def test_the_notebook_runs_and_the_bank_s_columns_help(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    tutorial, own_table = map(Result.load, sorted(tmp_path.glob("runs/*")))
    secure, plaintext, alone = (
        row["AUC"] for row in own_table.details["tables"]["Against plaintext"]
    )
    assert tutorial.metrics["auc"] == 0.98788
    assert abs(secure - plaintext) < 0.005 and secure > alone + 0.1


def test_a_party_s_process_needs_none_of_the_large_libraries():
    """Where Python is too new for spu, the notebook installs only PARTY_REQUIREMENTS for it."""
    script = "import sys, fedpriv.vertical.worker, fedpriv.vertical.protocol; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    large = {
        "flwr",
        "jinja2",
        "matplotlib",
        "pandas",
        "pyarrow",
        "ray",
        "sklearn",
        "torch",
        "typer",
    }
    assert not large.intersection(loaded)
