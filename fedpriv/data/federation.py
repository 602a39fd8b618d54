"""An experiment's data: one table of the rows in use, and each client's positions in it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.data.corpus import Corpus, gather, numbered, person_hint, wanted_columns
from fedpriv.data.grids import folded
from fedpriv.data.labels import checked_classes, find_classes, value_key
from fedpriv.data.partitions import ByOwner
from fedpriv.data.placement import NOBODY, Placement, Units, place
from fedpriv.data.rows import Indices, Rows
from fedpriv.data.sources import Source, file_times, read_file, read_source
from fedpriv.data.tables import Table
from fedpriv.data.tokenising import cut_note, load_tokenizer, tokenise
from fedpriv.errors import FedprivError
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.settings import Data, Experiment, Federation

_CLIENTS_SHOWN = 30


@dataclass(frozen=True, eq=False, repr=False)
class FederatedData:
    labels: tuple[str, ...]
    # For each client, positions in the table that `tokenised` returns.
    train: Sequence[Indices]
    test: Sequence[Indices]
    train_units: list[int]
    test_units: list[int]
    public_test: Indices | None
    # For the terminal of whoever holds the files, and for no run folder or message.
    notes: list[str]
    texts: list[str]
    row_labels: Indices
    row_units: Indices
    partition: str = "files"
    # The file or column value of each client, where one decides it.
    names: list[str] = field(default_factory=list)
    is_study: bool = False
    file_times: dict[str, str] = field(default_factory=dict)

    @property
    def facts(self) -> Facts:
        return Facts.of(self.train_units, self.test_units, self.labels)

    def tokenised(self, model_name: str, max_length: int) -> Rows:
        """Tokenise the rows in use. If `max_length` cuts some, `notes` gains a line on it."""
        tokenizer = load_tokenizer(model_name)
        rows, cut = tokenise(tokenizer, self.texts, max_length, self.row_labels, self.row_units)
        self.notes.extend(note for note in cut_note(cut, max_length) if note not in self.notes)
        return rows

    def details(self) -> dict[str, Any]:
        """How the rows fell across the clients, for the report. Only a study may show it."""
        if not (self.is_study and self.train):
            return {}
        sizes = np.array([len(rows) for rows in self.train])
        shown = range(len(sizes))
        if len(sizes) > _CLIENTS_SHOWN:
            steps = np.linspace(0, len(sizes) - 1, _CLIENTS_SHOWN).astype(int)
            shown = np.argsort(-sizes, kind="stable")[steps].tolist()
        classes = self.row_labels.clip(0)
        return {
            "partition": {
                "kind": self.partition,
                "clients": len(sizes),
                "rows": int(sizes.sum()),
                "labels": list(self.labels),
                "shown": [self.names[i] if self.names else str(i + 1) for i in shown],
                "counts": [
                    np.bincount(classes[self.train[i]], minlength=len(self.labels)).tolist()
                    for i in shown
                ],
            }
        }


def load_federation(experiment: Experiment) -> FederatedData:
    """Read, check and partition an experiment's data. It loads no tokenizer."""
    data, federation = experiment.data, experiment.federation
    wanted = wanted_columns(data, experiment.model.task, data.person, federation.column)
    _refuse_leaks(experiment)
    times = file_times(data)
    source = read_source(data, wanted, as_files=federation.partition == "files")
    partition = federation.partition or ("files" if source.one_file_per_client else "iid")
    _refuse_subsets_of_secret_sizes(experiment, partition)
    notes, tests = list(source.notes), _test_tables(experiment, source)
    if source.test and tests != source.test and not data.built_in:
        notes.append(f"{source.test[0].path} is not used, since other rows are scored.")
    tables, at_server = [*source.train, *tests], experiment.scored_at_server
    private = len(source.train if at_server else tables)
    corpus = gather(tables, data, _classes(experiment, tables, partition), with_persons=private)
    if experiment.privacy.unit == "record" and not data.built_in:
        notes += person_hint(source.train, wanted_columns(data, experiment.model.task))

    groups, names = np.zeros_like(corpus.files), []
    if partition == "files":
        groups, names = corpus.files, [table.path.stem for table in source.train]
    elif federation.column is not None:
        values, names = numbered(tables[:private], federation.column, "federation.column", notes)
        groups[: len(values)] = values
    is_test = corpus.files >= len(source.train)
    if not at_server and np.isin(corpus.persons[is_test], corpus.persons[~is_test]).any():
        notes.append("Some persons are in both splits. They are merged and split by person.")
        is_test[:] = False
    units = Units.of(corpus, groups, is_test)
    if data.person and len(np.unique(corpus.persons[~is_test])) < (~units.is_test).sum():
        notes.append("Some persons are at several clients. Each client protects them on its own.")

    placed = place(units, data, federation, partition, experiment.seed, hold_out=not is_test.any())
    if data.train_rows and data.train_rows > (~units.is_test).sum():
        notes.append("data.train_rows is more than there are, so all training rows are used.")
    result = _in_use(corpus, units, placed, at_server)
    if not (at_server or any(result.test_units)):
        notes.append("The clients have too few rows to hold any out, so there will be no scores.")
    return replace(
        result,
        notes=[*notes, *result.notes],
        partition=partition,
        names=[] if placed.groups is None else [names[group] for group in placed.groups],
        is_study=data.is_study,
        file_times=times,
    )


