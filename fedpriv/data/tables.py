"""The one reader of users' tables: CSV, TSV, JSON Lines, JSON, Parquet and xlsx."""

import json
import math
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedpriv.data import grids
from fedpriv.data.grids import Faults, Line, folded, report
from fedpriv.errors import FedprivError
from fedpriv.experiment.validation import similar_path

MAX_FILE_BYTES = 1_000_000_000
MAX_ROWS = 10_000_000
MAX_CELL_CHARACTERS = 100_000
_FAULTS_SHOWN = 10

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".parquet", ".xlsx", ".xlsm", *JSON_SUFFIXES)
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of text, which remember where each row came from."""

    path: Path
    names: tuple[str, ...]
    lines: Sequence[int]
    # Lists of text, or Arrow arrays, which become text only when somebody asks for them.
    cells: Sequence[Any] = field(repr=False)
    line_word: str = "line"
    # For a column of class numbers, the names that the file gives them.
    classes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # What was skipped on the way, to tell the file's holder.
    notes: tuple[str, ...] = ()
    # At a site that has joined, where an error over one row would tell the server about it.
    cuts_long_cells: bool = False

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.path}, {self.line_word} {self.lines[row]}"

    def has(self, name: str) -> bool:
        return folded(name) in map(folded, self.names)

    def position(self, name: str) -> int:
        found = [i for i, known in enumerate(self.names) if known == name] or [
            i for i, known in enumerate(self.names) if folded(known) == folded(name)
        ]
        if len(found) > 1:
            raise FedprivError(f"{self.path} has {len(found)} columns named {name!r}. Rename one.")
        if not found:
            raise FedprivError(
                f"{self.path} has no column {name!r}. Its columns are {listed(self.names)}. "
                "Name one of those; for a file with no header, list the names in `columns`."
            )
        return found[0]

    def column(self, name: str) -> list[str]:
        """A column's cells as text, without spaces at the ends, and "" where empty."""
        return self.column_at(self.position(name))

    def column_at(self, position: int) -> list[str]:
        cells = self.cells[position]
        texts: list[str] = cells if isinstance(cells, list) else [*map(as_text, cells.to_pylist())]
        if classes := self.classes.get(self.names[position]):
            named = {str(number): name for number, name in enumerate(classes)}
            texts = [named.get(text, "") for text in texts]
        if max(map(len, texts), default=0) > MAX_CELL_CHARACTERS:
            if self.cuts_long_cells:
                return [text[:MAX_CELL_CHARACTERS] for text in texts]
            row = next(i for i, text in enumerate(texts) if len(text) > MAX_CELL_CHARACTERS)
            raise FedprivError(
                f"{self.where(row)}: a cell has {len(texts[row]):,} characters, and the limit is "
                f"{MAX_CELL_CHARACTERS:,}. Shorten it or split it into several rows."
            )
        return texts


def read_table(
    path: Path,
    *,
    columns: Sequence[str] | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    sheet: str | None = None,
    wanted: Sequence[str] = (),
    strict: bool = True,
) -> Table:
    """Read a table that has at least one row and every `wanted` column.

    `wanted` also tells the header from a title above it, and the data's sheet from the others.
    `columns` names the columns of a file with no header. Unless `strict`, no single row is an
    error: one that cannot be read is noted, and left with empty cells.
    """
    suffix = path.suffix.lower()
    faults: Faults = None if strict else []
    if suffix in _OTHER_SPREADSHEETS:
        raise FedprivError(f"{path}: {suffix} files cannot be read. Save it as .xlsx or .csv.")
    try:
        _check_size(path, path.stat().st_size)
        if suffix == ".parquet":
            table = _read_parquet(path)
        elif suffix in (".xlsx", ".xlsm"):
            table = _read_workbook(path, columns, sheet, wanted, faults)
        elif suffix in JSON_SUFFIXES:
            table = _read_json(path, _decoded(path, encoding, faults), faults)
        else:
            text = _decoded(path, encoding, faults)
            lines = grids.split(path, text, delimiter, columns, wanted, faults)
            found = grids.header_and_body(path, lines, columns, wanted, "line", faults)
            table = _from_lines(path, "line", *found)
    except OSError as error:
        reason = f"{error.strerror or error}.{similar_path(path)}"
        raise FedprivError(f"{path} cannot be read: {reason}") from None
    if not len(table):
        raise FedprivError(f"{path} has no rows of data.")
    _check_size(path, rows=len(table))
    for name in wanted:
        table.position(name)
    notes = (*table.notes, *(faults or [])[:_FAULTS_SHOWN])
    return replace(table, notes=notes, cuts_long_cells=not strict)


