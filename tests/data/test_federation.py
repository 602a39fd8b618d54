import csv
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from fedpriv.data import partitions
from fedpriv.data.federation import load_federation, load_public_test, read_site, split_site
from fedpriv.data.labels import MAX_CLASSES
from fedpriv.errors import FedprivError
from fedpriv.experiment.files import experiment_from

PERSONS = {"privacy.unit": "person", "data.person": "patient_id"}
CLIENTS = {"privacy.unit": "client", "privacy.trust": "central"}
BY_BRANCH = {"federation.partition": "column", "federation.column": "branch"}


def write(path, rows, header=("text", "label", "patient_id", "branch")):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def tickets(count=200, start=0):
    """Sorted by label. A text names its row, its person and its branch."""
    rows = [(i, int(i**0.8), int(i**0.8) % 5) for i in range(start, start + count)]
    return [
        [f"{i} p{p} b{b}", "ab"[2 * (i - start) >= count], f"p{p}", f"b{b}"] for i, p, b in rows
    ]


def experiment(source, settings=None):
    return experiment_from({"data.source": str(source), **(settings or {})})


def load(source, settings=None):
    return load_federation(experiment(source, settings))


def words(data, rows, position=0):
    return [data.texts[row].split()[position] for row in rows]


def layout(data):
    return [[rows.tolist() for rows in part] for part in (data.train, data.test)]


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "tickets.csv", tickets())


def test_a_file_is_shuffled_over_ten_clients_who_hold_a_fifth_out(file):
    data = load(file)
    assert (data.labels, data.partition, data.public_test) == (("a", "b"), "iid", None)
    assert (data.train_units, data.test_units) == ([16] * 10, [4] * 10)
    assert sorted(np.concatenate([*data.train, *data.test])) == list(range(200))
    assert all(len(set(data.row_labels[rows])) == 2 for rows in data.train)
    assert layout(data) == layout(load(file)) != layout(load(file, {"seed": 1}))


@pytest.mark.parametrize("settings", [{}, PERSONS, BY_BRANCH, PERSONS | BY_BRANCH])
@pytest.mark.parametrize("subset", [{}, {"data.train_rows": 90, "data.test_rows": 20}])
def test_where_a_row_goes_depends_on_neither_texts_nor_labels(file, settings, subset):
    changed = [["" if i % 7 else "x", "ab"[i % 2], *row[2:]] for i, row in enumerate(tickets())]
    first, second = (
        load(path, settings | subset) for path in (file, write(file.with_stem("other"), changed))
    )
    assert layout(first) == layout(second)
    assert (first.train_units, first.test_units) == (second.train_units, second.test_units)


@pytest.mark.parametrize("settings", [{}, BY_BRANCH, {"data.train_rows": 100}])
def test_a_persons_rows_stay_together_and_count_as_one_unit(file, settings):
    data = load(file, PERSONS | settings)
    everyone = Counter(row[2] for row in tickets())
    parts = [*data.train, *data.test]
    for rows, units in zip(parts, [*data.train_units, *data.test_units], strict=True):
        here = Counter(words(data, rows, 1))
        assert here == {person: everyone[person] for person in here}
        assert len(here) == len(set(data.row_units[rows])) == units


def test_only_the_rows_in_use_are_kept(file):
    data = load(file, {"data.train_rows": 50, "data.test_rows": 30, "federation.clients": 4})
    assert (data.train_units, sum(data.test_units), len(data.texts)) == ([13, 13, 12, 12], 30, 80)


def test_iid_and_column_partitions_are_those_of_flwr_datasets(file):
    import datasets
    from flwr_datasets.partitioner import IidPartitioner, NaturalIdPartitioner

    def theirs(partitioner, columns):
        partitioner.dataset = datasets.Dataset.from_dict(columns)
        return [list(partitioner.load_partition(i)["n"]) for i in range(partitioner.num_partitions)]

    ours = partitions.ByOwner(partitions.iid(23, 5), 5)
    assert [rows.tolist() for rows in ours] == theirs(IidPartitioner(5), {"n": range(23)})
    data = load(file, BY_BRANCH | {"data.public_test": str(write(file.with_stem("t"), tickets()))})
    columns = {"n": range(200), "branch": [row[3] for row in tickets()]}
    assert [rows.tolist() for rows in data.train] == theirs(NaturalIdPartitioner("branch"), columns)


