"""Dropout masks that depend on a row's own key, and not on its neighbours or on any generator."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpriv.training.gradients.segments import Segments

Keys = NDArray[np.uint64]

_WINDOWS = 1 << 18


def derived(keys: Keys, counters: NDArray[np.integer] | int) -> Keys:
    """New keys, by SplitMix64. Good for dropout; no privacy noise is ever drawn from them."""
    steps = np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)
    state = keys + steps * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Keys = state ^ (state >> np.uint64(31))
    return mixed


@lru_cache(maxsize=8)
def _pattern(rate: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A fixed shuffle of zeros and ones, scaled to mean one, twice over so that windows wrap."""
    kept = np.random.default_rng(0).permutation(_WINDOWS) >= round(rate * _WINDOWS)
    return torch.from_numpy(np.tile(kept / max(kept.mean(), 1e-9), 2)).to(device, dtype)


class Masks:
    """The masks of one packed microbatch.

    Drawing a number for every activation would take a CPU longer than the layer itself. Here each
    token draws one number, which picks a window of a long random pattern, and the window is copied.
    """

    def __init__(self, row_keys: Keys, rows: Segments) -> None:
        self._rows = rows
        self._keys = derived(np.repeat(row_keys, rows.lengths), rows.positions)
        self._draws = 0

    def draw(self, count: int, each: int = 1) -> Tensor:
        """Fresh window numbers, (count, each), for every token or else for every row."""
        keys = self._keys if count == len(self._keys) else self._keys[self._rows.starts]
        numbers = derived(keys[:, None], self._draws + np.arange(each))
        self._draws += each
        return self._rows.tensor((numbers % np.uint64(_WINDOWS)).astype(np.int64))

    @staticmethod
    def apply(values: Tensor, windows: Tensor, rate: float) -> Tensor:
        """`windows` has one number for each vector along the last axis of `values`."""
        table = _pattern(rate, values.dtype, values.device).unfold(0, values.shape[-1], 1)
        return values * table[windows.reshape(-1)].view(values.shape)
