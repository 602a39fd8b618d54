"""The columns in use, of one or more tables, checked and laid end to end."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedpriv.data.grids import folded
from fedpriv.data.labels import label_fault, label_numbers, value_key
from fedpriv.data.rows import NO_LABEL, Indices
from fedpriv.data.sources import text_columns
from fedpriv.data.tables import Table
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Data

_PERSON_WORDS = re.compile(
    r"user|customer|patient|person|client|account|member|author|employee|student|sender|speaker"
    r"|e-?mail|phone|name|kunde|\b(mrn|ssn|uid|pid)\b|id\b"
)


@dataclass(frozen=True, eq=False)
class Corpus:
    """A row whose text is "" is a blank."""

    classes: tuple[str, ...]
    texts: list[str]
    labels: Indices
    # Each row's person, or its own position where persons are not protected.
    persons: Indices
    # The position of each row's table.
    files: Indices
    notes: list[str]


def wanted_columns(data: Data, task: str, *others: str | None) -> list[str]:
    names = [*text_columns(data), *([data.label] if task == "classification" else [])]
    if len(set(map(folded, names))) < len(names):
        raise FedprivError("data.text and data.label must name different columns.")
    return [*names, *filter(None, others)]


def texts_of(table: Table, data: Data) -> list[str]:
    columns = map(table.column, text_columns(data))
    return [" ".join(filter(None, parts)) for parts in zip(*columns, strict=True)]


def gather(
    tables: Sequence[Table],
    data: Data,
    classes: Sequence[str],
    *,
    with_persons: int = 0,
    strict: bool = True,
) -> Corpus:
    """Check the rows. The first `with_persons` tables have the column `data.person`, if set.

    Unless `strict`, a row with no usable label or person is noted and becomes a blank.
    """
    texts, labels = [], []
    notes: list[str] = []
    first_with: dict[tuple[str, ...], Table] = {}
    for table in tables:
        notes += table.notes
        own = texts_of(table, data)
        if len(own) > 1 and (first := first_with.setdefault(tuple(own), table)) is not table:
            notes.append(
                f"{table.path} has the texts of {first.path}. A row in both costs ε twice."
            )
        if "" in own:
            if strict and not any(own):
                raise FedprivError(f"{table.path} has no text in any row. Check data.text.")
            notes.append(f"{table.where(own.index(''))}: no text. Such rows teach nothing.")
        numbers = np.full(len(table), NO_LABEL)
        if classes:
            numbers = label_numbers(table, data.label, classes)
            if unlabelled := np.flatnonzero(numbers == NO_LABEL).tolist():
                _report(label_fault(table, data.label, classes, unlabelled[0]), notes, strict)
            for row in unlabelled:
                own[row] = ""
        texts += own
        labels.append(numbers)

    persons = np.arange(len(texts))
    if data.person is not None and with_persons:
        known, names = numbered(tables[:with_persons], data.person, "data.person", notes, strict)
        persons[: len(known)] = known
        for row in np.flatnonzero(known == names.index("")).tolist() if "" in names else ():
            texts[row] = ""
    files = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    return Corpus(tuple(classes), texts, np.concatenate(labels), persons, files, notes)


def numbered(
    tables: Sequence[Table], column: str, setting: str, notes: list[str], strict: bool = True
) -> tuple[Indices, list[str]]:
    """A number for each row's value, in order of first appearance, and the values."""
    numbers: dict[str, int] = {}
    rows: list[int] = []
    for table in tables:
        cells = table.column(column)
        keys = {cell: value_key(cell) for cell in dict.fromkeys(cells)}
        if missing := [cell for cell, key in keys.items() if not key]:
            fault = f"{table.where(cells.index(missing[0]))}: {column!r} ({setting}) is empty."
            _report(f"{fault} Fill it in or delete the row.", notes, strict)
        known = {cell: numbers.setdefault(key, len(numbers)) for cell, key in keys.items()}
        rows += map(known.__getitem__, cells)
    return np.array(rows, np.int64), list(numbers)


def person_hint(tables: Sequence[Table], in_use: Sequence[str]) -> list[str]:
    """A note on the first column that is named like an id and whose many values repeat."""
    for table in sorted(tables, key=len, reverse=True)[:20]:
        for position, name in enumerate(table.names):
            if _PERSON_WORDS.search(folded(name)) and folded(name) not in map(folded, in_use):
                values = [value for value in table.column_at(position) if value]
                if max(3, min(len(values) // 50, 50)) <= len(set(values)) < len(values):
                    return [
                        f"The column {name!r} looks like a person's id, and its values repeat. "
                        "This run protects single rows, so somebody with several is less "
                        'protected. To protect people, set privacy.unit = "person" and '
                        f'data.person = "{name}".'
                    ]
    return []


def _report(fault: str, notes: list[str], strict: bool) -> None:
    if strict:
        raise FedprivError(fault)
    notes.append(f"{fault} Until then, such rows teach nothing.")