def test_a_small_alpha_gives_clients_their_own_labels_and_leaves_none_empty():
    def purity(alpha):
        settings = {"federation.partition": "dirichlet", "federation.alpha": alpha}
        data = load("demo", settings | {"federation.clients": 20})
        counts = np.array(data.details()["partition"]["counts"])
        assert counts.sum(axis=1).tolist() == data.train_units and min(data.train_units) >= 1
        return counts.max(axis=1).sum() / counts.sum()

    assert purity(0.02) > 0.75 and purity(100.0) < 0.35


def test_a_hundred_thousand_clients_each_get_their_own_rows(tmp_path):
    rows = [[f"t u{i % 100_000}", "ab"[i % 2], f"u{i % 100_000}"] for i in range(200_000)]
    settings = {"federation.partition": "column", "federation.column": "user"}
    data = load(write(tmp_path / "t.csv", rows, ["text", "label", "user"]), settings)
    assert (len(data.train), min(data.train_units)) == (100_000, 1)
    assert sum(data.test_units) == pytest.approx(40_000, rel=0.02)
    assert set(words(data, [*data.train[77_777], *data.test[77_777]], 1)) == {"u77777"}


def test_fewer_clients_than_values_is_a_subset_in_which_each_keeps_a_row(file):
    by_person = {"federation.partition": "column", "federation.column": "patient_id"}
    data = load(file, by_person | {"federation.clients": 30, "data.train_rows": 35})
    assert (len(data.train), min(data.train_units), sum(data.train_units)) == (30, 1, 35)
    assert [set(words(data, rows, 1)) for rows in data.train] == [{name} for name in data.names]


def test_a_folder_is_one_client_a_file_and_a_site_gets_its_simulated_rows(tmp_path):
    paths = [
        write(tmp_path / "a.csv", tickets(60)),
        write(tmp_path / "b.csv", tickets(37, 100)),
        write(tmp_path / "c.csv", tickets(1, 300)),
    ]
    (tmp_path / "~$a.xlsx").touch()
    (tmp_path / "photo.png").touch()
    settings = PERSONS | {"data.labels": ["a", "b"], "seed": 3}
    data = load(tmp_path, settings)
    assert (data.partition, data.names, data.train_units[2]) == ("files", ["a", "b", "c"], 1)
    assert "not read: 'photo.png'" in data.notes[0]
    own = experiment(tmp_path, settings).data
    for client, path in enumerate(paths):
        site = split_site(read_site(own, path, "classification"), own, seed=3, hold_out=True)
        assert words(site, site.train[0]) == words(data, data.train[client])
        assert words(site, site.test[0]) == words(data, data.test[client])


def test_a_serving_site_turns_unusable_rows_into_blanks_that_keep_their_place(tmp_path):
    rows = tickets(10)
    rows[2][1], rows[4][1], rows[6][2] = "", "unheard of", ""
    path = write(tmp_path / "t.csv", rows)
    own = experiment(path, PERSONS | {"data.labels": ["a", "b"]}).data
    with pytest.raises(FedprivError, match="line 4: the label is missing"):
        read_site(own, path, "classification")
    corpus = read_site(own, path, "classification", strict=False)
    assert [i for i, text in enumerate(corpus.texts) if not text] == [2, 4, 6]
    assert len(corpus.notes) == 2


