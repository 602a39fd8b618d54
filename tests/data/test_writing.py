import csv
import io

import openpyxl
import pytest

from fedpriv.data.tables import read_table
from fedpriv.data.writing import SUFFIXES, table_bytes

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_is_written_is_read_back(tmp_path, suffix):
    texts = ["café; “x”", 'two\nlines, "quoted"', "007", "-1", "bell\x07 _x0041_", "#N/A"]
    path = tmp_path / f"out{suffix}"
    path.write_bytes(table_bytes(suffix, ["text", "p"], [[text, 0.25] for text in texts]))
    table = read_table(path)
    assert (table.column("text"), table.column("p")) == (texts, ["0.25"] * len(texts))


def test_no_cell_of_a_csv_file_starts_a_formula():
    written = table_bytes(".csv", ["=name"], [[text] for text in FORMULAS]).decode()
    assert [row[0] for row in csv.reader(io.StringIO(written))] == [
        f"'{text}" for text in ["=name", *FORMULAS]
    ]


def test_a_workbook_holds_such_cells_as_text_unchanged():
    written = table_bytes(".xlsx", ["=name"], [[text] for text in FORMULAS])
    cells = openpyxl.load_workbook(io.BytesIO(written)).active["A"]
    assert [(c.value, c.data_type) for c in cells] == [(t, "s") for t in ["=name", *FORMULAS]]
