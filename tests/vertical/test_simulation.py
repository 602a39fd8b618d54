"""Whole simulations, against plaintext models that share no code with fedpriv."""

import importlib.metadata
import json
import os
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy.special import expit
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from typer.testing import CliRunner

from fedpriv.cli.vertical import app
from fedpriv.errors import FedprivError
from fedpriv.runs.result import Result
from fedpriv.vertical import simulate
from fedpriv.vertical.job import load_job
from tests.vertical.parties import needs_spu


def raw_file(name):
    path = Path(os.environ.get("FEDPRIV_DATA", "/nonexistent"), "raw", name)
    if not path.is_file():
        pytest.skip(f"raw/{name} is not under $FEDPRIV_DATA")
    return path


def assert_as_good_as_scikit_learn(result, x, y):
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=42)
    columns = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    model = make_pipeline(columns, LogisticRegression(max_iter=1000)).fit(x, y)
    scores = model.predict_proba(x_test)[:, 1]
    assert result.metrics["auc"] == pytest.approx(roc_auc_score(y_test, scores), abs=0.005)
    assert result.metrics["loss"] == pytest.approx(log_loss(y_test, scores), rel=0.03)


@needs_spu
def test_the_tutorial_gives_the_plaintext_auc_and_weights(tmp_path):
    command = ["simulate", "breast-cancer", "--set", "open=model", "--out", str(tmp_path)]
    outcome = CliRunner().invoke(app, command, catch_exceptions=False)
    assert "Secure: AUC 0.98788" in outcome.stdout and "step 10/10" in outcome.stderr

    x, y = load_breast_cancer(return_X_y=True)
    x = np.c_[(x - x.min()) / (x.max() - x.min()), np.ones(len(x))]
    x, _, y, _ = train_test_split(x, y, test_size=0.2, random_state=42)
    expected = np.zeros(31)
    for _ in range(10):
        expected -= 0.01 * (expit(x @ expected) - y) @ x / len(x)
    result = Result.load(tmp_path)
    first, second = json.loads((result.model / "weights.json").read_text())["parties"].values()
    weights = [term["weight"] for part in (first, second) for term in part["columns"].values()]
    np.testing.assert_allclose([*weights, second["offset"]], expected, atol=2e-5)
    assert len(first["columns"]) == 15 and result.metrics["auc"] == 0.98788
    assert list(result.details["roc"]) == ["Secure", "Plaintext, same steps"]
    assert "Against plaintext" in (tmp_path / "report.html").read_text()
    assert load_job(tmp_path / "job.toml").settings() == result.settings


@needs_spu
def test_the_defaults_converge_on_breast_cancer(tmp_path):
    result = simulate("breast-cancer-raw", out=tmp_path)
    assert_as_good_as_scikit_learn(result, *load_breast_cancer(return_X_y=True, as_frame=True))
    names = sorted(path.name for path in result.model.iterdir())
    assert names == ["first.share.safetensors", "second.share.safetensors"]


@needs_spu
def test_the_defaults_converge_on_bank_marketing(tmp_path):
    table = pandas.read_csv(path := raw_file("bank-full.csv"), sep=";", index_col="id")
    result = simulate(path, label="y", first=list(table.columns[:8]), out=tmp_path)
    assert_as_good_as_scikit_learn(result, table.drop(columns="y"), table["y"])
    assert result.settings["second.id"] == "id"


@needs_spu
def test_the_defaults_converge_on_adult(tmp_path):
    names = list("abcdefghijklmny")
    table = pandas.read_csv(path := raw_file("adult.data"), names=names)
    result = simulate(path, label="y", first=names[:4], settings={"columns": names}, out=tmp_path)
    assert_as_good_as_scikit_learn(result, table.drop(columns="y"), table["y"])


@needs_spu
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"table": "t.csv"}, "Name the label with --label"),
        ({"first": ["radius"]}, "no column 'radius'"),
        ({"first": ["benign"]}, "cannot be one of the first party's"),
        ({"label": "worst area"}, "exactly two values"),
        ({"settings": {"test_fraction": 0.001}}, "one value in all 1 held-out rows"),
        ({"python": "/bin/false"}, "ended with status 1"),
    ],
)
def test_a_refused_simulation_leaves_no_folder(tmp_path, arguments, message):
    with pytest.raises(FedprivError, match=message):
        simulate(**{"table": "breast-cancer", "out": tmp_path / "run"} | arguments)
    assert not list(tmp_path.iterdir())


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    with pytest.raises(FedprivError, match=r"Python 3\.11 only.*pip install \"\.\[vertical\]\""):
        simulate("breast-cancer")
