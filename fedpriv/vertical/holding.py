"""A party's table, read and checked before it says anything to the other."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedpriv.data.tables import Table, listed, read_table
from fedpriv.errors import FedprivError
from fedpriv.vertical.features import LIMIT, Column, Number, Preparation
from fedpriv.vertical.fixed_point import Floats
from fedpriv.vertical.job import Party
from fedpriv.vertical.numerals import MISSING, Numerals


@dataclass(frozen=True)
class Holding:
    ids: list[str]
    columns: dict[str, Column]
    decimal: str | None
    """The decimal mark, where the table shows one."""
    labels: Floats | None = None
    positive: str | None = None


def read_party_table(path: Path, party: Party, wanted: Sequence[str]) -> Table:
    return read_table(
        path.expanduser(),
        columns=party.columns,
        encoding=party.encoding,
        delimiter=party.delimiter,
        sheet=party.sheet,
        wanted=wanted,
    )


def for_training(table: Table, party: Party) -> Holding:
    reserved = {table.position(name) for name in (party.id, party.label) if name}
    if len(reserved) == 1 and party.label:
        raise FedprivError(f"The column {party.id!r} cannot be both the id and the label.")
    if party.features is None:
        names = [name for position, name in enumerate(table.names) if position not in reserved]
    else:
        names = list(dict.fromkeys(table.names[table.position(name)] for name in party.features))
    if misplaced := [name for name in names if table.position(name) in reserved]:
        raise FedprivError(f"{misplaced[0]!r} is the id or the label, so it cannot be a feature.")
    if not names and not party.label:
        raise FedprivError(f"{party.name} has no column to train on in {table.path}.")

    ids = _ids(table, party.id)
    labels, positive = _labels(table, party.label, party.positive) if party.label else (None, None)
    categorical = {table.names[table.position(name)] for name in party.categorical}
    candidates = {name: Numerals(table.column(name)) for name in names if name not in categorical}
    numeric = {name: cells for name, cells in candidates.items() if cells.mostly_numbers()}
    columns, decimal = _columns(table, names, numeric, party.decimal, None)
    for name in [] if party.standardize else numeric:
        if (beyond := np.flatnonzero(np.abs(columns[name]) > LIMIT)).size:
            raise FedprivError(
                f"{table.where(beyond[0])}: {name!r} is beyond ±{LIMIT:g}, the limit with "
                "`standardize = false`. Scale the column, or remove that setting."
            )
    return Holding(ids, columns, decimal, labels, positive)


def for_prediction(table: Table, party: Party, preparation: Preparation) -> Holding:
    """New rows, whose columns are of the kinds that they were in training."""
    names = [feature.column for feature in preparation.features]
    numeric = {
        feature.column: Numerals(table.column(feature.column))
        for feature in preparation.features
        if isinstance(feature, Number)
    }
    columns, decimal = _columns(table, names, numeric, party.decimal, preparation.decimal)
    return Holding(_ids(table, party.id), columns, decimal)


def _columns(
    table: Table,
    names: Sequence[str],
    numeric: Mapping[str, Numerals],
    stated: str | None,
    usual: str | None,
) -> tuple[dict[str, Column], str | None]:
    shown = {cells.marks[0] for cells in numeric.values() if len(cells.marks) == 1}
    decimal = stated or (shown.pop() if len(shown) == 1 else usual)
    columns: dict[str, Column] = {}
    for name in names:
        cells = numeric.get(name)
        if cells is None:
            columns[name] = _categories(table.column(name))
        elif not cells.marks or (stated and stated not in cells.marks):
            row = cells.first_unreadable(stated)
            raise FedprivError(
                f"{table.where(row)}: {listed([table.column(name)[row]])} in {name!r} is not a "
                "number like the rest of its column. Correct it or leave it empty. To train on "
                "the column as categories, list it in `categorical`."
            )
        elif decimal is None and (ambiguous := cells.first_ambiguous()) is not None:
            raise FedprivError(
                f"{table.where(ambiguous)}: {table.column(name)[ambiguous]!r} in {name!r} can be "
                'read two ways. Set `decimal` to "." or "," for this party.'
            )
        else:
            columns[name] = cells.values(decimal if decimal in cells.marks else cells.marks[0])
    return columns, decimal


def _categories(cells: Sequence[str]) -> list[str]:
    """Spellings that differ in case, spacing or the form of an accent are one category."""
    plain = {
        cell: " ".join(unicodedata.normalize("NFC", cell).casefold().split()) for cell in set(cells)
    }
    return ["" if plain[cell] in MISSING else plain[cell] for cell in cells]


def _ids(table: Table, column: str) -> list[str]:
    rows: dict[str, int] = {}
    for row, cell in enumerate(table.column(column)):
        if not cell:
            raise FedprivError(f"{table.where(row)}: the id is empty. Fill it in or drop the row.")
        if (earlier := rows.setdefault(unicodedata.normalize("NFC", cell), row)) != row:
            raise FedprivError(
                f"{table.where(row)}: the id {listed([cell])} is a duplicate of the one in "
                f"{table.line_word} {table.lines[earlier]}. Keep one row for each id."
            )
    return list(rows)


def _labels(table: Table, column: str, positive: str | None) -> tuple[Floats, str]:
    cells = table.column(column)
    labels = _label_names(cells)
    if "" in labels:
        where = table.where(labels.index(""))
        raise FedprivError(f"{where}: the label is missing. Fill it in or drop the row.")
    spelling = dict(sorted(dict(zip(labels, cells, strict=True)).items()))
    found = listed(list(spelling.values()))
    if len(spelling) != 2:
        raise FedprivError(
            f"{table.path}: the label {column!r} must have exactly two values, and has "
            f"{len(spelling):,}: {found}."
        )
    chosen = max(spelling) if positive is None else _label_names([positive])[0]
    if chosen not in spelling:
        raise FedprivError(f"`positive` is {positive!r}, and the labels are {found}.")
    return np.array([label == chosen for label in labels], np.float64), spelling[chosen]


def _label_names(cells: Sequence[str]) -> list[str]:
    """1 and 1.0 are one label."""
    if (numerals := Numerals(cells)).marks and not np.isnan(
        numbers := numerals.values(numerals.marks[0])
    ).any():
        return [repr(number + 0.0) for number in numbers.tolist()]
    return _categories(cells)
