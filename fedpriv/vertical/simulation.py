"""Both parties as two processes on this machine, from one table, beside a plaintext model."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.data.tables import Table
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import chosen
from fedpriv.runs.folder import check_unused
from fedpriv.runs.progress import Progress
from fedpriv.runs.result import Result
from fedpriv.vertical.holding import for_training, read_party_table
from fedpriv.vertical.job import Job, job_from
from fedpriv.vertical.keys import make_keys
from fedpriv.vertical.link import Credentials, listen
from fedpriv.vertical.messages import Request
from fedpriv.vertical.plaintext import compare
from fedpriv.vertical.processes import require_spu, run_parties
from fedpriv.vertical.results import run_folder, save_run

TUTORIAL, TUTORIAL_DATA = "breast-cancer", "breast-cancer-raw"
TUTORIAL_SETTINGS = {
    "first.standardize": False,
    "second.standardize": False,
    "training.optimizer": "sgd",
    "training.epochs": 10,
    "training.learning_rate": 0.01,
    "training.l2": 0.0,
}
# With one table, both parties must read it alike.
_READING = ("columns", "encoding", "delimiter", "sheet", "decimal")


def simulate(
    table: str | os.PathLike[str],
    *,
    label: str | None = None,
    first: Sequence[str] | None = None,
    id: str | None = None,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    python: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Result:
    """Train with the `first` columns at one party, and the rest and the `label` at the other.

    `table` is a file, "breast-cancer" or "breast-cancer-raw". `settings` are the job's, by dotted
    key; those for reading the file, such as `columns`, need no party's name before them. `python`
    is the interpreter that runs the parties, for when this one cannot have spu.
    """
    if python is None:
        require_spu()
    check_unused(out)
    job, rows = _job_and_table(os.fspath(table), label, first, id, settings or {})
    holdings = [for_training(rows, party) for party in job.parties]
    with (
        run_folder(out) as folder,
        tempfile.TemporaryDirectory(prefix="fedpriv-") as keys,
        listen("127.0.0.1", 0) as listener,
    ):
        certificates = [make_keys(party.name, keys) for party in job.parties]
        requests = []
        for rank, endpoint in enumerate([listener.fileno(), listener.getsockname()]):
            own, peer = certificates[rank], certificates[1 - rank]
            credentials = Credentials(own, own.with_suffix(".key"), peer, peer.stem)
            requests.append(Request(job, rank, holdings[rank], credentials, endpoint))
        with Progress(quiet=quiet) as progress:
            for note in rows.notes:
                progress.note(note)
            outcomes = run_parties(requests, progress, python)
        return save_run(folder, job, outcomes, compare(job, holdings, outcomes))


def _job_and_table(
    source: str,
    label: str | None,
    first: Sequence[str] | None,
    id_column: str | None,
    settings: Mapping[str, Any],
) -> tuple[Job, Table]:
    values: dict[str, Any] = {
        "address": "localhost:7411",
        "first.name": "first",
        "second.name": "second",
    }
    table, name = None, source.replace("_", "-")
    if name in (TUTORIAL, TUTORIAL_DATA) and not os.path.isfile(source):
        table = _breast_cancer(name)
        label, first = label or "benign", first or table.names[:15]
        values |= TUTORIAL_SETTINGS if name == TUTORIAL else {}
    if not label or not first:
        raise FedprivError(
            "Name the label with --label, and the first party's columns with --first. "
            f"Only {TUTORIAL} and {TUTORIAL_DATA} need neither."
        )
    first = [first] if isinstance(first, str) else list(first)
    values |= {"first.features": first, "second.label": label}
    for key, value in settings.items():
        values |= (
            {f"first.{key}": value, f"second.{key}": value} if key in _READING else {key: value}
        )
    draft = job_from(values)
    wanted = [label, *first, *filter(None, [id_column])]
    table = table or read_party_table(Path(source), draft.first, wanted)

    taken = {table.position(column) for column in [label, *chosen(draft.first.features)]}
    if id_column is None and table.has("id") and table.position("id") not in taken:
        id_column = "id"
    if id_column is None:
        id_column = "row number"
        numbers = [str(number) for number in range(1, len(table) + 1)]
        names, cells = (*table.names, id_column), [*table.cells, numbers]
        table = dataclasses.replace(table, names=names, cells=cells)
    if table.position(label) in map(table.position, first):
        raise FedprivError(f"The label {label!r} cannot be one of the first party's columns.")
    taken.add(table.position(id_column))
    rest = [column for position, column in enumerate(table.names) if position not in taken]
    derived = {"first.id": id_column, "second.id": id_column, "second.features": rest}
    return job_from(derived | values), table


def _breast_cancer(name: str) -> Table:
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    values = data.data
    if name == TUTORIAL:
        values = (values - values.min()) / (values.max() - values.min())
    columns = np.column_stack([values, data.target]).T.tolist()
    cells = [[f"{value:.17g}" for value in column] for column in columns]
    names = (*map(str, data.feature_names), "benign")
    return Table(Path(name), names, range(1, len(values) + 1), cells, "row")
