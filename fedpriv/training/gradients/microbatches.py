"""The rows of one step, and how they are cut into passes through the model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedpriv.training.gradients.segments import Indices


@dataclass(frozen=True)
class Work:
    """Each array has one entry a row. A unit's rows all have the same owner.

    A row's loss is multiplied by its weight. A microbatch holds rows whose `sizes` add up to
    `budget` at most; if they will be `padded`, each counts as much as the largest. Where
    `most_rows` is given, it is the limit instead. Rows whose `widths` differ never share one.
    """

    units: Indices
    owners: Indices
    weights: NDArray[np.float64]
    sizes: Indices
    budget: int
    padded: bool = False
    most_rows: int | None = None
    widths: Indices | None = None

    @classmethod
    def to_score(cls, sizes: Indices, budget: int, padded: bool, most_rows: int | None) -> Self:
        same = np.zeros(len(sizes), np.int64)
        return cls(same, same, np.ones(len(sizes)), sizes, budget, padded, most_rows)

    def apart(self, units: Indices) -> Self:
        """Pads no unit to the length of another.

        Whoever chooses the weights can make padding spoil a row. One long row would then decide
        what all the rows beside it contribute.
        """
        if not self.padded:
            return self
        longest = np.zeros(units.max(initial=-1) + 1, np.int64)
        np.maximum.at(longest, units, self.sizes)
        return replace(self, widths=longest[units])

    def ordered(self) -> Indices:
        """Owners, and units within them, stay together, and like sizes are neighbours."""
        owner_sizes = np.bincount(self.owners, self.sizes)[self.owners]
        unit_sizes = np.bincount(self.units, self.sizes)[self.units]
        return np.lexsort((-self.sizes, self.units, -unit_sizes, self.owners, -owner_sizes))

    def fitting(self, rows: Indices) -> int:
        """How many of the leading `rows` fit in a microbatch. One always does."""
        if self.widths is not None and len(rows):
            rows = rows[: run_lengths(self.widths[rows[: self.most_rows or self.budget]])[0]]
        if self.most_rows:
            return min(self.most_rows, len(rows))
        sizes = self.sizes[rows[: self.budget]]
        costs = np.cumsum(sizes)
        if self.padded:
            costs = np.maximum.accumulate(sizes) * np.arange(1, len(sizes) + 1)
        return max(1, int(np.searchsorted(costs, self.budget, side="right")))

    def cut(self, rows: Indices, together: Indices | None = None) -> Iterator[Indices]:
        """Microbatches that never part equal values of `together`, even if over the budget."""
        ends = np.arange(1, len(rows) + 1)
        if together is not None:
            ends = np.cumsum(run_lengths(together[rows]))
        start = 0
        while start < len(rows):
            stop = start + self.fitting(rows[start:])
            first, last = np.searchsorted(ends, [start, stop], side="right")
            end = int(ends[max(first, last - 1)])
            yield rows[start:end]
            start = end


def run_lengths(values: Indices) -> Indices:
    """The lengths of the runs of equal neighbours."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.diff(changes, prepend=0, append=len(values)) if len(values) else changes


def runs(rows: Indices, values: Indices) -> list[Indices]:
    """`rows`, parted wherever their entry of `values` changes."""
    return np.split(rows, np.cumsum(run_lengths(values[rows]))[:-1])
