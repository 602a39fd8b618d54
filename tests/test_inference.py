import csv
import io
import json
import re
import shutil

import numpy as np
import openpyxl
import pandas
import pytest
from typer.testing import CliRunner

from fedpriv.cli.models import app
from fedpriv.errors import FedprivError
from fedpriv.experiment.defaults import with_model
from fedpriv.experiment.files import experiment_from
from fedpriv.inference import TrainedModel
from fedpriv.runs.card import write_model_card
from fedpriv.runs.result import Result
from fedpriv.training.tasks import load_task
from tests.tiny_models import save_tiny

LABELS = ["<b>", "=1+1", "007"]
TEXTS = ["late again", "NA", "a text that goes on well past the limit of tokens", "=HYPERLINK(1)"]


def exported_run(folder, tune, task="classification"):
    """A run folder whose model has random trained weights."""
    base = save_tiny(folder / "base", "gpt2" if task == "causal-lm" else "bert")
    settings = {"data.source": "t.csv", "data.text": "body", "data.max_length": 24}
    settings |= {"model.name": str(base), "model.tune": tune, "model.task": task}
    experiment = with_model(experiment_from(settings))
    trained = load_task(experiment.model, LABELS if task == "classification" else (), seed=0)
    random = np.random.default_rng(0)
    parameters = {
        name: value + random.normal(0, 0.2, value.shape).astype(np.float32)
        for name, value in trained.initial_parameters().items()
    }
    result = Result(folder / "run", {}, {"epsilon": None}, [], settings=experiment.settings())
    trained.export(parameters, result.model)
    write_model_card(result)
    shutil.rmtree(base)
    return result


def run_cards_example(result, texts):
    card = (result.model / "README.md").read_text("utf-8")
    example = re.search(r"```python\nfolder, texts = .*?\n(.*)```", card, re.S)[1]
    names = {"folder": str(result.model), "texts": texts}
    exec(example, names)
    return names


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return exported_run(tmp_path_factory.mktemp("classifier"), "full")


