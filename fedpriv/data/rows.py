"""Tokenised rows, in flat arrays that processes can share without copying."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

NO_LABEL = -1


@dataclass(frozen=True, eq=False)
class Rows:
    """Row `i` is `tokens[offsets[i]:offsets[i + 1]]`.

    `units` numbers the protected unit of each row, from zero and without gaps: a row's own
    position, or its person. A row with no tokens is a blank: it keeps its place and adds nothing.
    """

    tokens: NDArray[np.int32]
    offsets: Indices
    labels: Indices
    units: Indices

    @classmethod
    def of(
        cls,
        sequences: Sequence[Sequence[int]],
        labels: Sequence[int] | Indices | None = None,
        units: Sequence[int] | Indices | None = None,
    ) -> Self:
        count = len(sequences)
        offsets = np.cumsum([0, *map(len, sequences)], dtype=np.int64)
        tokens = np.fromiter(chain.from_iterable(sequences), np.int32, offsets[-1])
        return cls(
            tokens,
            offsets,
            np.full(count, NO_LABEL) if labels is None else np.asarray(labels, np.int64),
            np.arange(count) if units is None else _renumbered(np.asarray(units, np.int64)),
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def lengths(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def unit_count(self) -> int:
        return int(self.units.max(initial=-1)) + 1

    def take(self, indices: Indices) -> Self:
        """The chosen rows, at a cost set by their number and not by the table's."""
        starts = self.offsets[indices]
        lengths = self.offsets[indices + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        positions = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        units = _renumbered(self.units[indices])
        return type(self)(self.tokens[positions], offsets, self.labels[indices], units)


def _renumbered(units: Indices) -> Indices:
    return np.unique(units, return_inverse=True)[1]