def test_a_test_split_is_scored_by_the_clients_or_in_a_study_at_the_server(tmp_path):
    write(tmp_path / "train.csv", tickets(100))
    write(tmp_path / "test.csv", tickets(40, 1000))
    dealt = load(tmp_path, {"federation.clients": 2})
    assert (dealt.train_units, dealt.test_units) == ([50, 50], [20, 20])
    assert min(map(int, words(dealt, np.concatenate(dealt.test)))) == 1000
    study = load(tmp_path, {"data.public": True, "evaluation.on": "server"})
    assert (len(study.public_test), sum(study.test_units)) == (40, 0)
    assert study.details()["partition"]["rows"] == 100 and dealt.details() == {}


def test_persons_in_both_splits_are_held_out_anew(tmp_path):
    write(tmp_path / "train.csv", tickets()[::2])
    write(tmp_path / "test.csv", tickets()[1::2])
    data = load(tmp_path, PERSONS)
    trained, scored = (set(words(data, np.concatenate(p), 1)) for p in (data.train, data.test))
    assert scored and not trained & scored and len(data.texts) == 200
    assert "both splits" in data.notes[0]


def test_a_public_test_file_is_no_client_and_a_server_scores_the_same_rows(tmp_path):
    write(tmp_path / "a.csv", tickets())
    public = write(tmp_path / "open.csv", [r[:2] for r in tickets(50, 900)], ["text", "label"])
    settings = {"data.public_test": str(public), "data.test_rows": 20, "data.labels": ["b", "a"]}
    data = load(tmp_path, settings | PERSONS)
    server = load_public_test(experiment("elsewhere", settings))
    assert (len(data.train), len(data.train[0]), len(data.public_test)) == (1, 200, 20)
    assert words(server, server.public_test) == words(data, data.public_test)
    assert server.row_labels.tolist() == data.row_labels[data.public_test].tolist()


@pytest.mark.parametrize(
    ("cells", "classes", "numbers"),
    [
        (["Yes", "no", "YES ", "Yes", "No", "no"], ("no", "Yes"), [1, 0, 1, 1, 0, 0]),
        (["10", "2.0", "2", "-1", "10,0"], ("-1", "2", "10"), [2, 1, 1, 0, 2]),
        (
            ["NA", "None", "caf\xe9", "caf\xe9", "cafe\u0301"],
            ("café", "NA", "None"),
            [1, 2, 0, 0, 0],
        ),
    ],
)
def test_labels_keep_their_names_however_they_are_typed(tmp_path, cells, classes, numbers):
    data = load(write(tmp_path / "t.csv", [["x", cell] for cell in cells], ["text", "label"]))
    assert (data.labels, data.row_labels.tolist()) == (classes, numbers)


def test_text_columns_are_joined_in_a_file_with_no_header(tmp_path):
    path = write(tmp_path / "t.csv", [["2", "", "body two"]], ["1", "Title", "body one"])
    described = {"data.columns": ["label", "title", "body"], "data.text": ["title", "body"]}
    assert load(path, described).texts == ["Title body one", "body two"]