@pytest.fixture
def table(tmp_path):
    rows = zip(["01", "02", "03", "04"], TEXTS, [*LABELS, " <B> "], strict=True)
    with (tmp_path / "new.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["id", "Body ", "label"], *rows])
    return tmp_path / "new.csv"


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("tune", ["head", "lora", "full"])
def test_the_cards_example_predicts_the_same_without_fedpriv(tmp_path, tune):
    result = exported_run(tmp_path, tune)
    theirs = run_cards_example(result, TEXTS)["probabilities"].detach().numpy()
    ours = TrainedModel(result).predict(TEXTS)
    assert np.array([list(row.values())[1:] for row in ours]) == pytest.approx(theirs, abs=1e-4)
    assert [row["predicted_label"] for row in ours] == [LABELS[i] for i in theirs.argmax(axis=1)]
    assert theirs.std(axis=0).max() > 1e-3, "the texts must matter"


def test_a_language_model_continues_a_prompt_as_transformers_does(tmp_path, table):
    result = exported_run(tmp_path, "lora", "causal-lm")
    theirs = run_cards_example(result, ["Once"])["continued"]
    assert (
        command("predict", result.folder, "--prompt", "Once").stdout_bytes.decode() == theirs + "\n"
    )
    scores = json.loads(command("evaluate", result.folder, table, "--json").stdout)["metrics"]
    assert scores["perplexity"] == pytest.approx(np.exp(scores["loss"]))


def test_predictions_stand_beside_the_rows_and_no_cell_is_a_formula(classifier, table):
    printed = command("predict", classifier.folder, table)
    rows = list(csv.DictReader(io.StringIO(printed.stdout)))
    assert list(rows[0]) == ["id", "Body", "label", "predicted_label"] + [
        f"probability_{label}" for label in LABELS
    ]
    assert [row["Body"] for row in rows] == [*TEXTS[:3], "'=HYPERLINK(1)"]
    assert "cuts off the end of about 25%" in printed.stderr

    out = table.with_suffix(".xlsx")
    command("predict", classifier.model, table, "--out", out)
    cells = list(openpyxl.load_workbook(out).active.iter_rows(min_row=2))
    assert [(row[0].value, row[1].value) for row in cells][3] == ("04", "=HYPERLINK(1)")
    assert [cell.data_type for cell in cells[1]] == ["s"] * 4 + ["n"] * 3
    assert cells[0][4].value == float(rows[0]["probability_<b>"])


def test_an_empty_text_gets_no_label_and_no_column_is_replaced(classifier, tmp_path):
    path = tmp_path / "again.jsonl"
    path.write_text('{"note": "", "predicted_label": "x"}\n{"note": "hi", "predicted_label": "y"}')
    empty, filled = TrainedModel(classifier, text="note").predict_file(path)
    assert (empty["predicted_label"], empty["predicted_label_2"]) == ("x", None)
    assert filled["predicted_label_2"] in LABELS


def test_predict_overwrites_nothing(classifier, table):
    before = table.read_bytes()
    with pytest.raises(FedprivError, match="is not overwritten"):
        command("predict", classifier.folder, table, "--out", table)
    assert table.read_bytes() == before


def test_evaluate_is_exact_and_stores_nothing(classifier, table):
    def files():
        everything = [*classifier.folder.rglob("*"), *table.parent.rglob("*")]
        return {path: path.stat().st_mtime_ns for path in everything}

    before, truth = files(), [*LABELS, "<b>"]
    scores = json.loads(command("evaluate", classifier.folder, table, "--json").stdout)["metrics"]
    predicted = list(zip(TrainedModel(classifier).predict(TEXTS), truth, strict=True))
    assert scores["accuracy"] == np.mean([row["predicted_label"] == y for row, y in predicted])
    loss = -np.mean([np.log(row[f"probability_{y}"]) for row, y in predicted])
    assert scores["loss"] == pytest.approx(loss, rel=1e-3)
    assert "<b> " in command("evaluate", classifier.folder, table).stdout
    assert files() == before


def test_faults_are_named(classifier, tmp_path):
    (tmp_path / "t.csv").write_text("body,label\nx,007\ny,7\n")
    with pytest.raises(FedprivError, match=r"t\.csv, line 3: the label '7' is not one of"):
        TrainedModel(classifier).evaluate(tmp_path / "t.csv")
    with pytest.raises(FedprivError, match=r"no column 'note' \(--text\).*--columns"):
        TrainedModel(classifier, text="note").predict_file(tmp_path / "t.csv")
    with pytest.raises(FedprivError, match="No run began"):
        TrainedModel(tmp_path)


def test_a_fault_in_the_file_is_found_before_the_model_is_loaded(classifier, table, monkeypatch):
    monkeypatch.delattr("fedpriv.training.tasks.load_exported")
    with pytest.raises(FedprivError, match=r"Did you mean .*new\.csv"):
        TrainedModel(classifier).predict_file(table.with_name("nwe.csv"))
    with pytest.raises(FedprivError, match="no column 'topic'"):
        TrainedModel(classifier, label="topic").evaluate(table)


def test_a_column_is_taken_for_texts_and_a_table_is_not(classifier):
    model, frame = TrainedModel(classifier), pandas.DataFrame({"body": ["late", None, 7]})
    assert model.predict(frame["body"]) == model.predict(["late", "", "7"])
    for table in (frame, frame.to_dict("records"), frame.to_dict("list"), classifier.folder):
        with pytest.raises(FedprivError, match="takes texts"):
            model.predict(table)


def test_a_long_file_shows_progress_and_gives_the_same(classifier, table, monkeypatch):
    whole = command("evaluate", classifier.folder, table, "--json")
    monkeypatch.setattr("fedpriv.inference.ROWS_SCORED_AT_ONCE", 3)
    parts = command("evaluate", classifier.folder, table, "--json")
    assert json.loads(parts.stdout)["metrics"] == pytest.approx(json.loads(whole.stdout)["metrics"])
    assert "row 4/4" in parts.stderr and "about 25%" in parts.stderr
