"""From a file as people save it to a bounded matrix."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.data.tables import read_table
from fedpriv.errors import FedprivError
from fedpriv.vertical.features import LIMIT, Number, Preparation, fit_features
from fedpriv.vertical.holding import for_prediction, for_training
from fedpriv.vertical.job import Party


@pytest.fixture
def table(tmp_path):
    def write(**columns):
        columns = {"id": range(len(next(iter(columns.values()))))} | columns
        rows = [columns, *zip(*columns.values(), strict=True)]
        text = "".join(";".join(map(str, row)) + "\n" for row in rows)
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return read_table(tmp_path / "t.csv", delimiter=";")

    return write


def held(table, **party):
    return for_training(table, Party(name="bank", **party))


def prepared(holding):
    features = fit_features(holding.columns, np.arange(len(holding.ids)), True, print)
    return Preparation(features=features, intercept=True, decimal=holding.decimal)


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-0.25", "", "7"],
        ["1234,5", "-0,25", "NA", "7"],
        ["1,234.50", "-.25", "?", "+7."],
        ["1.234,50", "-2,5E-1", "n/a", "7"],
        ["1\u202f234,5 €", "−0,25 €", "-", "7 €"],
        ["123450%", "-25%", "", "700%"],
        ["$1,234.50", "-$0.25", "NULL", "$7"],
    ],
)
def test_numbers_read_the_same_however_they_are_written(table, cells):
    np.testing.assert_array_equal(held(table(x=cells)).columns["x"], [1234.5, -0.25, np.nan, 7])


def test_an_ambiguous_number_follows_the_other_columns_or_is_refused(table):
    unclear = ["1,234", "999"]
    assert held(table(x=unclear, y=["0,5", "2"])).columns["x"].tolist() == [1.234, 999]
    assert held(table(x=unclear, y=["0.5", "2"])).columns["x"].tolist() == [1234, 999]
    assert held(table(x=unclear), decimal=",").columns["x"].tolist() == [1.234, 999]
    with pytest.raises(FedprivError, match=r"line 2: '1,234' in 'x' can be read two ways"):
        held(table(x=unclear))


def test_new_rows_are_read_as_the_training_rows_were(table):
    preparation = prepared(held(table(x=["0,5", "2"], zip=["01", "01"]), categorical=["zip"]))
    new = for_prediction(table(ZIP=["01"], x=["1.234"]), Party(name="bank"), preparation)
    assert new.columns["x"].tolist() == [1234] and new.columns["zip"] == ["01"]
    assert preparation.unfamiliar(new.columns) == []
    assert preparation.unfamiliar({"zip": ["1", "2"]}) == ["zip"]
    with pytest.raises(FedprivError, match="line 2: 'many' in 'x' is not a number"):
        for_prediction(table(zip=["01"], x=["many"]), Party(name="bank"), preparation)


@pytest.mark.parametrize(
    ("columns", "party", "message"),
    [
        (
            {"id": ["a", "b", "a"], "x": [1, 2, 3]},
            {},
            "line 4: the id 'a' is a duplicate .* line 2",
        ),
        ({"id": ["é", "e\u0301"], "x": [1, 2]}, {}, "is a duplicate"),
        ({"id": ["a", ""], "x": [1, 2]}, {}, "line 3: the id is empty"),
        ({"y": ["no", "No"]}, {"label": "y"}, "exactly two values, and has 1"),
        ({"y": ["a", "b", "c"]}, {"label": "y"}, "exactly two values, and has 3: 'a', 'b', 'c'"),
        ({"y": [0, 1, "?"]}, {"label": "y"}, "line 4: the label is missing"),
        ({"y": [0, 1]}, {"label": "y", "positive": "yes"}, "the labels are '0', '1'"),
        ({"y": [0, 1]}, {"label": "y", "features": ["Y"]}, "cannot be a feature"),
        ({"x": [*range(20), "12 kg"]}, {}, "line 22: '12 kg' in 'x' is not a number"),
        ({"x": ["1.5", "2,5"]}, {}, "is not a number like the rest"),
        ({"x": [1, 65]}, {"standardize": False}, "line 3: 'x' is beyond ±64"),
        ({"x": [1, 2]}, {"features": []}, "no column to train on"),
    ],
)
def test_a_fault_in_the_table_is_named(table, columns, party, message):
    with pytest.raises(FedprivError, match=message):
        held(table(**columns), **party)


def test_ids_are_text_and_labels_are_not_told_apart_by_spelling(table):
    holding = held(table(id=["007", "7", "7.0"], y=["1.0", "0", "1"]), label="y")
    assert holding.ids == ["007", "7", "7.0"] and holding.labels.tolist() == [1, 0, 1]
    assert held(table(y=["Ja", "nein", "JA"]), label="y", positive="ja").labels.tolist() == [
        1,
        0,
        1,
    ]


@pytest.mark.parametrize("wild", [1e9, -1e30, 1e100])
@pytest.mark.parametrize("kind", ["normal", "binary"])
def test_one_wild_value_does_not_flatten_its_column(kind, wild):
    values = np.random.default_rng(0).normal(size=500)
    values = np.append(values if kind == "normal" else values > 0, wild)
    assert Number.fit("x", values, True).matrix(values)[:-1].std() > 0.3


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(*[st.lists(st.floats(), min_size=1, max_size=12)] * 2)
def test_no_value_leaves_the_range(training, new):
    training, new = (np.clip(values, -1e100, 1e100) for values in (training, new))
    matrix = Number.fit("x", training, True).matrix(np.append(training, new))
    assert np.abs(matrix).max() <= LIMIT


def test_opened_weights_give_the_same_odds_from_raw_values(table):
    amounts, towns = ["10", "250", "", "40", "1e30"], ["Köln", "KÖLN", "Bonn", "Bonn", "Ulm"]
    holding = held(table(amount=amounts, town=towns))
    preparation = prepared(holding)
    matrix = preparation.matrix(holding.columns, np.arange(5))
    weights = np.array([0.5, -1, 2, -3, 0.25])
    model = preparation.describe(weights)
    amount, town = model["columns"]["amount"], model["columns"]["town"]["weights"]
    by_hand = [
        model["offset"]
        + town.get(name.lower(), 0)
        + (amount["weight"] * min(float(cell), amount["high"]) if cell else amount["if_missing"])
        for cell, name in zip(amounts, towns, strict=True)
    ]
    assert set(town) == {"köln", "bonn"}
    np.testing.assert_allclose(by_hand, matrix @ weights)


def test_too_many_features_are_refused():
    columns = {str(name): [str(row // 2) for row in range(200)] for name in range(21)}
    with pytest.raises(FedprivError, match="2,100 features"):
        fit_features(columns, np.arange(200), True, print)