def read_site(data: Data, path: Path, task: str, *, strict: bool = True) -> Corpus:
    """Read one site's file. Unless `strict`, an unusable row is a blank and a note."""
    table = read_file(data, path, wanted_columns(data, task, data.person), strict=strict)
    corpus = gather([table], data, _listed_classes(data, task), with_persons=1, strict=strict)
    if data.person is None and strict:
        corpus.notes.extend(person_hint([table], wanted_columns(data, task)))
    return corpus


def split_site(corpus: Corpus, data: Data, *, seed: int, hold_out: bool) -> FederatedData:
    """A site as one client, with the rows that it has in a simulation of a folder of files."""
    units = Units.of(corpus, corpus.files, np.zeros(len(corpus.files), bool))
    placed = place(units, data, Federation(), "files", seed, hold_out=hold_out)
    return _in_use(corpus, units, placed, at_server=False)


def load_public_test(experiment: Experiment) -> FederatedData:
    """What a deployment's server holds: no clients, and the public test rows if it scores."""
    data, task = experiment.data, experiment.model.task
    classes, none = _listed_classes(data, task), np.zeros(0, np.int64)
    if data.public_test is None:
        return FederatedData(classes, [], [], [], [], None, [], [], none, none)
    corpus = gather(_test_tables(experiment, Source([])), data, classes)
    order = np.random.default_rng([experiment.seed, 2]).permutation(len(corpus.texts))
    rows = np.sort(order[: data.test_rows])
    texts, positions = [corpus.texts[row] for row in rows], np.arange(len(rows))
    return FederatedData(
        classes, [], [], [], [], positions, corpus.notes, texts, corpus.labels[rows], positions
    )


def _refuse_leaks(experiment: Experiment) -> None:
    data = experiment.data
    if not experiment.privacy.is_private or data.is_study:
        return
    content = set(map(folded, wanted_columns(data, experiment.model.task)))
    placing = {"federation.column": experiment.federation.column, "data.person": data.person}
    for setting, column in placing.items():
        if column is not None and folded(column) in content:
            raise FedprivError(
                f"{setting} = {column!r} would place rows by their private text or label, which "
                "voids ε. Name another column."
            )
    if data.public_test and Path(data.public_test).resolve() == Path(data.source).resolve():
        raise FedprivError("data.public_test is scored exactly, so it cannot be data.source.")


def _refuse_subsets_of_secret_sizes(experiment: Experiment, partition: str) -> None:
    data = experiment.data
    subset = data.train_rows or (data.test_rows and not experiment.scored_at_server)
    secret = experiment.privacy.unit == "client" and not data.is_study
    if subset and secret and partition in ("column", "files"):
        raise FedprivError(
            "With data.train_rows or data.test_rows, one client's secret number of rows would "
            "decide which rows the others get. Remove them, or lower federation.clients."
        )


def _test_tables(experiment: Experiment, source: Source) -> list[Table]:
    data = experiment.data
    if data.public_test is not None:
        wanted = wanted_columns(data, experiment.model.task)
        return [read_file(data, Path(data.public_test), wanted)]
    return source.test if data.holdout is None else []


def _classes(experiment: Experiment, tables: Sequence[Table], partition: str) -> tuple[str, ...]:
    data, task = experiment.data, experiment.model.task
    if task != "classification" or data.labels is not None:
        return _listed_classes(data, task)
    unit = "none" if data.is_study else experiment.privacy.unit
    column = experiment.federation.column if unit == "client" else data.person

    def owners(table: Table) -> Iterable[object]:
        if column and table.has(column):
            return map(value_key, table.column(column))
        whole = unit == "client" and partition == "files"
        return ((table, 0 if whole else row) for row in range(len(table)))

    return find_classes(tables, data.label, "row" if unit == "record" else unit, owners)


def _listed_classes(data: Data, task: str) -> tuple[str, ...]:
    if task != "classification":
        return ()
    if data.labels is None:
        raise FedprivError("A deployment needs the classes to be listed, in data.labels.")
    return checked_classes(data.labels)


def _in_use(corpus: Corpus, units: Units, placed: Placement, at_server: bool) -> FederatedData:
    """Leave out the rows that nobody got, and turn owners of units into positions of rows."""
    rows = np.flatnonzero(np.maximum(placed.train, placed.test)[units.of_row] != NOBODY)
    of_row = units.of_row[rows]
    scored = np.flatnonzero(placed.test[of_row] != NOBODY)
    scorers = np.full_like(placed.test, NOBODY) if at_server else placed.test
    train_units, test_units = (
        np.bincount(owners + 1, minlength=placed.clients + 1)[1:].tolist()
        for owners in (placed.train, scorers)
    )
    return FederatedData(
        labels=corpus.classes,
        train=ByOwner(placed.train[of_row], placed.clients),
        test=ByOwner(scorers[of_row], placed.clients),
        train_units=train_units,
        test_units=test_units,
        public_test=scored if at_server else None,
        notes=list(corpus.notes),
        texts=[corpus.texts[row] for row in rows.tolist()],
        row_labels=corpus.labels[rows],
        row_units=of_row,
    )
