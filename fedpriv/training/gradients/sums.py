"""Where a backward pass leaves its gradients: added up at once, or held until they are clipped."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from fedpriv.training.gradients.factors import Factors, squared_norms
from fedpriv.training.gradients.segments import Segments


class Totals:
    """Running sums by parameter name, each with a leading axis, of which `owners` are in use."""

    def __init__(self, tensors: Mapping[str, Tensor], owners: Tensor) -> None:
        self.tensors, self.owners = tensors, owners

    def expect(self, name: str, positions: int) -> None:
        """Nothing is held, so there is nothing to plan."""

    def add(self, name: str, gradient: Tensor | Factors) -> None:
        """`gradient` has one entry, or one group, for each of the owners."""
        if isinstance(gradient, Factors):
            gradient.add_to(self.tensors[name], self.owners)
        else:
            self.tensors[name].index_add_(0, self.owners, gradient)


class Held:
    """The gradients of each unit in one microbatch, in whichever form is the smaller."""

    def __init__(self, totals: Totals, owners: Segments) -> None:
        self.totals, self.owners = totals, owners
        self._positions: dict[str, int] = defaultdict(int)
        self._formed: dict[str, Tensor] = {}
        self._factored: dict[str, list[Factors]] = defaultdict(list)

    def expect(self, name: str, positions: int) -> None:
        """Counts the uses of a parameter in the forward pass."""
        self._positions[name] += positions

    def add(self, name: str, gradient: Tensor | Factors) -> None:
        total = self.totals.tensors[name]
        if isinstance(gradient, Factors):
            height, width = total.shape[1:]
            factor_size = self._positions[name] * (width + (0 if gradient.one_hot else height))
            if 2 * factor_size < self.owners.total * height * width:
                self._factored[name].append(gradient)
                return
        if name not in self._formed:
            self._formed[name] = total.new_zeros(self.owners.total, *total.shape[1:])
        if isinstance(gradient, Factors):
            gradient.add_to(self._formed[name])
        else:
            self._formed[name] += gradient

    def norms(self, like: Tensor) -> Tensor:
        """Each unit's norm over all parameters, with every use of a parameter summed first."""
        for name in self._formed.keys() & self._factored.keys():
            for use in self._factored.pop(name):
                use.add_to(self._formed[name])
        squares = like.new_zeros(self.owners.total)
        for uses in self._factored.values():
            squares += squared_norms(uses)
        for gradient in self._formed.values():
            squares += row_squares(gradient)
        return squares.sqrt()

    def release(self, weights: Tensor) -> None:
        """Adds each unit's gradient, times its weight, to its owner's total."""
        while self._factored:
            name, uses = self._factored.popitem()
            for use in uses:
                self.totals.add(name, use.weighted(weights, self.owners))
        while self._formed:
            name, gradient = self._formed.popitem()
            gradient *= weights.view(-1, *[1] * (gradient.ndim - 1))
            self.totals.add(name, self.owners.sum(gradient))


def row_squares(values: Tensor) -> Tensor:
    """The squared norm of each entry of the first axis."""
    if values.ndim > 2:
        # One long float32 norm drifts by 1e-4 on a CPU. Short ones, then a pairwise sum, do not.
        values = torch.linalg.vector_norm(values, dim=-1)
    return values.square().reshape(len(values), -1).sum(1)
