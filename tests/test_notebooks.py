"""The notebooks, run in a real kernel with tiny models and few rows."""

import signal
import time
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

from fedpriv.data.demo import demo_table
from fedpriv.data.writing import table_bytes
from tests.tiny_models import save_tiny

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.fixture
def reviews(tmp_path, monkeypatch):
    """A data set folder that stands in for the Hub's."""
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "reviews").mkdir()
    for split in ("train", "test"):
        table = demo_table(split, 100)
        rows = [[text, len(text) % 2] for text in table.column("text")]
        content = table_bytes(".parquet", ["text", "label"], rows)
        (tmp_path / "reviews" / f"{split}.parquet").write_bytes(content)
    return str(tmp_path / "reviews")


def prepared(name, folder, small, check):
    """The notebook, with `small` assigned after its settings and `check` as a last cell."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    assert "%pip install" in notebook.cells[1].source
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source += "".join(
        f"\nassert {key!r} in dir()\n{key} = {v!r}" for key, v in small.items()
    )
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    return NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}})


def shown(notebook, kind):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


def is_alive(process):
    """A process that was killed while Ray started it stays a zombie until the kernel ends."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_client_written_in_a_cell_trains_and_then_is_made_private(tmp_path, reviews):
    small = {"MODEL": str(save_tiny(tmp_path / "tiny", "albert")), "DATASET": reviews}
    small |= {"MAX_LENGTH": 32, "ROWS": 8, "TEST_ROWS": 10, "ROUNDS": 2}
    small |= {"PEOPLE": 20, "PRIVATE_ROUNDS": 3}
    check = """
assert plain.privacy["epsilon"] is None and plain.history[0]["loss"] != plain.history[1]["loss"]
assert 2.9 < protected.privacy["epsilon"] <= 3 and protected.privacy["unit"] == "client"
assert protected.parameters[0].shape == (2, 16) and protected.parameters[0].any()
"""
    notebook = prepared("1-your-own-client", tmp_path, small, check).execute()
    assert len(shown(notebook, "image/png")) == 2


def test_the_language_model_notebook_plots_loss_epsilon_and_clip_norm(tmp_path, reviews):
    settings = {"data.source": reviews, "data.public": True, "evaluation.on": "server"}
    settings |= {"model.name": str(save_tiny(tmp_path / "tiny", "gpt2")), "runtime.workers": 0}
    settings |= {"federation.rounds": 4, "evaluation.every": 2, "data.train_rows": 100}
    check = """
titles = {axes.get_title(loc="left") for axes in result.plot().axes}
assert titles >= {"Loss", "ε spent", "Clip norm"}
assert better.privacy["epsilon"] <= 3 < result.privacy["epsilon"]
"""
    client = prepared("2-private-language-model", tmp_path, {"SETTINGS": settings}, check)
    notebook = client.execute()
    assert len(shown(notebook, "image/png")) == len(shown(notebook, "text/html")) == 1


def test_the_own_data_notebook_survives_an_interrupt_and_a_second_run(tmp_path):
    settings = {"model.name": str(save_tiny(tmp_path / "tiny")), "data.max_length": 32}
    settings |= {"data.train_rows": 200, "data.test_rows": 100, "federation.clients": 2}
    small = {"SETTINGS": settings | {"runtime.workers": 1}, "EPSILONS": [1, 3]}
    check = 'assert [round(row["epsilon"]) for row in comparison.table()] == [1, 3]'
    client = prepared("3-your-own-data", tmp_path, small, check)
    cells = client.nb.cells
    training = next(i for i, cell in enumerate(cells) if "fedpriv.run(" in cell.source)
    with client.setup_kernel():
        kernel = psutil.Process(client.km.provisioner.pid)
        for index, cell in enumerate(cells):
            if index == training:
                client.kc.execute(cell.source, stop_on_error=False)
                deadline = time.monotonic() + 120
                while len(kernel.children(recursive=True)) < 3 and time.monotonic() < deadline:
                    time.sleep(0.05)
                started = kernel.children(recursive=True)
                kernel.send_signal(signal.SIGINT)
            client.execute_cell(cell, index)
        assert len(started) >= 3
        assert list(filter(is_alive, [*started, *kernel.children(recursive=True)])) == []
    assert len(list(tmp_path.glob("runs/2*/result.json"))) == 1, "the first try was cut short"
    assert "together they cost ε = 4" in shown(client.nb, "text/html")[-1]
    assert len(shown(client.nb, "image/png")) == 1