def relabelled(labels):
    return [[*row[:1], label, *row[2:]] for row, label in zip(tickets(9999), labels, strict=False)]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (relabelled(["a", "b", "", "a"]), {}, "line 4: the label is missing.*data.label"),
        (relabelled(["a", "b", "#N/A"]), {}, "line 4: the label is missing"),
        (relabelled("abc"), {"data.labels": ["a", "b"]}, "line 4: the label 'c'.*data.labels"),
        (relabelled([*"ab" * 20, "Ann Lee"]), {}, "line 42: no other row has.*data.labels"),
        (
            relabelled([*"abab", *"cc", *"ab" * 20]),
            BY_BRANCH | CLIENTS,
            "line 6: no other client has",
        ),
        (relabelled([*"abab", *"cc", *"ab" * 20]), PERSONS, "line 6: no other person has"),
        (relabelled("aaa"), {}, "has 1 different values"),
        (relabelled(np.arange(3000) * 1.5), {}, "line 2 onward.*3,000 different.*data.label"),
        (relabelled(np.arange(300) // 2 * 7), {}, "group a quantity"),
        (tickets(), {"data.labels": [*map(str, range(MAX_CLASSES + 1))]}, "limit is 1,000"),
        (tickets(), {"data.labels": ["a", "A", "b"]}, "cannot be told apart"),
        ([["x", "a", "", ""], ["y", "b", "p", ""]], PERSONS, r"line 2: 'patient_id' \(data.person"),
        ([["", "a", "", ""], ["", "b", "", ""]], {}, "no text in any row"),
        (tickets(), {"data.text": "body"}, r"no column 'body' \(data.text\).*data.columns"),
        (tickets(), {"data.text": "label"}, "different columns"),
        (tickets(), {"federation.clients": 161}, "only 160 rows"),
        (tickets(), BY_BRANCH | {"federation.clients": 6}, "only 5 values"),
        (tickets(), BY_BRANCH | {"federation.column": "Label"}, "voids ε"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, rows, settings, message):
    with pytest.raises(FedprivError, match=message):
        load(write(tmp_path / "t.csv", rows), settings)


def test_private_rows_cannot_be_named_as_public_or_be_read_twice(file):
    with pytest.raises(FedprivError, match=r"cannot be data\.source"):
        load(file, {"data.public_test": str(file)})
    write(file.with_stem("tickets - Copy"), tickets())
    assert "costs ε twice" in load(file.parent).notes[-1]
    file.with_suffix(".tsv").write_text("text\tlabel\nx\ta\n")
    with pytest.raises(FedprivError, match=r"'tickets\.csv', 'tickets\.tsv'"):
        load(file.parent)


def test_a_column_of_repeating_ids_is_pointed_out_when_records_are_protected(file):
    assert 'data.person = "patient_id"' in load(file).notes[0]
    assert load(file, PERSONS).notes == []
    unique = [[*row[:2], number, row[3]] for number, row in enumerate(tickets())]
    assert load(write(file, unique)).notes == []


def test_tokenising_keeps_blanks_and_says_how_much_is_cut(tmp_path):
    from tests.tiny_models import tiny_tokenizer

    tiny_tokenizer().save_pretrained(tmp_path / "model")
    rows = [["abc", "a"], ["", "b"], ["abcdef", "a"], ["abcdefg", "b"]]
    data = load(write(tmp_path / "t.csv", rows, ["text", "label"]))
    table = data.tokenised(str(tmp_path / "model"), 8)
    assert (table.lengths.tolist(), table.labels.tolist()) == ([5, 0, 8, 8], [0, 1, 0, 1])
    assert "line 3: no text" in data.notes[0] and "about 25% of the texts" in data.notes[1]
    with pytest.raises(FedprivError, match="at most 128"):
        data.tokenised(str(tmp_path / "model"), 129)


def test_a_hub_data_set_keeps_its_class_names_and_skips_an_unlabelled_test_split(monkeypatch):
    import datasets

    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["z", "y"])}
    )
    splits = {
        name: datasets.Dataset.from_dict({"text": [name] * 2, "label": labels}, features)
        for name, labels in {"train": [0, 1], "test": [-1, -1], "validation": [1, 1]}.items()
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("a/b", "c"): splits}[name])
    data = load("a/b:c")
    assert (data.labels, data.texts[2:]) == (("z", "y"), ["validation"] * 2)
    with pytest.raises(FedprivError, match="a/gone is not a file or folder"):
        load("a/gone")
    with pytest.raises(FedprivError, match=r"gone\.csv cannot be read"):
        load("a/gone.csv")


def test_the_demo_is_learnable_but_not_trivial():
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    data = load("demo")
    features, train = TfidfVectorizer().fit_transform(data.texts), np.concatenate(data.train)
    model = LogisticRegression().fit(features[train], data.row_labels[train])
    assert 0.75 < model.score(features[data.public_test], data.row_labels[data.public_test]) < 0.95


