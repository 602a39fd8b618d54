"""Matrix products, through oneDNN where that is the quicker way to the same float32 result."""

import platform

import torch
from torch import Tensor
from torch.nn import functional

# Below this many multiply-adds, setting up a oneDNN kernel costs more than it saves.
_ONEDNN_FROM = 1 << 22
_HAS_ONEDNN = (
    platform.machine().lower() in ("x86_64", "amd64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def _suits_onednn(x: Tensor, work: int) -> bool:
    return (
        work >= _ONEDNN_FROM
        and _HAS_ONEDNN
        and x.is_cpu
        and x.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias` for matrices that need no gradient."""
    if not _suits_onednn(a, a.shape[0] * b.numel()) or b.dtype != a.dtype:
        return functional.linear(a, b.T, bias)
    if not (b.is_contiguous() or b.T.is_contiguous()):
        b = b.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return result


def products(a: Tensor, b: Tensor) -> Tensor:
    """`a[i] @ b[i]` for every `i`, for tensors that need no gradient."""
    if len(a) == 1:
        return product(a[0], b[0])[None]
    if _suits_onednn(a, a.shape[1] * b[0].numel() // 4):
        return torch.stack([product(left, right) for left, right in zip(a, b, strict=True)])
    return torch.bmm(a, b)
