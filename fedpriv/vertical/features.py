"""A party's columns as a bounded matrix, by statistics of its own training rows alone."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Section
from fedpriv.vertical.fixed_point import Floats
from fedpriv.vertical.schedule import Indices

# No feature is larger, so that log-odds stay far inside the fixed-point range.
LIMIT = 64.0
MOST_CATEGORIES = 100
MOST_FEATURES = 2000
_FENCE_SPREADS = 10

Column = Floats | list[str]


class Number(Section):
    """A value held within `low` and `high`, then scaled. A missing one counts as the mean."""

    column: str
    low: float = -LIMIT
    high: float = LIMIT
    mean: float = 0.0
    scale: float = 1.0
    missing_share: float = 0.0
    """If any training value was missing, a second feature says which."""

    @classmethod
    def fit(cls, column: str, values: Floats, standardize: bool) -> "Number":
        known = values[~np.isnan(values)]
        missing_share = 1 - len(known) / len(values) if len(known) else 0.0
        if not standardize:
            return cls(column=column, missing_share=missing_share)
        distinct = np.unique(known)
        if len(distinct) < 2:
            only = float(distinct.sum())
            return cls(column=column, low=only, high=only, mean=only, missing_share=missing_share)
        # One wild value would set the deviation and flatten the rest. The fence ignores it, and
        # is drawn from distinct values so that a column of mostly zeros keeps its other values.
        spread = max(
            np.quantile(distinct, 0.75, method="lower")
            - np.quantile(distinct, 0.25, method="higher"),
            np.quantile(np.diff(distinct), 0.5, method="lower") * len(distinct),
        )
        low, high = np.median(distinct) + _FENCE_SPREADS * spread * np.array([-1, 1])
        fenced = np.clip(known, low, high)
        mean, scale = float(fenced.mean()), float(fenced.std()) or 1.0
        low, high = max(low, mean - LIMIT * scale), min(high, mean + LIMIT * scale)
        return cls(
            column=column, low=low, high=high, mean=mean, scale=scale, missing_share=missing_share
        )

    @property
    def width(self) -> int:
        return 2 if self.missing_share else 1

    def matrix(self, values: Column) -> Floats:
        scaled = (np.clip(values, self.low, self.high) - self.mean) / self.scale
        missing = np.isnan(scaled) - self.missing_share
        return np.column_stack([np.nan_to_num(scaled), missing][: self.width])

    def describe(self, weights: Floats) -> tuple[dict[str, Any], float]:
        per_unit, missing = weights[0] / self.scale, weights[1:].sum()
        term = {"weight": per_unit, "low": self.low, "high": self.high}
        offset = -per_unit * self.mean - missing * self.missing_share
        return term | {"if_missing": per_unit * self.mean + missing}, offset


class Category(Section):
    """One centred indicator for each common value. A missing value is the category ""."""

    column: str
    shares: dict[str, float]

    @classmethod
    def fit(cls, column: str, values: list[str]) -> "Category":
        # A value seen once, such as a name, has nothing to teach but its own row's label.
        common = Counter(values).most_common(MOST_CATEGORIES)
        shares = {value: count / len(values) for value, count in sorted(common) if count > 1}
        return cls(column=column, shares=shares)

    @property
    def width(self) -> int:
        return len(self.shares)

    def matrix(self, values: Column) -> Floats:
        positions = {value: position for position, value in enumerate(self.shares)}
        codes = np.array([positions.get(str(value), -1) for value in values])
        indicators: Floats = (codes[:, None] == np.arange(self.width)).astype(np.float64)
        return indicators - np.array(list(self.shares.values()), np.float64)

    def describe(self, weights: Floats) -> tuple[dict[str, Any], float]:
        term = {"weights": dict(zip(self.shares, weights.tolist(), strict=True))}
        return term, -float(weights @ list(self.shares.values()))


class Preparation(Section):
    features: list[Number | Category]
    intercept: bool
    """Whether a last column of ones follows, as it does at the label holder."""
    decimal: str | None = None

    def matrix(self, columns: Mapping[str, Column], rows: Indices) -> Floats:
        parts = [feature.matrix(_at(columns[feature.column], rows)) for feature in self.features]
        return np.hstack([*parts, np.ones((len(rows), int(self.intercept)))])

    def unfamiliar(self, columns: Mapping[str, Column]) -> list[str]:
        """The columns of categories in which no new row has a value that the model knows."""
        return [
            feature.column
            for feature in self.features
            if isinstance(feature, Category)
            and feature.shares
            and feature.shares.keys().isdisjoint(columns[feature.column])
        ]

    def describe(self, weights: Floats) -> dict[str, Any]:
        """This party's part of the log-odds, in its columns' own units."""
        terms, start, offset = {}, 0, float(weights[-1]) if self.intercept else 0.0
        for feature in self.features:
            terms[feature.column], shift = feature.describe(weights[start : start + feature.width])
            start, offset = start + feature.width, offset + shift
        return {"offset": offset, "columns": terms}


def fit_features(
    columns: Mapping[str, Column], rows: Indices, standardize: bool, note: Callable[[str], None]
) -> list[Number | Category]:
    features: list[Number | Category] = []
    for name, column in columns.items():
        if not isinstance(values := _at(column, rows), list):
            features.append(Number.fit(name, values, standardize))
            continue
        features.append(category := Category.fit(name, values))
        if (covered := sum(category.shares.values())) < 0.9:
            note(
                f"{name!r} is read as categories, and {1 - covered:.0%} of its rows have one "
                "that is too rare to use."
            )
    if (width := sum(feature.width for feature in features)) > MOST_FEATURES:
        raise FedprivError(
            f"The columns make {width:,} features, counting each category, and the limit is "
            f"{MOST_FEATURES:,}. Choose fewer with `features`."
        )
    return features


def _at(column: Column, rows: Indices) -> Column:
    return [column[row] for row in rows.tolist()] if isinstance(column, list) else column[rows]
