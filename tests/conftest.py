import itertools
import os
from pathlib import Path

import pytest

from fedpriv.privacy.randomness import Randomness


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    from tests.tiny_models import save_tiny

    return str(save_tiny(tmp_path_factory.mktemp("tiny-bert"), "bert"))


@pytest.fixture
def small(tiny_bert):
    """Overrides that turn the demo recipe into a run of a second, inside this process."""
    return {
        "model.name": tiny_bert,
        "data.train_rows": 60,
        "data.test_rows": 24,
        "data.max_length": 16,
        "federation.clients": 3,
        "federation.rounds": 3,
        "runtime.workers": 0,
    }


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("FEDPRIV_DATA")
    if not folder or not Path(folder, "ag_news").is_dir():
        pytest.skip("FEDPRIV_DATA does not name a folder with the real data sets")
    return Path(folder)


@pytest.fixture
def repeatable_secrets(monkeypatch):
    """For statistical checks: each secret stream is new, but the same whenever the test runs."""
    numbers = itertools.count()
    monkeypatch.setattr(Randomness, "secret", lambda: Randomness.seeded("test", next(numbers)))
