"""Files as each format's first release wrote them. Never rewrite them: add a folder instead."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fedpriv
from fedpriv.deployment.ledger import Budget, Ledger
from fedpriv.experiment.files import load_experiment
from fedpriv.runs.checkpoint import load_checkpoint
from fedpriv.runs.report import report_page
from fedpriv.vertical.fixed_point import decode
from fedpriv.vertical.shares import Share


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored"))


def test_a_stopped_run_goes_on_to_the_result_that_was_stored(stored):
    finished, stopped = fedpriv.Result.load(stored / "finished"), stored / "stopped"
    assert "NOT protected" in report_page(finished)
    assert load_experiment(stopped / "experiment.toml") == load_checkpoint(stopped).experiment
    resumed = fedpriv.resume(stopped, quiet=True)
    assert resumed.privacy["epsilon"] == pytest.approx(finished.privacy["epsilon"], rel=1e-3)
    assert resumed.metrics == pytest.approx(finished.metrics, abs=0.02)


def test_a_ledger_keeps_its_charges_and_replies(stored):
    ledger = Ledger(stored / "ledgers", "clinic")
    assert ledger.spent("record") == Budget(2.5, 1e-5)
    again = {"stage": "train", "attempt": 1, "request": "r", "compute": None}
    assert ledger.answer(ledger.entries()[0].charge, Budget(3, 1e-4), **again) == b"reply"


def test_vertical_shares_still_add_up_to_small_weights(stored):
    first, second = (Share.load(stored / "vertical", party) for party in ("first", "second"))
    weights = decode(np.concatenate(first.weights) + np.concatenate(second.weights))
    assert first.about.run == second.about.run
    assert len(weights) == 31 and 0 < np.abs(weights).max() < 0.1
