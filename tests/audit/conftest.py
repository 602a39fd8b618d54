import pytest

from tests.audit.recording import LABELS, write_rows
from tests.tiny_models import save_tiny


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Makes the settings of a small private job on a file, from those that matter to a test."""
    folder = tmp_path_factory.mktemp("audit")
    source = write_rows(folder / "rows.csv")
    models = {name: save_tiny(folder / name, name) for name in ("bert", "albert", "gpt2")}

    def settings(unit="record", trust="local", model="bert", tune="head", **more):
        is_lm = model == "gpt2"
        common = {
            "data.source": str(source),
            "data.labels": None if is_lm else LABELS,
            "data.person": "user" if unit == "person" else None,
            "data.max_length": 24,
            "federation.clients": 3,
            "federation.rounds": 3,
            "model.name": str(models[model]),
            "model.task": "causal-lm" if is_lm else "classification",
            "model.tune": tune,
            "privacy.unit": unit,
            "privacy.trust": trust,
        }
        return common | {key.replace("__", "."): value for key, value in more.items()}

    return settings
