"""Rows in the form that a task trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpriv.data.rows import NO_LABEL, Indices, Rows
from fedpriv.training.gradients.dropout import Keys
from fedpriv.training.gradients.tape import Tape


@dataclass(frozen=True, eq=False)
class Batch:
    """One microbatch on the device. `inputs` holds its rows end to end; `keys` are for dropout."""

    inputs: Tensor
    lengths: Indices
    labels: Tensor
    keys: Keys | None
    tape: Tape


@dataclass(frozen=True, eq=False)
class Prepared:
    """`inputs` holds the rows end to end: token ids, or one feature vector a row.

    `targets` counts the terms of each row's loss. A row with none is a blank in training.
    """

    inputs: NDArray[Any]
    lengths: Indices
    labels: Indices
    units: Indices
    targets: Indices

    @classmethod
    def of_features(cls, rows: Rows, features: NDArray[np.floating]) -> Self:
        usable = (rows.lengths > 0) & (rows.labels != NO_LABEL)
        ones = np.ones(len(rows), np.int64)
        return cls(features, ones, rows.labels, rows.units, ones * usable)

    @classmethod
    def of_tokens(cls, rows: Rows, *, vocabulary: int, longest: int, shortest: int = 1) -> Self:
        """Long rows are cut, and rows that the model cannot read lose their tokens.

        Neither is an error, which would tell whoever asked for the training about a row.
        """
        tokens, lengths = rows.tokens, rows.lengths
        kept = np.where(lengths < shortest, 0, np.minimum(lengths, longest))
        unknown = np.flatnonzero((tokens < 0) | (tokens >= vocabulary))
        kept[np.searchsorted(rows.offsets, unknown, side="right") - 1] = 0
        if kept.sum() != len(tokens):
            tokens = tokens[_positions(rows.offsets[:-1], kept)]
        return cls(tokens, kept, rows.labels, rows.units, np.minimum(kept, 1))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """One table, with the units of each part numbered after those of the parts before."""
        if len(parts) == 1:
            return parts[0]
        columns = {
            field.name: np.concatenate([getattr(part, field.name) for part in parts])
            for field in fields(cls)
        }
        counts = np.array([part.unit_count for part in parts])
        columns["units"] += np.repeat(np.cumsum(counts) - counts, [len(part) for part in parts])
        return cls(**columns)

    def __len__(self) -> int:
        return len(self.lengths)

    def of_classes(self, classes: int) -> Self:
        """A row whose label is none of them becomes a blank."""
        known = (self.labels >= 0) & (self.labels < classes)
        labels = np.where(known, self.labels, NO_LABEL)
        return replace(self, labels=labels, targets=self.targets * known)

    def rows(self) -> Rows:
        """Those that a table of tokens holds."""
        return Rows(self.inputs, np.append(0, np.cumsum(self.lengths)), self.labels, self.units)

    @cached_property
    def unit_count(self) -> int:
        return int(self.units.max(initial=-1)) + 1

    @cached_property
    def _starts(self) -> Indices:
        return np.cumsum(self.lengths) - self.lengths

    def batch(self, rows: Indices, tape: Tape, keys: Keys | None = None) -> Batch:
        lengths, device = self.lengths[rows], tape.groups.device
        inputs = torch.from_numpy(self.inputs[_positions(self._starts[rows], lengths)])
        inputs = inputs.to(device, tape.dtype if inputs.is_floating_point() else torch.long)
        labels = torch.from_numpy(np.maximum(self.labels[rows], 0)).to(device)
        return Batch(inputs, lengths, labels, keys, tape)


def _positions(starts: Indices, lengths: Indices) -> Indices:
    return np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
