"""Cross-entropy through a frozen output layer, without ever holding all the logits."""

import math
from typing import Any

import torch
from torch import Tensor

from fedpriv.training.gradients.products import product

# Words in one slice of the vocabulary: on a CPU, few enough for their logits to stay in its cache.
_CPU_SLICE, _GPU_SLICE = 2048, 8192


def vocabulary_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """`cross_entropy(hidden @ weight.T, targets, reduction="none")`."""
    losses: Tensor = _VocabularyLoss.apply(hidden, weight.detach(), targets)  # type: ignore[no-untyped-call]
    return losses


class _VocabularyLoss(torch.autograd.Function):
    """The gradient is `softmax @ weight - weight[target]`, so one sweep gives it with the loss.

    The sweep keeps a running maximum and rescales its sums when that rises, like flash attention.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        hidden = hidden.to(weight.dtype)
        # Powers of two are quicker than powers of e.
        scaled = hidden / math.log(2)
        highest = hidden.new_full((len(hidden), 1), -torch.inf)
        total, expected = torch.zeros_like(highest), torch.zeros_like(hidden)
        for part in weight.split(_CPU_SLICE if hidden.is_cpu else _GPU_SLICE):
            logits = product(scaled, part.T).to(weight.dtype)
            before, highest = highest, torch.maximum(highest, logits.amax(1, keepdim=True))
            shrink, shares = (before - highest).exp2_(), logits.sub_(highest).exp2_()
            total.mul_(shrink).add_(shares.sum(1, keepdim=True))
            if ctx.needs_input_grad[0]:
                expected.mul_(shrink).add_(product(shares, part))
        wanted = weight[targets]
        ctx.save_for_backward(expected.div_(total).sub_(wanted))
        return (highest * math.log(2) + total.log()).squeeze(1) - (hidden * wanted).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * gradient[:, None], None, None
