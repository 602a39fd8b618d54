"""Matrix products of tensors that need no gradient, through oneDNN where that is quicker.

Torch's own float32 product goes through MKL, which runs at half the speed on AMD processors.
"""

import os
import platform

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN's default of 1,024 kept kernels fragments the heap by gigabytes over a long run.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")

# With fewer multiply-adds, or a thinner side, a call to oneDNN costs more than it saves.
_LEAST_WORK, _LEAST_SIDE = 1 << 22, 24
_HAS_ONEDNN = (
    platform.machine().lower() in ("x86_64", "amd64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def product(tokens: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`tokens @ matrix + bias`, where only the number of tokens varies from call to call."""
    if not _suits_onednn(tokens, matrix, len(tokens), *matrix.shape):
        return functional.linear(tokens, matrix.T, bias)
    return _onednn(_lengthened(tokens), matrix, bias)[: len(tokens)]


def exact_product(tokens: Tensor, matrix: Tensor) -> Tensor:
    """`tokens @ matrix`, with each row's result the same to the bit whatever the other rows.

    Both sides are rounded to so few bits that float64 adds their products with no error, in
    whichever order a kernel takes them.
    """
    bits = (53 - len(matrix).bit_length()) // 2

    def rounded(values: Tensor, axis: int) -> Tensor:
        largest = values.abs().amax(axis, keepdim=True).double()
        step = torch.ldexp(torch.ones_like(largest), largest.frexp().exponent - bits)
        return (values / step).round_().mul_(step)

    return (rounded(tokens, 1) @ rounded(matrix, 0)).to(tokens.dtype)


def products(tokens: Tensor, matrices: Tensor) -> Tensor:
    """`tokens[i] @ matrices[i]` for every `i`."""
    if not _suits_onednn(tokens, matrices, tokens.shape[1], *matrices.shape[1:]):
        return torch.bmm(tokens, matrices)
    return _stacked([product(a, b) for a, b in zip(tokens, matrices, strict=True)])


def outer_sums(left: Tensor, right: Tensor) -> Tensor:
    """`left[i].T @ right[i]` for every `i`. Tokens are on the axis that is summed over."""
    if not _suits_onednn(left, right, left.shape[1], left.shape[2], right.shape[2]):
        return torch.bmm(left.mT, right)
    pairs = zip(left, right, strict=True)
    return _stacked([_onednn(_lengthened(a).T, _lengthened(b)) for a, b in pairs])


def _round_length(tokens: int) -> int:
    """The next of a few lengths, at most an eighth apart.

    oneDNN takes a millisecond to build the kernel for a new shape, and then keeps its 700 kB.
    """
    step = max(32, 1 << max(tokens.bit_length() - 4, 0))
    return -(-tokens // step) * step


def _suits_onednn(a: Tensor, b: Tensor, tokens: int, height: int, width: int) -> bool:
    return (
        tokens * height * width >= _LEAST_WORK
        and min(tokens, height, width) >= _LEAST_SIDE
        and _HAS_ONEDNN
        and a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def _onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(a, weight, bias, "none", [], "")
    return result


def _lengthened(tokens: Tensor) -> Tensor:
    missing = _round_length(len(tokens)) - len(tokens)
    return torch.cat([tokens, tokens.new_zeros(missing, tokens.shape[1])]) if missing else tokens


def _stacked(parts: list[Tensor]) -> Tensor:
    return parts[0][None] if len(parts) == 1 else torch.stack(parts)
