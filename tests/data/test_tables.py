import csv
import io
import json
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.data import tables
from fedpriv.data.tables import read_table
from fedpriv.errors import FedprivError

TEXTS = ["late, again; why?", 'he said "no"', "two\nlines", "NA", "None", "café ☕", "007"]
LABELS = ["a", "b", "a", "b", "a", "b", "a"]
ROWS = [["text", "label"], *map(list, zip(TEXTS, LABELS, strict=True))]
RECORDS = [{"text": text, "label": label} for text, label in ROWS[1:]]
WANTED = ["text", "label"]


def delimited(rows, delimiter=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def contents(table):
    return table.column("text"), table.column("label")


FORMS = {
    "clean.csv": delimited(ROWS),
    "semicolons.csv": delimited(ROWS, ";"),
    "tabs.tsv": delimited(ROWS, "\t"),
    "tabs.txt": delimited(ROWS, "\t"),
    "pipes.CSV": delimited(ROWS, "|"),
    "quoted.csv": delimited(ROWS, quoting=csv.QUOTE_ALL),
    "mark.csv": "\ufeff" + delimited(ROWS, quoting=csv.QUOTE_ALL),
    "windows.csv": delimited(ROWS, ";").replace("\n", "\r\n"),
    "old-mac.csv": delimited(ROWS).replace("\n", "\r"),
    "hint.csv": "sep=;\n" + delimited(ROWS, ";"),
    "empty-rows.csv": delimited([[], *ROWS[:3], ["", ""], [" "], *ROWS[3:], ["", ""], []]),
    "title.csv": delimited([["Tickets, by branch"], [], *ROWS], ";"),
    "padded-title.csv": delimited([["Tickets", ""], ["", ""], *ROWS]),
    "case.csv": delimited([[" TEXT ", "Label\xa0"], *([t, f" {y} "] for t, y in ROWS[1:])]),
    "spare-delimiter.csv": delimited([[*row, ""] for row in ROWS]),
    "spare-delimiter-in-rows.csv": delimited([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "index.csv": delimited([[i - 1 if i else "", *row] for i, row in enumerate(ROWS)]),
    "joined-exports.csv": delimited([*ROWS[:4], ROWS[0], *ROWS[4:]]),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=1),
    "array.jsonl": json.dumps(RECORDS, ensure_ascii=False),
    "wrapped.json": json.dumps({"count": 7, "data": RECORDS}),
    "columns.json": json.dumps({"text": TEXTS, "label": LABELS}),
    "pandas.json": json.dumps({"text": dict(enumerate(TEXTS)), "label": dict(enumerate(LABELS))}),
    "key-case.json": json.dumps([{"Text": TEXTS[0], "LABEL ": "a"}, *RECORDS[1:]]),
}


@pytest.mark.parametrize("wanted", [WANTED, ()])
@pytest.mark.parametrize("name", FORMS)
def test_every_way_of_saving_gives_the_same_cells(tmp_path, name, wanted):
    table = read_table(saved(tmp_path, name, FORMS[name]), wanted=wanted)
    assert contents(table) == (TEXTS, LABELS)


def test_typed_cells_read_as_they_would_in_a_csv_file(tmp_path):
    columns = {"n": [1.0, 2.5, None], "flag": [True, False, None], "text": ["NA", None, " x "]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "t.parquet")
    workbook(tmp_path / "t.xlsx", one=[list(columns), *zip(*columns.values(), strict=True)])
    saved(tmp_path, "t.json", json.dumps(columns))
    for suffix in ("parquet", "xlsx", "json"):
        table = read_table(tmp_path / f"t.{suffix}")
        assert [table.column(name) for name in columns] == [
            ["1", "2.5", ""],
            ["true", "false", ""],
            ["NA", "", "x"],
        ]


def test_the_sheet_with_the_wanted_columns_is_read(tmp_path):
    path = workbook(tmp_path / "t.xlsx", notes=[["Read me"]], data=[["Title"], [], *ROWS])
    table = read_table(path, wanted=WANTED)
    assert contents(table) == (TEXTS, LABELS)
    assert table.where(0).endswith("t.xlsx, row 4")
    assert "header is row 3" in table.notes[0]


def test_two_sheets_that_fit_need_a_choice(tmp_path):
    path = workbook(tmp_path / "t.xlsx", north=ROWS, south=ROWS[:3])
    with pytest.raises(FedprivError, match=r"'north', 'south'.*`sheet`"):
        read_table(path, wanted=WANTED)
    assert len(read_table(path, wanted=WANTED, sheet="South")) == 2


def test_rows_know_their_first_line(tmp_path):
    table = read_table(saved(tmp_path, "t.csv", FORMS["title.csv"]), wanted=WANTED)
    assert table.lines == [4, 5, 6, 8, 9, 10, 11]
    assert read_table(saved(tmp_path, "t.json", FORMS["lines.json"])).lines[:3] == [1, 3, 5]


@pytest.mark.parametrize("rows", [ROWS[1:], ROWS])
def test_a_file_is_described_by_columns_whether_or_not_it_has_a_header(tmp_path, rows):
    table = read_table(saved(tmp_path, "t.csv", delimited(rows, ";")), columns=WANTED)
    assert contents(table) == (TEXTS, LABELS)


def test_a_single_column_keeps_its_commas(tmp_path):
    table = read_table(saved(tmp_path, "t.csv", "text\nyes, do\nno, never\n"), wanted=["text"])
    assert table.column("text") == ["yes, do", "no, never"]


def test_quotes_are_text_in_a_tsv_file_that_quotes_nothing(tmp_path):
    path = saved(tmp_path, "t.tsv", 'text\tlabel\n"Hi" he said\ta\n5" nails\tb\n')
    assert contents(read_table(path)) == (['"Hi" he said', '5" nails'], ["a", "b"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_not_guessed_but_can_be_named(tmp_path, encoding):
    path = saved(tmp_path, "t.csv", "text,label\nok,a\ncafé,b\n".encode(encoding))
    with pytest.raises(FedprivError, match=r"t.csv, line [13].*`encoding`"):
        read_table(path)
    assert read_table(path, encoding=encoding).column("text") == ["ok", "café"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no rows"),
        ("t.csv", "text,label\n", "no rows"),
        ("t.csv", "body,label\nx,a\n", "no column 'text'.*'body', 'label'"),
        ("t.csv", "text,label,text\nx,a,y\n", "2 columns named 'text'"),
        ("t.csv", "text,label\nx,a\nyes, do,b\ny,a\n", "line 3 has 3 cells"),
        ("t.csv", "text,label,note\nx,a,\nyes, do,b,\ny,a,\n", "line 3 has 4 cells"),
        ("t.csv", "text,label\nx,a\nbroken\nline,b\n", "line 3 has 1 cells"),
        ("t.csv", 'text,label\nx,a\n"open,b\ny,a\n"z",b\n', "line 3: a quote is not closed"),
        ("t.csv", f"text,label\n{'x' * 100_001},a\n", "line 2.*limit is 100,000"),
        ("t.csv", f"text,label\n{'x' * 200_000},a\n", "line 2.*limit"),
        ("t.csv", "text,label\nx,a\n".encode("utf-16-be"), "`encoding`"),
        ("t.jsonl", '{"text": "x", "label": 1}\n{"text": \n', "line 3.*not valid JSON"),
        ("t.jsonl", '{"text": "x", "label": 1}\n7\n', "line 2: expected an object"),
        ("t.json", "[" * 100_000, "not valid JSON"),
        ("t.xlsx", "text,label\n", "not a readable workbook"),
        ("t.parquet", "text,label\n", "not a whole Parquet file"),
        ("t.xls", "", "Save it as .xlsx"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_file_gets_a_message_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(FedprivError, match=message):
        read_table(saved(tmp_path, name, content), wanted=WANTED).column("text")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FedprivError, match=r"gone\.csv cannot be read"):
        read_table(tmp_path / "gone.csv")


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(tables.MAX_FILE_BYTES + 1)
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 10**6)
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("xl/sharedStrings.xml", " " * 2 * 10**6)
    for name in ("big.csv", "packed.xlsx"):
        with pytest.raises(FedprivError, match="past the limit"):
            read_table(tmp_path / name)


def test_half_an_escaped_emoji_becomes_valid_text(tmp_path):
    path = saved(tmp_path, "t.jsonl", '{"text": "cut \\ud83d"}\n{"text": "\\ud83d\\ude00"}')
    assert read_table(path).column("text") == ["cut ?", "😀"]


CELL = st.text('ab ,;\t|"\né', min_size=1, max_size=8).filter(str.strip)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = saved(tmp_path_factory.getbasetemp(), "any.csv", delimited([WANTED, *rows], delimiter))
    texts, labels = ([cell.strip() for cell in column] for column in zip(*rows, strict=True))
    assert contents(read_table(path, wanted=WANTED)) == (texts, labels)
