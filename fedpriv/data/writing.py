"""Tables for people to open. In a spreadsheet, text stays text and never becomes a formula."""

import csv
import io
import json
import re
from collections.abc import Sequence

from fedpriv.errors import FedprivError

Cell = str | float | None

SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SIGNED_NUMBER = re.compile(r"[+-]\d+([.,]\d+)?")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_XLSX_ROWS, _XLSX_CHARACTERS = 1_048_576, 32_767


def table_bytes(suffix: str, names: Sequence[str], rows: Sequence[Sequence[Cell]]) -> bytes:
    """The contents of a file whose name ends in `suffix`, one of SUFFIXES."""
    if suffix == ".xlsx":
        return _workbook([names, *rows])
    if suffix in (".csv", ".tsv"):
        text = delimited([names, *rows], "," if suffix == ".csv" else "\t")
        # Excel takes a file for UTF-8 only if it has the mark.
        return text.encode("ascii" if text.isascii() else "utf-8-sig")
    records = [dict(zip(names, row, strict=True)) for row in rows]
    if suffix == ".parquet":
        import pyarrow.parquet

        file = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
        return file.getvalue()
    documents = records if suffix == ".jsonl" else [records]
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in documents).encode()


def delimited(rows: Sequence[Sequence[Cell]], delimiter: str = ",") -> str:
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_defused(cell) for cell in row] for row in rows)
    return out.getvalue()


def _defused(cell: Cell) -> Cell:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def _workbook(rows: Sequence[Sequence[Cell]]) -> bytes:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    longest = max(len(cell) for row in rows for cell in row if isinstance(cell, str))
    if len(rows) > _XLSX_ROWS or longest > _XLSX_CHARACTERS:
        raise FedprivError("There are too many rows, or too long a text, for .xlsx. Write a .csv.")
    book = openpyxl.Workbook()
    sheet = book.active

    def typed(value: Cell) -> object:
        if not isinstance(value, str):
            return value
        cell = WriteOnlyCell(sheet, _NOT_IN_XML.sub(lambda bad: f"_x{ord(bad[0]):04X}_", value))
        cell.data_type = "s"
        return cell

    for row in rows:
        sheet.append([typed(value) for value in row])
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()
