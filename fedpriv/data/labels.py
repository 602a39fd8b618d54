"""Classes: finding them in a label column, and numbering each row's."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedpriv.data.rows import NO_LABEL, Indices
from fedpriv.data.tables import Table, listed
from fedpriv.errors import FedprivError

MAX_CLASSES = 1000
_MOST_NUMBERS_AS_CLASSES = 100
_FEWEST_ROWS_TO_DOUBT_A_CLASS = 20
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_WHOLE_NUMBER_WITH_POINT = re.compile(r"([+-]?\d+)[.,]00?")
_SPREADSHEET_ERRORS = ("#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!")


def value_key(value: str) -> str:
    """What two spellings of one label or id have in common; "" for a missing one."""
    key = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    if whole := _WHOLE_NUMBER_WITH_POINT.fullmatch(key):
        return whole[1]
    return "" if key in _SPREADSHEET_ERRORS else key


def checked_classes(names: Sequence[str]) -> tuple[str, ...]:
    if len(names) > MAX_CLASSES:
        raise FedprivError(f"There are {len(names):,} classes, and the limit is {MAX_CLASSES:,}.")
    keys = Counter(map(value_key, names))
    if alike := [name for name in names if keys[value_key(name)] > 1 or not value_key(name)]:
        raise FedprivError(f"data.labels: {listed(alike)} cannot be told apart from the others.")
    return tuple(names)


def find_classes(
    tables: Sequence[Table], column: str, unit: str, owners: Callable[[Table], Iterable[object]]
) -> tuple[str, ...]:
    """The classes that the files name, or else the column's values in their commonest spelling.

    `unit` is the word for what is protected, or "none", and `owners` tells each row's unit.
    """
    first = tables[0]
    if named := first.classes.get(first.names[first.position(column)]):
        return checked_classes(named)
    cells: Counter[str] = Counter()
    for table in tables:
        cells.update(table.column(column))
    spellings: dict[str, str] = {}
    rows: Counter[str] = Counter()
    for cell, count in sorted(cells.items(), key=lambda item: (-item[1], item[0])):
        if key := value_key(cell):
            spellings.setdefault(key, key if _NUMBER.fullmatch(key) else cell)
            rows[key] += count
    numeric = all(map(_NUMBER.fullmatch, rows))
    keys = sorted(rows, key=lambda key: (float(key.replace(",", ".")) if numeric else 0, key))
    names = [spellings[key] for key in keys]

    numbered = [[str(start + i) for i in range(len(keys))] for start in (0, 1)]
    quantity = numeric and len(keys) > _MOST_NUMBERS_AS_CLASSES and keys not in numbered
    if len(keys) < 2 or len(keys) > MAX_CLASSES or quantity:
        raise FedprivError(
            f"{first.where(0)} onward: the column {column!r} has {len(keys):,} different values "
            f"({listed(names, 5)}), which do not look like 2 to {MAX_CLASSES:,} classes. Set "
            "data.label to the column of classes, group a quantity into a few ranges, or list "
            "the classes in data.labels."
        )
    if unit != "none" and rows.total() >= _FEWEST_ROWS_TO_DOUBT_A_CLASS:
        _refuse_lone_classes(tables, column, unit, owners)
    return tuple(names)


def _refuse_lone_classes(
    tables: Sequence[Table], column: str, unit: str, owners: Callable[[Table], Iterable[object]]
) -> None:
    """Class names are published with the model, so no single unit may bring one in."""
    firsts: dict[str, tuple[object, Table, int]] = {}
    shared = {""}
    for table in tables:
        cells = table.column(column)
        keys = {cell: value_key(cell) for cell in set(cells)}
        for row, (key, owner) in enumerate(
            zip(map(keys.__getitem__, cells), owners(table), strict=True)
        ):
            if key not in shared and firsts.setdefault(key, (owner, table, row))[0] != owner:
                shared.add(key)
    for key, (_, table, row) in firsts.items():
        if key not in shared:
            raise FedprivError(
                f"{table.where(row)}: no other {unit} has the label "
                f"{listed([table.column(column)[row]])}, and the names of classes are not kept "
                "secret. Correct it, or list the classes in data.labels."
            )


def label_numbers(table: Table, column: str, classes: Sequence[str]) -> Indices:
    """Each row's class, or NO_LABEL where it has none of them."""
    known = {value_key(name): number for number, name in enumerate(classes)}
    cells = table.column(column)
    numbers = {cell: known.get(value_key(cell), NO_LABEL) for cell in set(cells)}
    return np.fromiter(map(numbers.__getitem__, cells), np.int64, len(cells))


def label_fault(table: Table, column: str, classes: Sequence[str], row: int) -> str:
    cell = table.column(column)[row]
    if not value_key(cell):
        return (
            f"{table.where(row)}: the label is missing. Fill it in or delete the row; if the "
            f"labels are not in the column {column!r}, set data.label."
        )
    return (
        f"{table.where(row)}: the label {listed([cell])} is not one of {listed(classes)}. "
        "Correct it, or add it to data.labels before training."
    )
