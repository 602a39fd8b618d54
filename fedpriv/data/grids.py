"""Finding the table in a grid of cells: its delimiter, its header and its rows."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedpriv.errors import FedprivError

# A row that is not empty: the number of its first line, and its cells, if they can be told.
Line = tuple[int, list[str]]
# Where the faults of single rows are noted, and those rows kept as blanks. None raises them.
Faults = list[str] | None

DELIMITERS = ",;\t|"
_ROWS_SAMPLED = 200
_ROWS_ABOVE_HEADER = 30


def report(fault: str, faults: Faults) -> None:
    if faults is None:
        raise FedprivError(fault) from None
    faults.append(fault)


def folded(name: str) -> str:
    """What two spellings of one column name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def split(
    path: Path,
    text: str,
    delimiter: str | None,
    columns: Sequence[str] | None,
    wanted: Sequence[str],
    faults: Faults,
) -> list[Line]:
    """Cut delimited text into cells."""
    if hint := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own way to say it.
        delimiter, text = delimiter or hint[1], text[hint.end() - 1 :]
    if "\0" in text[:4]:
        raise FedprivError(f'{path} is not UTF-8 text. Set `encoding`, perhaps to "utf-16-le".')
    if delimiter is None:
        sample = text[:2_000_000]
        delimiter = max(DELIMITERS, key=lambda d: _fit(path, sample, d, columns, wanted))
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise FedprivError(f"`delimiter` must be one character, such as ';', not {delimiter!r}.")
    if delimiter != "\t":
        return list(_lines(path, text, delimiter, quoted=True, faults=faults))
    try:
        return list(_lines(path, text, delimiter, quoted=True))
    except FedprivError:
        # Spreadsheets quote the cells of a TSV file; in most other programs a quote is just text.
        return list(_lines(path, text, delimiter, quoted=False))


def row_naming(lines: Sequence[Line], wanted: Sequence[str]) -> int | None:
    """The first row near the top that has a cell for each wanted name."""
    names = set(map(folded, wanted))
    top = enumerate(lines[:_ROWS_ABOVE_HEADER] if names else ())
    return next((i for i, (_, row) in top if names <= set(map(folded, row))), None)


def header_and_body(
    path: Path,
    lines: list[Line],
    columns: Sequence[str] | None,
    wanted: Sequence[str],
    word: str,
    faults: Faults,
) -> tuple[list[str], list[Line], list[str]]:
    """The column names, the rows of data with a cell for each, and notes on what was skipped."""
    if not lines:
        return [], [], []
    at = _header_position(lines, columns, wanted)
    notes = []
    if at is None:
        header, body = list(columns or ()), lines
    else:
        header = lines[at][1]
        body = [line for line in lines[at + 1 :] if line[1] != header]
        if at:
            notes.append(f"{path}: the header is {word} {lines[at][0]}; what is above is skipped.")
        if repeats := len(lines) - at - 1 - len(body):
            notes.append(f"{path}: skipped {repeats} repeats of the header.")
    names = [name.strip() for name in header]
    # Every row may end in a spare delimiter. If only some do, their cells have slipped.
    usual = max(_usual_width(body), len(trimmed(names))) if body else 0
    for number, row in body:
        slipped = len(row) != usual or (usual > len(names) and trimmed(row[len(names) :]))
        if row and slipped:
            report(
                f"{path}, {word} {number} has {len(row)} cells, but there are {len(names)} column "
                "names. Put quotes around any text that holds a delimiter or a line break. Set "
                "`delimiter` if it was mistaken, or `columns` if the file has no header.",
                faults,
            )
        if slipped:
            row[:] = [""] * usual
    return names[:usual], body, notes


def _lines(
    path: Path, text: str, delimiter: str, *, quoted: bool, faults: Faults = None
) -> Iterator[Line]:
    # A cell's length is judged in one place, `Table`, whatever the format.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    stream = io.StringIO(text)
    reader = csv.reader(
        stream,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number, start, read_twice = 1, 0, 0
    while start < len(text):
        try:
            if any(map(str.strip, row := next(reader))):
                yield number, row
        except csv.Error:
            report(
                f"{path}, line {number}: a quote is not closed where its cell ends. Inside a "
                'quoted cell, write a quote twice (""). Check too that the file was not cut short.',
                faults,
            )
            yield number, []
            # The open quote must not take the following rows with it.
            stream.seek(start)
            stream.readline()
            read_twice = reader.line_num - number
        number, start = reader.line_num - read_twice + 1, stream.tell()


def _fit(
    path: Path, text: str, delimiter: str, columns: Sequence[str] | None, wanted: Sequence[str]
) -> tuple[bool, bool, float, int]:
    """How much the top of a file looks like a table under this delimiter. Larger is better."""
    lines: list[Line] = []
    try:
        lines.extend(itertools.islice(_lines(path, text, delimiter, quoted=True), _ROWS_SAMPLED))
    except FedprivError:
        # The rows before a fault still count, so that the fault is reported at its own line.
        if delimiter == "\t":
            lines = list(itertools.islice(_lines(path, text, "\t", quoted=False), _ROWS_SAMPLED))
    if not lines:
        return False, False, 0, 0
    at = _header_position(lines, columns, wanted)
    width = len(columns or ()) if at is None else len(trimmed(lines[at][1]))
    body = lines[at or 0 :]
    regular = sum(len(trimmed(row)) <= width <= len(row) for _, row in body) / len(body)
    return row_naming(lines, wanted) is not None, width > 1 and regular > 0.5, regular, width


def _header_position(
    lines: Sequence[Line], columns: Sequence[str] | None, wanted: Sequence[str]
) -> int | None:
    if columns is not None:
        return row_naming(lines[:1], wanted or columns)
    if (named := row_naming(lines, wanted)) is not None:
        return named
    # A title fills fewer cells than the header, of which only the first may be empty.
    width = _usual_width([(number, trimmed(row)) for number, row in lines[:_ROWS_SAMPLED]])
    for position, (_, row) in enumerate(lines[:_ROWS_ABOVE_HEADER]):
        if len(trimmed(row)) >= width and all(map(str.strip, row[1:width])):
            return position
    return 0


def _usual_width(lines: Sequence[Line]) -> int:
    return Counter(len(row) for _, row in lines).most_common(1)[0][0]
