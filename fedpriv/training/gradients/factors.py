"""A weight matrix's gradient, kept as the two thin factors that it is the product of."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedpriv.training.gradients.products import outer_sums
from fedpriv.training.gradients.segments import Segments

# The relative error allowed for in each term of a ghost norm, in units of the last place.
_ROUNDINGS = 32


@dataclass(frozen=True)
class Factors:
    """Each group's gradient is the sum of `outer(left[t], right[t])` over its positions `t`.

    For an embedding, `left` holds row numbers, which stand for one-hot vectors.
    """

    left: Tensor
    right: Tensor
    groups: Segments

    @property
    def one_hot(self) -> bool:
        return not self.left.is_floating_point()

    def add_to(self, total: Tensor, slots: Tensor | None = None) -> None:
        """Adds the gradient of group `g` to `total[slots[g]]`, or else to `total[g]`."""
        groups, left, right = self.groups, self.left, self.right
        if self.one_hot:
            index = groups.index if slots is None else slots[groups.index]
            total.index_put_((index, left), right, accumulate=True)
            return
        # Zeroing the padding copies a side, so let that be the thin one.
        thin = left.shape[1] <= right.shape[1]
        sides = groups.split(left, zeroed=thin), groups.split(right, zeroed=not thin)
        for bucket, a, b in zip(groups.buckets, *sides, strict=True):
            members = bucket.members if slots is None else slots[bucket.members]
            total.index_add_(0, members, outer_sums(a, b))

    def weighted(self, weights: Tensor, runs: Segments) -> "Factors":
        """The weighted sum of each of the `runs` of groups."""
        column, merged = self.groups.spread(weights)[:, None], self.groups.merged(runs)
        if self.one_hot or self.right.shape[1] <= self.left.shape[1]:
            return Factors(self.left, self.right * column, merged)
        return Factors(self.left * column, self.right, merged)


def squared_norms(uses: Sequence[Factors]) -> Tensor:
    """Each group's squared norm of the sum of all uses of one matrix, without forming that sum."""
    lookups = _concatenated([use for use in uses if use.one_hot])
    dense = _concatenated([use for use in uses if not use.one_hot])
    if lookups and dense:
        cross = _inner_products(lookups, dense)
        return (_lookup_squares(lookups) + _gram_squares(dense) + 2 * cross).clamp_min(0)
    if lookups:
        return _lookup_squares(lookups)
    assert dense
    return _gram_squares(dense)


def _concatenated(uses: Sequence[Factors]) -> Factors | None:
    if len(uses) < 2:
        return uses[0] if uses else None
    order = torch.cat([use.groups.index for use in uses]).argsort(stable=True)
    lengths = np.sum([use.groups.lengths for use in uses], axis=0)
    left, right = torch.cat([use.left for use in uses]), torch.cat([use.right for use in uses])
    return Factors(left[order], right[order], Segments(lengths, order.device))


def _gram_squares(use: Factors) -> Tensor:
    """|LᵀR|² = <LLᵀ, RRᵀ>: the ghost norm.

    It errs upward. Otherwise large terms that cancel, or a factor whose squares underflow beside
    a huge one, could hide a gradient from the clipping; and a server may choose the weights.
    """
    groups, limits = use.groups, torch.finfo(use.right.dtype)
    lost = limits.tiny * max(use.left.shape[1], use.right.shape[1])
    if len(groups) == groups.total:
        left, right = (side.norm(dim=1) + lost**0.5 for side in (use.left, use.right))
        return torch.square(left * right)
    results = []
    for bucket, left, right in zip(
        groups.buckets, groups.split(use.left), groups.split(use.right), strict=True
    ):
        left, right = left @ left.mT, right @ right.mT
        terms = left * right
        doubt = _ROUNDINGS * limits.eps * terms.abs() + lost * (left.abs() + right.abs())
        if bucket.real is not None:
            real = bucket.real[:, None] & bucket.real[:, :, None]
            terms, doubt = terms * real, doubt * real
        results.append(terms.sum((1, 2)).clamp_min(0) + doubt.sum((1, 2)))
    return groups.collect(results)


def _lookup_squares(use: Factors) -> Tensor:
    """Repeats of a token within a group are added up before they are squared."""
    count = len(use.groups)
    pairs, inverse = (use.left * count + use.groups.index).unique(return_inverse=True)
    sums = use.right.new_zeros(len(pairs), use.right.shape[1]).index_add_(0, inverse, use.right)
    doubt = torch.finfo(sums.dtype).eps * use.groups.sum(use.right.norm(dim=1).square())
    return torch.index_add(doubt, 0, pairs % count, sums.norm(dim=1).square())


def _inner_products(lookups: Factors, dense: Factors) -> Tensor:
    """Between the two gradients of an embedding that is also the output layer."""
    first, second = lookups.groups.lengths.tolist(), dense.groups.lengths.tolist()
    parts = zip(
        lookups.left.split(first),
        lookups.right.split(first),
        dense.left.split(second),
        dense.right.split(second),
        strict=True,
    )
    return torch.stack([(left[:, ids] * (b @ a.T)).sum() for ids, a, left, b in parts])
