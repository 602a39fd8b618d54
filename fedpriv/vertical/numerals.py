"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5 €, 12%, or left out."""

import re
from collections.abc import Sequence

import numpy as np

from fedpriv.vertical.fixed_point import Floats

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null"})
# These may be real categories, but are no numbers.
_NO_NUMBER = MISSING | {"none", "-", "."}
_DECORATION = str.maketrans("−", "-", "$€£¥%'’ \u00a0\u202f")
# Far beyond any real value, and small enough to be squared.
_LARGEST = 1e100


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"\d*|[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+"
    number = rf"(?=[{decimal}]?\d)(?:{whole})(?:[{decimal}]\d*)?(?:e[+-]?\d+)?"
    return re.compile(rf"[+-]?(?:{number}|inf|infinity)", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


class Numerals:
    """A column's cells, and how well they read as numbers with each decimal mark."""

    def __init__(self, cells: Sequence[str]) -> None:
        self._cells = cells
        self._bare = {
            cell: cell.lower().translate(_DECORATION)
            for cell in set(cells)
            if cell.lower() not in _NO_NUMBER
        }
        self._unreadable = {
            mark: {cell for cell, bare in self._bare.items() if not pattern.fullmatch(bare)}
            for mark, pattern in _PATTERNS.items()
        }
        self.marks = [mark for mark, unreadable in self._unreadable.items() if not unreadable]
        """The decimal marks with which every cell reads."""

    def first_unreadable(self, mark: str | None = None) -> int:
        unreadable = self._unreadable[mark] if mark else min(self._unreadable.values(), key=len)
        return next(row for row, cell in enumerate(self._cells) if cell in unreadable)

    def mostly_numbers(self) -> bool:
        """Whether this is a measure with some text among it, and not a list of categories."""
        text = set.intersection(*self._unreadable.values())
        return not text or len(self._bare) - len(text) >= max(10, 4 * len(text))

    def first_ambiguous(self) -> int | None:
        """A row such as 1,234, in a column that does not settle what it means."""
        marked = {cell for cell, bare in self._bare.items() if "." in bare or "," in bare}
        all_points = len(marked) == len(self._bare) and not any("," in cell for cell in marked)
        if len(self.marks) < 2 or not marked or all_points:
            return None
        return next(row for row, cell in enumerate(self._cells) if cell in marked)

    def values(self, mark: str) -> Floats:
        """NaN where a number is missing."""
        group = "," if mark == "." else "."
        numbers = {
            cell: float(bare.replace(group, "").replace(mark, ".")) / (100 if "%" in cell else 1)
            for cell, bare in self._bare.items()
        }
        return np.clip([numbers.get(cell, np.nan) for cell in self._cells], -_LARGEST, _LARGEST)
