"""From a folder of private files to predictions, and a search for what that leaves behind."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import fedpriv
from fedpriv.data.demo import demo_table
from fedpriv.data.tokenising import load_tokenizer
from fedpriv.data.writing import table_bytes
from tests.tiny_models import save_tiny

SECRET_WORD, SECRET_PERSON = "Quillfeather", "QX-4471"
PEOPLE = {"privacy.unit": "person", "data.person": "patient_id"}
CLIENTS = {"privacy.unit": "client", "privacy.trust": "central"}


def write_branches(folder, change=lambda text, label: (text, label)):
    """Three formats, and one branch with a single row."""
    table = demo_table("train", 151)
    rows = [
        [f"{SECRET_PERSON}-{number // 3}", *change(f"{SECRET_WORD} {text}", label)]
        for number, (text, label) in enumerate(
            zip(*map(table.column, table.names[:2]), strict=True)
        )
    ]
    parts = {"north.xlsx": rows[:90], "south.csv": rows[90:150], "west.jsonl": rows[150:]}
    folder.mkdir(exist_ok=True)
    for name, part in parts.items():
        path = folder / name
        path.write_bytes(table_bytes(path.suffix, ["patient_id", "text", "label"], part))
    return folder


@pytest.fixture
def experiment(tmp_path):
    save_tiny(tmp_path / "tiny")
    write_branches(tmp_path / "private-ward")
    (tmp_path / "e.toml").write_text(
        'data = {source = "private-ward", max_length = 64}\nmodel.name = "tiny"\n'
        "federation.rounds = 3\n"
    )
    return tmp_path / "e.toml"


def test_no_row_is_left_in_the_run_folder_the_terminal_or_a_cache(experiment, tmp_path):
    left = {}
    # Ray's socket paths must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as scratch:
        places = ("HOME", "TMPDIR", "RAY_TMPDIR", "HF_HOME", "XDG_CACHE_HOME")
        environment = os.environ | dict.fromkeys(places, scratch) | {"HF_HUB_OFFLINE": "1"}
        for command in (
            ["run", experiment, "--out", "run", "--set", "runtime.workers=1"],
            ["evaluate", "run", tmp_path / "private-ward" / "north.xlsx"],
        ):
            line = [sys.executable, "-m", "fedpriv", *command]
            done = subprocess.run(line, cwd=scratch, env=environment, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
            left[command[0]] = done.stdout + done.stderr
        files = filter(Path.is_file, Path(scratch).rglob("*"))
        left |= {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}

    tokens = load_tokenizer(str(tmp_path / "tiny"))(SECRET_WORD)["input_ids"][1:-1]
    secrets = [SECRET_WORD.encode(), SECRET_PERSON.encode(), SECRET_PERSON.lower().encode()]
    secrets += [np.array(tokens, kind).tobytes() for kind in (np.int32, np.int64)]
    secrets += [str(tokens)[1:-1].encode()]
    assert {"run/result.json", "run/report.html", "run/model/README.md"} <= left.keys()
    assert [name for name, content in left.items() if any(s in content for s in secrets)] == []
    for name, content in left.items():
        if name.startswith("run/model/"):
            assert b"private-ward" not in content and str(tmp_path).encode() not in content, name
    assert b"'patient_id' looks like a person's id" in left["run"]


def numbers_in(value, place=""):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers_in(inner, f"{place}/{key}")
    elif isinstance(value, int | float):
        yield place, value


def released_numbers(result):
    """Every number in result.json and the checkpoint, by its place."""
    checkpoint = result.folder / "checkpoint.safetensors"
    with safe_open(checkpoint, "numpy") as file:
        stored = {key: json.loads(text) for key, text in file.metadata().items()}
    tensors = {name: float(array.sum()) for name, array in load_file(checkpoint).items()}
    everything = {"result": json.loads((result.folder / "result.json").read_bytes())}
    return dict(numbers_in(everything | {"state": stored, "tensors": tensors}))


@pytest.mark.parametrize("unit", [{}, PEOPLE, CLIENTS], ids=["record", "person", "client"])
@pytest.mark.usefixtures("repeatable_secrets")
def test_every_number_that_depends_on_the_rows_is_noised(experiment, tmp_path, capsys, unit):
    """An exact number would repeat on the same rows, and change with other rows."""
    settings = unit | {"runtime.workers": 0, "privacy.epsilon": 500, "model.tune": "head"}
    classes = settings["data.labels"] = ["account", "billing", "delivery", "fault"]
    labels = iter(classes * 2 + ["fault"] * 200)
    other = write_branches(tmp_path / "other", lambda text, _: (text[:30], next(labels)))
    seen, printed = [], []
    for number, source in enumerate([{}, {}, {"data.source": str(other)}]):
        result = fedpriv.run(experiment, settings | source, out=tmp_path / str(number))
        seen.append(released_numbers(result))
        printed.append(set("".join(capsys.readouterr()).splitlines()))
    first, again, changed = seen
    exact = {
        place: (value, changed.get(place))
        for place, value in first.items()
        if value == again.get(place) and value != changed.get(place)
    }
    # Estimates are cut off at their limits and rounded, so they can agree by chance.
    estimates = re.compile(r"/scores/(classes|confusion|intervals)/|majority_baseline")
    assert {place: v for place, v in exact.items() if not estimates.search(place)} == {}
    # The holder's note on cut texts is rounded, and says so.
    telling = (printed[0] & printed[1]) - printed[2]
    assert [line for line in telling if not re.search("noised|of the texts", line)] == []
    assert first["/result/metrics/accuracy"] != again["/result/metrics/accuracy"]
    assert result.details.keys() == {"scores"} and result.details["scores"]["noised"]
    assert result.history[0].keys() <= {"round", "epsilon", "clip_norm"}


@pytest.mark.usefixtures("repeatable_secrets")
def test_noised_scores_come_near_the_exact_ones_that_a_holder_gets(tmp_path):
    table = demo_table("train", 3000)
    rows = list(zip(table.column("text"), table.column("label"), strict=True))
    for name, part in {"train": rows[:1000], "test": rows[1000:]}.items():
        (tmp_path / f"{name}.csv").write_bytes(table_bytes(".csv", ["text", "label"], part))
    model = {"model.name": save_tiny(tmp_path / "tiny"), "data.max_length": 48}
    settings = {"data.source": tmp_path, "federation.clients": 3, "runtime.workers": 0}
    result = fedpriv.run("demo", settings | model, out=tmp_path / "run", quiet=True)
    exact = fedpriv.TrainedModel(result).evaluate(tmp_path / "test.csv").metrics
    for name, (low, high) in result.details["scores"]["intervals"].items():
        assert low <= exact[name] <= high and result.metrics[name] != exact[name], name
