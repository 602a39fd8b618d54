"""Cross-entropy through a frozen output layer, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from fedpriv.training.gradients.products import product

# Logits in one slice of the vocabulary: on a CPU, few enough to stay in its cache.
_CPU_LOGITS, _GPU_LOGITS = 1 << 21, 1 << 27


def vocabulary_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """`cross_entropy(hidden @ weight.T, targets, reduction="none")`."""
    losses: Tensor = _VocabularyLoss.apply(hidden, weight.detach(), targets)
    return losses


class _VocabularyLoss(torch.autograd.Function):
    """The gradient is `softmax @ weight - weight[target]`, so one sweep gives it with the loss.

    The sweep keeps a running maximum and rescales its sums when that rises, like flash attention.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        hidden = hidden.to(weight.dtype)
        size = max(256, (_CPU_LOGITS if hidden.is_cpu else _GPU_LOGITS) // len(hidden) // 256 * 256)
        highest = hidden.new_full((len(hidden), 1), -torch.inf)
        total, expected = torch.zeros_like(highest), torch.zeros_like(hidden)
        for part in weight.split(size):
            logits = product(hidden, part.T).to(weight.dtype)
            before, highest = highest, torch.maximum(highest, logits.amax(1, keepdim=True))
            shrink, shares = (before - highest).exp_(), logits.sub_(highest).exp_()
            total.mul_(shrink).add_(shares.sum(1, keepdim=True))
            if ctx.needs_input_grad[0]:
                expected.mul_(shrink).add_(product(shares, part))
        wanted = weight[targets]
        ctx.save_for_backward(expected.div_(total).sub_(wanted))
        return (highest + total.log()).squeeze(1) - (hidden * wanted).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * gradient[:, None], None, None
