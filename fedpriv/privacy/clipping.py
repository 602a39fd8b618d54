"""Bound each unit's contribution. This module needs torch alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

_PIECE = 256


@dataclass(frozen=True)
class Clipped:
    """A flat sum to which no unit gave more than `clip_norm`. Only this type takes noise."""

    total: Tensor
    clip_norm: float
    within: float = 0.0
    """Half for each unit within the bound, less half for each beyond it; a blank adds nothing."""


def clip_factors(norms: Tensor, clip_norm: float | Tensor) -> Tensor:
    """What to scale each contribution by. A non-finite one gets 0, and must be zeroed too."""
    return torch.where(norms.isfinite(), (clip_norm / norms).clamp(max=1.0), 0.0)


def within_votes(norms: Tensor, clip_norm: float | Tensor) -> Tensor:
    """Each unit's part of the adaptive count. A 0/1 vote would double what a blank can move it."""
    blank = ~norms.isfinite() | (norms == 0)
    return torch.where(blank, 0.0, torch.where(norms <= clip_norm, 0.5, -0.5))


def clip_and_sum(vectors: Tensor, clip_norm: float) -> Clipped:
    """Clip each row of `vectors`, one unit's contribution, and add them up."""
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    norms = _row_norms(vectors)
    usable = norms.isfinite()
    if not usable.all():
        vectors, norms = vectors[usable], norms[usable]
    total = clip_factors(norms, clip_norm).to(vectors.dtype) @ vectors
    return Clipped(total, clip_norm, float(within_votes(norms, clip_norm).sum()))


def _row_norms(vectors: Tensor) -> Tensor:
    """In short pieces: one float32 sum over millions of squares falls visibly short."""
    whole = vectors.shape[1] // _PIECE * _PIECE
    pieces = vectors[:, :whole].unflatten(1, (whole // _PIECE, _PIECE)).norm(dim=2)
    norms: Tensor = torch.cat([pieces, vectors[:, whole:]], dim=1).double().norm(dim=1)
    return norms