def from_arrow(path: Path, arrow: Any) -> Table:
    """Wrap an Arrow table, with the class names that Hugging Face keeps in its schema."""
    stored = json.loads((arrow.schema.metadata or {}).get(b"huggingface", "{}"))
    classes = {
        name.strip(): tuple(feature["names"])
        for name, feature in stored.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    names = tuple(name.strip() for name in arrow.column_names)
    return Table(path, names, range(1, arrow.num_rows + 1), arrow.columns, "row", classes)


def as_text(value: object) -> str:
    """A typed cell as it would stand in a CSV file."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return as_text(value.decode(errors="replace"))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def listed(values: Sequence[str], most: int = 12) -> str:
    """A few values, quoted and cut short, for a message."""
    shown = [repr(value if len(value) <= 40 else value[:39] + "…") for value in values[:most]]
    return ", ".join(shown) + (f" and {len(values) - most:,} more" if len(values) > most else "")


def _check_size(path: Path, size: int = 0, rows: int = 0) -> None:
    if size > MAX_FILE_BYTES or rows > MAX_ROWS:
        raise FedprivError(
            f"{path} is past the limit for one file: {MAX_FILE_BYTES // 10**6:,} MB when unpacked, "
            f"and {MAX_ROWS:,} rows. Export fewer rows, or only the columns in use."
        )


def _whole(text: str) -> str:
    """Half of an escaped emoji, as left by a cut, is no valid text for a tokenizer."""
    return text.encode(errors="replace").decode()


def _decoded(path: Path, encoding: str, faults: Faults, errors: str = "strict") -> str:
    try:
        return path.read_text(encoding, errors).removeprefix("\ufeff")
    except LookupError:
        raise FedprivError(f"`encoding`: {encoding!r} is not the name of an encoding.") from None
    except UnicodeError as error:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        line = before.count(b"\n") + 1
        report(
            f"{path}, line {line}: this is not {encoding} text. Save the file as UTF-8 (in Excel, "
            '"CSV UTF-8"), or set `encoding` to the one it has, such as "cp1252" or "utf-16".',
            faults,
        )
        return _decoded(path, encoding, None, "replace")


def _from_lines(
    path: Path, word: str, names: list[str], body: list[Line], notes: list[str]
) -> Table:
    kept_names, cells = [], []
    for position, name in enumerate(names):
        column = [row[position].strip() for _, row in body]
        if name or any(column):
            kept_names.append(name or f"column {position + 1}")
            cells.append(column)
    numbers = [number for number, _ in body]
    return Table(path, tuple(kept_names), numbers, cells, word, notes=tuple(notes))


def _read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            _check_size(path, sum(g.total_byte_size for g in groups), file.metadata.num_rows)
            return from_arrow(path, file.read())
    except pyarrow.ArrowException as error:
        raise FedprivError(f"{path} is not a whole Parquet file ({error}).") from None


def _read_workbook(
    path: Path,
    columns: Sequence[str] | None,
    sheet: str | None,
    wanted: Sequence[str],
    faults: Faults,
) -> Table:
    with warnings.catch_warnings(action="ignore"):  # About styles and rules that are not read.
        sheets = dict(_sheets(path, sheet))
    if sheet is not None and not sheets:
        raise FedprivError(f"{path} has no sheet {sheet!r}. Correct `sheet`, or leave it out.")
    filled = [title for title, lines in sheets.items() if lines]
    fitting = [t for t in filled if grids.row_naming(sheets[t], wanted) is not None] or filled
    if len(fitting) > 1:
        raise FedprivError(f"{path} has the sheets {listed(fitting)}. Choose one with `sheet`.")
    lines = sheets[fitting[0]] if fitting else []
    width = max([len(columns or ()), *(len(row) for _, row in lines)])
    padded = [(number, row + [""] * (width - len(row))) for number, row in lines]
    found = grids.header_and_body(path, padded, columns, wanted, "row", faults)
    return _from_lines(path, "row", *found)


def _sheets(path: Path, chosen: str | None) -> Iterator[tuple[str, list[Line]]]:
    import openpyxl
    from openpyxl.utils.escape import unescape

    try:
        with path.open("rb") as file:
            _check_size(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                if chosen is None or folded(chosen) == folded(sheet.title):
                    sheet.reset_dimensions()  # Many programs write a wrong size.
                    rows = (
                        grids.trimmed([_whole(as_text(unescape(as_text(cell)))) for cell in row])
                        for row in sheet.iter_rows(values_only=True)
                    )
                    yield sheet.title, [line for line in enumerate(rows, 1) if line[1]]
    except (zipfile.BadZipFile, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise FedprivError(
            f"{path} is not a readable workbook ({error}). Save it as .xlsx, with no password."
        ) from None


def _read_json(path: Path, text: str, faults: Faults) -> Table:
    records, word = _json_records(path, text, faults)
    names: dict[str, str] = {}
    rows: list[tuple[int, dict[str, str]]] = []
    for number, record in records:
        if not isinstance(record, dict):
            report(f'{path}, {word} {number}: expected an object like {{"text": …}}.', faults)
            rows.append((number, {}))
            continue
        row = {
            names.setdefault(folded(key), key.strip()): _whole(as_text(value))
            for key, value in record.items()
        }
        if len(row) < len(record):
            report(f"{path}, {word} {number}: two keys have one name. Rename one.", faults)
            rows.append((number, {}))
        elif any(row.values()):
            rows.append((number, row))
    cells = [[row.get(name, "") for _, row in rows] for name in names.values()]
    return Table(path, tuple(names.values()), [number for number, _ in rows], cells, word)


def _json_records(path: Path, text: str, faults: Faults) -> tuple[list[tuple[int, object]], str]:
    """The records of one document, or of one value a line, whatever the file is called."""
    values: list[tuple[int, object]] = []
    decoder, position, line = json.JSONDecoder(), 0, 1
    while True:
        start = position
        while start < len(text) and text[start].isspace():
            start += 1
        if start == len(text):
            break
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too large or too deeply nested")
            fault = (
                f"{path}, line {getattr(error, 'lineno', line)}: this is not valid JSON: {cause}."
            )
            # In one large document, a line is no row.
            report(fault, faults if values or path.suffix.lower() != ".json" else None)
            value, position = None, text.find("\n", start) + 1 or len(text)
        values.append((line, value))
        line += text.count("\n", start, position)
    if len(values) == 1 and (records := _unwrapped(values[0][1])) is not None:
        return list(enumerate(records, 1)), "record"
    return values, "line"


def _unwrapped(document: object) -> list[Any] | None:
    """The records in an array, in `{"data": [...]}`, or in an object of columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    parts = list(document.values())
    arrays = [part for part in parts if isinstance(part, list) and part and type(part[0]) is dict]
    if len(arrays) == 1:
        return arrays[0]
    columns = [dict(enumerate(part)) if isinstance(part, list) else part for part in parts]
    if columns and all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        named = dict(zip(document, columns, strict=True))
        return [{name: column[key] for name, column in named.items()} for key in columns[0]]
    return None