def test_loading_a_file_imports_nothing_heavy(file):
    program = (
        "import sys; from fedpriv.data.federation import load_federation as load;"
        "from fedpriv.experiment.files import experiment_from as make;"
        "load(make({'data.source': sys.argv[1]}));"
        "sys.exit(bool({'torch', 'datasets', 'transformers', 'pandas'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program, file], check=False).returncode == 0


@pytest.mark.skipif("FEDPRIV_DATA" not in os.environ, reason="FEDPRIV_DATA is not set")
def test_the_public_data_sets_load_from_local_copies():
    imdb = load("imdb", {"data.train_rows": 200, "data.test_rows": 100})
    assert imdb.labels == ("neg", "pos") and 0.35 < imdb.row_labels[imdb.public_test].mean() < 0.65
    assert load("ag-news").labels == ("World", "Sports", "Business", "Sci/Tech")


def test_a_protected_units_number_of_rows_moves_no_other_unit(tmp_path):
    def sizes(first, settings):
        rows = [f"text,yes,p{p}" for p in range(50) for _ in range(5 if p else first)]
        (tmp_path / "t.csv").write_text("\n".join(["text,label,user", *rows]))
        common = {"data.train_rows": 30, "data.labels": ["yes", "no"]}
        return load(tmp_path / "t.csv", common | settings).train_units

    person = {"privacy.unit": "person", "data.person": "user", "federation.clients": 2}
    assert sizes(5, person) == sizes(30, person) == [15, 15]
    client = {"privacy.unit": "client", "privacy.trust": "central"}
    with pytest.raises(FedprivError, match="secret number of rows"):
        sizes(5, client | {"federation.partition": "column", "federation.column": "user"})


def test_a_site_that_serves_takes_a_text_of_any_length(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(f"text,label\nshort,yes\n{'x' * 300_000},no\n")
    data = experiment_from({"data.source": str(path), "data.labels": ["yes", "no"]}).data
    with pytest.raises(FedprivError, match="the limit"):
        read_site(data, path, "classification")
    assert read_site(data, path, "classification", strict=False).labels.tolist() == [0, 1]


CSV = b"text,label\none,a\n%s\ntwo,b\n" + b'"three\nlines\nlong",a\nx,y,z\n'
JSON_LINES = b'{"text": "one", "label": "a"}\n%s\n{"text": "two", "label": "b"}\n'


@pytest.mark.parametrize(
    ("name", "row", "read"),
    [
        ("t.csv", b"a comma, unquoted,a", ""),
        ("t.csv", b"no label", ""),
        ("t.csv", b'"never closed,a', ""),
        ("t.csv", b'"closed" early,a', ""),
        ("t.csv", b"caf\xe9,a", "caf\ufffd"),
        ("t.jsonl", b'{"text": "cut sh', ""),
        ("t.jsonl", b"7", ""),
        ("t.jsonl", b'{"text": "x", "Text": "y", "label": "a"}', ""),
    ],
)
def test_at_a_site_that_has_joined_a_broken_line_changes_no_other_row(tmp_path, name, row, read):
    path, is_csv = tmp_path / name, name == "t.csv"
    path.write_bytes((CSV if is_csv else JSON_LINES) % row)
    data = experiment(path, {"data.labels": ["a", "b"]}).data
    with pytest.raises(FedprivError, match=f"line {2 + is_csv}"):
        read_site(data, path, "classification")
    corpus = read_site(data, path, "classification", strict=False)
    assert corpus.texts == ["one", read, "two", *["three\nlines\nlong", ""] * is_csv]
    assert f"line {2 + is_csv}" in corpus.notes[0]
    assert not is_csv or any("line 8 has 3 cells" in note for note in corpus.notes)


def test_half_an_emoji_in_a_workbook_is_still_text_for_a_tokenizer(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    for row in (["text", "label"], ["cut _xD83D_", "a"], ["whole", "b"]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    assert load(tmp_path / "t.xlsx").texts == ["cut ?", "whole"]
