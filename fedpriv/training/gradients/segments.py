"""Consecutive runs of a tensor's first axis: the tokens of a row, a unit or a client."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]

# Padding tokens times width that a bucket may waste rather than start another kernel.
_CPU_WASTE, _GPU_WASTE = 1 << 12, 1 << 22


@dataclass(frozen=True)
class Bucket:
    """Segments of similar length, padded to one width. `real` is None if nothing is padding."""

    members: Tensor
    width: int
    real: Tensor | None


class Segments:
    """Runs of the given lengths, none of them empty.

    Batched kernels need rectangles, so `split` lays the segments out in a few buckets. Padding
    repeats a segment's own last entry: even a NaN never reaches another segment.
    """

    def __init__(self, lengths: Indices, device: torch.device) -> None:
        self.lengths, self.device = lengths, device
        self.starts = np.cumsum(lengths) - lengths
        self.total = int(lengths.sum())

    def __len__(self) -> int:
        return len(self.lengths)

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    @cached_property
    def index(self) -> Tensor:
        """The segment of each entry."""
        return self.tensor(np.repeat(np.arange(len(self)), self.lengths))

    @cached_property
    def positions(self) -> Indices:
        """The place of each entry within its segment."""
        return np.arange(self.total) - np.repeat(self.starts, self.lengths)

    def merged(self, runs: "Segments") -> "Segments":
        """Longer segments, each made of one of the `runs` of these."""
        if len(runs) == len(self):
            return self
        return Segments(np.add.reduceat(self.lengths, runs.starts), self.device)

    def sum(self, values: Tensor) -> Tensor:
        if len(self) == self.total:
            return values
        if len(self) == 1:
            return values.sum(0, keepdim=True)
        return values.new_zeros(len(self), *values.shape[1:]).index_add(0, self.index, values)

    def spread(self, values: Tensor) -> Tensor:
        """One value a segment, repeated for each of its entries."""
        return values if len(self) == self.total else values.index_select(0, self.index)

    @cached_property
    def _members(self) -> list[Indices]:
        allowed = _CPU_WASTE if self.device.type == "cpu" else _GPU_WASTE
        sizes, counts = np.unique(self.lengths, return_counts=True)
        widths, waste = [int(sizes[-1])], 0
        for size, count in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
            waste += (widths[-1] - size) * count * widths[-1]
            if waste > allowed:
                widths.append(size)
                waste = 0
        bucket_of = np.searchsorted(widths[::-1], self.lengths)
        members = [np.flatnonzero(bucket_of == bucket) for bucket in range(len(widths))]
        return sorted(members, key=lambda chosen: int(chosen[0]))

    @cached_property
    def buckets(self) -> list[Bucket]:
        buckets = []
        for members in self._members:
            lengths = self.lengths[members]
            real = np.arange(lengths.max()) < lengths[:, None]
            mask = None if real.all() else self.tensor(real)
            buckets.append(Bucket(self.tensor(members), real.shape[1], mask))
        return buckets

    @cached_property
    def _moves(self) -> tuple[Tensor, Tensor] | None:
        """Indices into the buckets' layout and back, or None if it is the layout we have."""
        sources, real = [], []
        for members in self._members:
            lengths = self.lengths[members, None]
            steps = np.arange(lengths.max())
            sources.append((self.starts[members, None] + np.minimum(steps, lengths - 1)).ravel())
            real.append((steps < lengths).ravel())
        there, kept = np.concatenate(sources), np.flatnonzero(np.concatenate(real))
        if np.array_equal(there, np.arange(self.total)):
            return None
        back = np.empty(self.total, np.int64)
        back[there[kept]] = kept
        return self.tensor(there), self.tensor(back)

    def split(self, values: Tensor, *, zeroed: bool = False) -> list[Tensor]:
        """One (segments, width, ...) tensor a bucket. `zeroed` clears the padding of a matrix."""
        if self._moves is not None:
            values = values.index_select(0, self._moves[0])
        sizes = [len(bucket.members) * bucket.width for bucket in self.buckets]
        parts = []
        for bucket, part in zip(self.buckets, values.split(sizes), strict=True):
            part = part.unflatten(0, (-1, bucket.width))
            parts.append(
                part * bucket.real[..., None] if zeroed and bucket.real is not None else part
            )
        return parts

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        flat = [part.flatten(0, 1) for part in parts]
        values = flat[0] if len(flat) == 1 else torch.cat(flat)
        return values if self._moves is None else values.index_select(0, self._moves[1])

    def collect(self, results: Sequence[Tensor]) -> Tensor:
        """One result a segment, given bucket by bucket, in the segments' order."""
        if len(results) == 1:
            return results[0]
        ordered = results[0].new_empty(len(self), *results[0].shape[1:])
        for bucket, result in zip(self.buckets, results, strict=True):
            ordered.index_copy_(0, bucket.members, result)
        return ordered
