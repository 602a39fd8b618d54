"""What a layer rule sees of the microbatch that is going through the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedpriv.training.gradients.dropout import Keys, Masks
from fedpriv.training.gradients.factors import Factors
from fedpriv.training.gradients.products import exact_product, product, products
from fedpriv.training.gradients.segments import Indices, Segments
from fedpriv.training.gradients.sums import Held, Totals

Gradient = Callable[[Tensor, Tensor], Tensor | Factors]


class UntraceableError(Exception):
    """Rows' gradients cannot be told apart within a batch. The engine then goes one by one."""


@dataclass(frozen=True)
class Places:
    """Which group and which owner each position of a layer's input belongs to."""

    groups: Segments
    owners: Segments


class Tape:
    """One pass over rows that form consecutive groups, which form consecutive owners.

    A group is what gradients are summed over: a row, a person or a client. An owner is a client,
    and may have values of its own for the trainable parameters.
    """

    def __init__(
        self,
        groups: Segments,
        owners: Segments,
        names: Mapping[int, str],
        values: Mapping[str, Tensor],
        sink: Held | Totals | None,
        dtype: torch.dtype,
    ) -> None:
        self.groups, self.owners, self.dtype = groups, owners, dtype
        self.anchor = torch.zeros((), device=groups.device, requires_grad=True)
        self.tokens: Segments | None = None
        self.masks: Masks | None = None
        self.watched: set[str] = set()
        # While set, a backward pass only checks that these groups get no gradient.
        self.silent: Tensor | None = None
        # For each parameter that such a pass has reached, whether its layer got any gradient.
        self.heard: dict[str, bool] = {}
        self.exact = False
        self._names, self._values, self._sink = names, values, sink
        self._places: dict[int, Places] = {}

    def pack(self, lengths: Indices, dropout_keys: Keys | None = None) -> Segments:
        """Declares that layers will see the rows' tokens end to end, or else one vector a row."""
        self.tokens = Segments(lengths, self.groups.device)
        if dropout_keys is not None:
            self.masks = Masks(dropout_keys, self.tokens)
        return self.tokens

    def places(self, shape: tuple[int, ...]) -> Places:
        """`shape` is that of a layer's input without its feature axes."""
        count, rows, device = int(np.prod(shape)), self.groups.total, self.groups.device
        if len(self.groups) == 1:
            whole = Segments(np.array([count]), device)
            return self._places.setdefault(count, Places(whole, whole))
        if self.tokens is not None and shape[:2] == (1, self.tokens.total):
            lengths = self.tokens.lengths
        elif self.tokens is not None and count in (self.tokens.total, rows):
            lengths = self.tokens.lengths if count > rows else np.ones(rows, np.int64)
        elif self.tokens is None and shape[:1] == (rows,):
            lengths = np.ones(rows, np.int64)
        else:
            raise UntraceableError
        if count not in self._places:
            groups = Segments(lengths * (count // lengths.sum()), device).merged(self.groups)
            self._places[count] = Places(groups, groups.merged(self.owners))
        return self._places[count]

    def trains(self, *parameters: Tensor | None) -> bool:
        return any(id(parameter) in self._names for parameter in parameters)

    def value(self, parameter: Tensor) -> Tensor:
        """The value to compute with. It has one more, leading, axis if owners have their own."""
        name = self._names.get(id(parameter))
        return parameter.detach() if name is None else self._values[name]

    def spread(self, parameter: Tensor, places: Places) -> Tensor:
        """A value that broadcasts over positions."""
        value = self.value(parameter)
        return value if value.ndim == parameter.ndim else places.owners.spread(value)

    def watch(
        self, y: Tensor, x: Tensor, places: Places, *rules: tuple[Tensor | None, Gradient]
    ) -> Tensor:
        """Has the backward pass call `rule(x, gradient of y)` for each trainable parameter.

        `y` has one entry a position, and was computed from `value` or `spread`. A rule returns its
        parameter's gradient for each group, as a tensor or as `Factors`.
        """
        sink = self._sink
        wanted = [(self._names[id(p)], rule) for p, rule in rules if id(p) in self._names]
        if sink is None or not wanted or not torch.is_grad_enabled():
            return y
        for name, _ in wanted:
            self.watched.add(name)
            sink.expect(name, places.groups.total)
        saved, version = [x.detach()], x._version

        def record(gradient: Tensor) -> None:
            if self.silent is not None:
                reached = gradient.abs() > 0
                if reached[places.groups.spread(self.silent)].any():
                    raise UntraceableError
                for name, _ in wanted:
                    self.heard[name] = self.heard.get(name) or bool(reached.any())
                return
            inputs = saved.pop()
            if inputs._version != version:
                raise RuntimeError(f"The input of {wanted[0][0]} was changed in place after use.")
            if inputs.is_floating_point():
                inputs = inputs.to(self.dtype)
            for name, rule in wanted:
                sink.add(name, rule(inputs, gradient.to(self.dtype)))

        # Nothing below the lowest trainable layer needs a gradient, so the graph starts here.
        y = y if y.requires_grad else y + self.anchor
        y.register_hook(record)
        return y

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool = False
    ) -> Tensor:
        """`x @ weight.T + bias`, or `x @ weight + bias` if the weight is stored `transposed`."""
        flat, value = x.reshape(-1, x.shape[-1]), self.value(weight)
        matrix = value if transposed else value.mT
        if not self.trains(weight, bias):
            y = _product(flat, matrix, None if bias is None else bias.detach(), None, self.exact)
            return y.view(*x.shape[:-1], -1)
        places = self.places(x.shape[:-1])
        groups = places.groups
        offset = None if bias is None else self.spread(bias, places)
        y = self.watch(
            _product(flat, matrix, offset, places.owners, self.exact),
            flat,
            places,
            (weight, lambda x, g: Factors(x, g, groups) if transposed else Factors(g, x, groups)),
            (bias, lambda x, g: groups.sum(g)),
        )
        return y.view(*x.shape[:-1], -1)


def _times(x: Tensor, matrix: Tensor, owners: Segments | None) -> Tensor:
    if matrix.ndim == 2:
        return product(x, matrix)
    assert owners is not None
    pairs = zip(owners.buckets, owners.split(x), strict=True)
    return owners.join([products(part, matrix[bucket.members]) for bucket, part in pairs])


class _Product(torch.autograd.Function):
    """`x @ matrix + bias`, with one matrix for all or one an owner. Only `x` gets a gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        owners: Segments | None,
        exact: bool,
    ) -> Tensor:
        ctx.matrix, ctx.owners = matrix, owners
        if matrix.ndim == 2 and (bias is None or bias.ndim == 1) and not exact:
            y = product(x, matrix, bias)
        else:
            y = exact_product(x, matrix) if exact else _times(x, matrix, owners)
            y = y if bias is None else y.add_(bias)
        # Autograd forbids changing a view that a Function returns in place, as ReLU may.
        return y.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _times(gradient, ctx.matrix.mT.to(gradient.dtype), ctx.owners), *[None] * 4


_product: Callable[..., Tensor] = _Product.apply
