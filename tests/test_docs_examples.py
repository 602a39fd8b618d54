"""Do what each page of the manual says, block by block, in a folder of its own.

`sh` and `console` blocks are typed, and `python` blocks run as one script. A `toml` block that
begins with a file's name is saved; any other is run as settings of the demo. `text` is only shown.
"""

import glob
import json
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from safetensors.numpy import load_file
from typer.testing import CliRunner

import fedpriv
from fedpriv.cli.main import app
from fedpriv.experiment import files
from fedpriv.simulations.simulator import Simulator
from fedpriv.simulations.workers import InProcess
from tests.deployment.loopback import free_port
from tests.manual import NEWS, PAGES, blocks, tickets, write_notes, write_table
from tests.processes import Family, flower_settings
from tests.vertical.parties import needs_spu

# Blocks that are left out: a page, a pattern that the block holds, and the reason.
NOT_RUN = [
    ("README.md", r"\./test", "these set up .venv and run the tests"),
    ("docs/deployment.md", r"pip ", "scripts/check-install runs these, as they need downloads"),
    ("docs/defaults.md", r"-m benchmarks", "a benchmark takes many minutes"),
    ("docs/benchmarks/.*", r"", "a benchmark takes many minutes"),
]
SCRIPTED = set()


class Reader:
    """Plain `fedpriv` commands run in this process, which saves importing torch for each."""

    def __init__(self, page, family):
        self.page, self.family = page, family
        self.names, self.said, self.results, self._exports = {}, {}, [], []

    def follow(self, *changes):
        """Each change is a pattern and its replacement, for what differs on one machine."""
        assert all(re.search(pattern, PAGES[self.page], re.M) for pattern, _ in changes)
        for block in runnable(self.page):
            for pattern, replacement in changes:
                block = block._replace(text=re.sub(pattern, replacement, block.text, flags=re.M))
            if block.language == "python":
                exec(block.text, self.names)
            elif block.language == "toml":
                self._use_settings(block.text)
            for command in block.commands:
                self.said[command] = self.type(command)

    def type(self, command):
        if command.startswith("fedpriv ") and not re.search(r"[|&<>$]", command):
            words = shlex.split(command, comments=True)[1:]
            words = [name for word in words for name in glob.glob(word) or [word]]
            done = CliRunner().invoke(app, words, catch_exceptions=False)
            assert done.exit_code == 0, f"{command}\n{done.output}"
            return done.stdout
        status, output = self.family.run(["bash", "-ec", "\n".join([*self._exports, command])])
        assert status == 0, f"{command}\n{output}"
        if command.startswith("export "):
            self._exports.append(command)
        return output

    def output_of(self, start):
        return next(said for command, said in self.said.items() if command.startswith(start))

    def _use_settings(self, text):
        if named := re.match(r"# (\S+\.toml)\n", text):
            Path(named[1]).write_text(text)
        else:
            self.results.append(fedpriv.run("demo", tomllib.loads(text), quiet=True))


def runnable(page):
    left_out = [pattern for pages, pattern, _ in NOT_RUN if re.fullmatch(pages, page)]
    return [
        block
        for block in blocks(page)
        if block.language != "text" and not any(re.search(p, block.text) for p in left_out)
    ]


def on_page(page):
    SCRIPTED.add(page)
    return pytest.mark.parametrize("reader", [page], indirect=True)


@pytest.fixture
def reader(request, tiny_bert, tmp_path, monkeypatch):
    """Recipes get a tiny model and few rows. Other experiments keep the real default model."""
    shrunk = {}
    for name, path in files.recipes().items():
        recipe = tomllib.loads(path.read_text("utf-8"))
        recipe["data"] |= {"train_rows": 200, "test_rows": 40, "max_length": 16}
        recipe["model"]["name"] = tiny_bert
        recipe.setdefault("federation", {})["rounds"] = 3
        shrunk[name] = tmp_path / path.name
        shrunk[name].write_text(tomli_w.dumps(recipe))
    monkeypatch.setattr(files, "recipes", lambda: shrunk)
    monkeypatch.setattr(Simulator, "workers", lambda *_, **__: InProcess())
    for split in ("train", "test"):
        rows = [row[:2] for row in tickets(200, split)]
        write_table(tmp_path / "ag_news" / f"{split}.parquet", ["text", "label"], rows)
    monkeypatch.setenv("FEDPRIV_DATA", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    columns, rows = ["message", "topic", "customer_id"], tickets(460)
    for start, name in enumerate(["branches/north.csv", "branches/south.xlsx"]):
        write_table(Path(name), columns, rows[start:450:2])
    write_table(Path("new.csv"), columns, rows[450:])
    # Several sites on few cores would otherwise spend most of their time waiting for threads.
    family = Family(**flower_settings(tmp_path), OMP_NUM_THREADS="1")
    with family, torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield Reader(request.param, family)


def run_tickets():
    """The run that the README makes, which later pages go on from."""
    data = {"source": "branches", "text": "message", "label": "topic"}
    return fedpriv.run("demo", {"data": data}, out="runs/tickets", quiet=True)


def test_no_block_is_passed_over_unnoticed():
    for page in PAGES:
        assert page in SCRIPTED or not runnable(page), f"{page} needs a test here"
        for block in blocks(page):
            assert block.language in ("sh", "console", "python", "toml", "text"), (page, block)
            assert block.language != "text" or not re.search(r"^fedpriv ", block.text, re.M)
    for pages, pattern, _ in NOT_RUN:
        texts = [b.text for page in PAGES if re.fullmatch(pages, page) for b in blocks(page)]
        assert any(re.search(pattern, text) for text in texts), f"{pages} has no {pattern}"


@on_page("README.md")
def test_the_readme_leads_from_files_to_predictions(reader):
    reader.follow()
    assert fedpriv.Result.load("runs/tickets").privacy["protected"]
    header, *rows = reader.output_of("fedpriv predict").splitlines()
    assert "predicted_label" in header and len(rows) == 10


@on_page("docs/your-data.md")
def test_your_data_is_read_as_its_page_says(reader, tiny_bert):
    rows = [(label, text[:9], text[9:]) for text, label, _ in tickets(250)]
    write_table(Path("news.csv"), rows[0], rows[1:])
    reader.follow((r"^# tickets.toml\n", rf"\g<0>model.name = '{tiny_bert}'\n"))
    joined, people = reader.results
    assert joined.settings["data.text"] == ["title", "body"] and people.privacy["unit"] == "person"


@on_page("docs/privacy.md")
def test_plans_have_the_budget_that_they_are_given(reader):
    reader.follow()
    assert re.search(r"ε = (1\b|0\.99)", reader.output_of("fedpriv plan"))


@on_page("docs/settings.md")
def test_the_example_of_settings_runs(reader):
    write_notes(Path("tickets.csv"), 250)
    reader.follow()
    assert 1.9 < reader.results[0].privacy["epsilon"] <= 2


@on_page("docs/secure-aggregation.md")
def test_the_example_of_masks_runs(reader):
    reader.follow()
    assert reader.results[0].privacy["trust"] == "distributed"


@on_page("docs/coming-from.md")
def test_one_client_gives_ordinary_dp_sgd(reader):
    reader.follow()
    assert fedpriv.Result.load(*Path("runs").iterdir()).settings["federation.clients"] == 1


@on_page("docs/audit.md")
def test_the_audit_passes(reader):
    reader.follow(("fedpriv audit ag-news", r"\g<0> --canaries 200"))
    assert "Passed" in reader.output_of("fedpriv audit")


def test_no_flower_project_is_made_where_flower_cannot_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/opt/my env")
    with pytest.raises(fedpriv.FedprivError, match="has a space"):
        app(["init", "--flower", "--out", str(tmp_path / "project")], standalone_mode=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(" " in sys.prefix, reason="Flower does not run from a path with a space")
@on_page("docs/running.md")
def test_flwr_run_gives_the_simulators_result_and_names_the_right_flag(reader):
    reader.follow()
    assert Path("my-project/runs/flower/result.json").exists(), reader.output_of("flwr run")
    flower = fedpriv.Result.load("my-project/runs/flower")
    own = fedpriv.run("ag-news", {"privacy.epsilon": 1, "seed": 2}, quiet=True)
    assert flower.privacy == own.privacy and flower.metrics == pytest.approx(own.metrics, abs=1e-3)
    assert sorted(os.listdir(flower.folder)) == sorted(os.listdir(own.folder))
    assert "'num-supernodes=10 client-" in reader.type("flwr run my-project --stream")


@on_page("docs/using-the-model.md")
def test_a_model_predicts_the_same_by_every_route(reader):
    run_tickets()
    reader.follow()
    names = reader.names
    (ours,) = fedpriv.TrainedModel("runs/tickets").predict(["Where is my parcel?"])
    assert names["probabilities"][0].tolist() == pytest.approx([*ours.values()][1:], abs=1e-4)
    assert Path("labelled.xlsx").exists() and len(names["rows"]) == 10
    printed = json.loads(reader.output_of("fedpriv evaluate runs/tickets new.csv --metric"))
    assert printed["metrics"]["accuracy"] == names["scores"].metrics["accuracy"]


@on_page("docs/reports.md")
def test_sweeps_are_compared(reader):
    run_tickets()
    reader.follow()
    assert {"roc_auc", "matthews_correlation"} <= reader.results[0].metrics.keys()
    assert len(Path("compared.csv").read_text("utf-8").splitlines()) == 1 + 3 + 1
    assert len(reader.names["comparison"].table()) == 3


@on_page("docs/python.md")
def test_your_own_client_learns_with_and_without_privacy(reader, repeatable_secrets):
    reader.follow()
    plain, private = reader.names["plain"], reader.names["private"]
    assert private.privacy["epsilon"] <= 3 and private.metrics["error"] < 0.15
    assert plain.metrics["loss"] == pytest.approx(1, abs=0.3)


@on_page("docs/engine.md")
def test_your_own_loop_learns(reader, repeatable_secrets, capsys):
    reader.follow()
    model, x, y = (reader.names[name] for name in ("model", "x", "y"))
    assert re.fullmatch(r"ε = 1\.\d\d\n", capsys.readouterr().out)
    assert (model(x).argmax(1) == y).float().mean() > 0.8
    sent = [value.numpy().copy() for value in model.state_dict().values()]
    received, rows, _ = reader.names["PrivateClient"]().fit(sent, {})
    assert rows == 2000
    assert not any(np.array_equal(*pair) for pair in zip(sent, received, strict=True))


@on_page("docs/architecture.md")
def test_an_added_rule_strategy_and_task_do_their_work(reader):
    reader.follow()
    names = reader.names
    gradients = 2 * names["x"]
    clipped = gradients / gradients.norm(dim=1, keepdim=True).clamp_min(1)
    torch.testing.assert_close(names["sums"].flat[0], clipped.sum(0), atol=1e-4, rtol=1e-4)
    assert not names["engine"].one_by_one

    halved = fedpriv.run("demo", strategy=names["FedAvg"](), quiet=True)
    assert names["result"].privacy == halved.privacy and names["result"].metrics != halved.metrics

    assert (names["predictions"].probabilities.argmax(1) == names["prepared"].labels).all()
    names["task"].export(names["start"], Path())
    assert load_file("model.safetensors").keys() == {"weight", "bias"}


@on_page("docs/deployment.md")
def test_three_sites_go_from_install_to_predictions(reader):
    write_notes(Path("notes.csv"))
    # What people send each other.
    Path("federation.json").symlink_to("server/federation.json")
    for site in ("hospital-a", "hospital-b", "hospital-c"):
        Path(f"{site}.application.json").symlink_to(f"{site}/{site}.application.json")
    reader.follow(
        ("--host fl.example.org", f"--host 127.0.0.1 --listen 127.0.0.1 --port {free_port()}"),
        (r"^fedpriv site run .*", r"\g<0> >>sites.log 2>&1 &"),
        (r"^fedpriv server run .*", r"\g<0> --wait 300"),
        (
            r"^(fedpriv site \w+ hospital-)a(.*)",
            lambda found: "\n".join(found[1] + site + found[2] for site in "abc"),
        ),
    )
    result = fedpriv.Result.load("runs/first")
    assert result.privacy["protected"] and result.settings["federation.clients"] == 3
    assert all(label in Path("labelled.csv").read_text() for label in NEWS.values())
    assert "intfloat/e5-small-v2" in reader.output_of("fedpriv site record hospital-c")


@needs_spu
@on_page("docs/vertical.md")
def test_two_parties_simulate_train_and_predict(reader):
    values = np.random.default_rng(0).normal(size=(120, 9)).round(2)
    rows = [[f"c{n}", *row, "yes" if row[0] + row[8] > 0 else "no"] for n, row in enumerate(values)]
    first = ["age", "job", "marital", "education", "default", "balance", "housing", "loan"]
    write_table(Path("bank-full.csv"), ["id", *first, "duration", "y"], rows)
    for party, table, names, part in [
        ("bank", "customers.csv", ["customer", "age"], [row[:2] for row in rows]),
        (
            "insurer",
            "policies.xlsx",
            ["customer_no", "car", "claimed"],
            [r[::9] + r[10:] for r in rows],
        ),
    ]:
        write_table(Path(party, table), names, part)
        write_table(Path(party, "new.csv"), names, part[:5])
    reader.follow(
        ("localhost:7411", f"127.0.0.1:{free_port()}"),
        # Each party works in its own folder, and both at once.
        (
            r"^(.*) job.toml (.* --as bank .*)\n(.*) job.toml (.*)",
            r"(cd bank; \1 ../job.toml \2) & (cd insurer; \3 ../job.toml \4); wait $!",
        ),
        (r"^fedpriv vertical simulate bank-full.*", r"\g<0> --set training.epochs=5"),
        (r"^\[second\]", "[training]\nepochs = 5\n[second]"),
    )
    assert reader.names["result"].metrics["auc"] == 0.98788
    assert fedpriv.Result.load("insurer/run").metrics["auc"] > 0.9
    assert len(Path("insurer/scores.csv").read_text().splitlines()) == 1 + 5
