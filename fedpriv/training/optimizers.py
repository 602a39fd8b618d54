"""Optimizers on flat tensors. A leading axis holds one client each; the server has none."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedpriv.experiment.settings import Training, chosen

# The least share of the noise's variance that AdamW leaves in its second moment.
NOISE_FLOOR = 0.01
# AdamW makes ten passes, so it takes this many values at a time, which stay in the cache.
_SLICE = 1 << 19


@dataclass
class Optimizer(ABC):
    """`state` is all that it remembers: save it, and assign it to go on."""

    learning_rate: float
    state: dict[str, Tensor] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def step(self, values: Tensor, gradient: Tensor, noise_variance: Tensor | float = 0.0) -> None:
        """Changes `values` in place. Clients that have finished drop off the end of the axis."""

    def _kept(self, name: str, like: Tensor) -> Tensor:
        if name not in self.state:
            self.state[name] = torch.zeros_like(like)
        return self.state[name][: len(like)]


@dataclass
class SGD(Optimizer):
    """The arithmetic of `torch.optim.SGD`, with weight decay kept out of the momentum."""

    momentum: float = 0.0
    weight_decay: float = 0.0

    def step(self, values: Tensor, gradient: Tensor, noise_variance: Tensor | float = 0.0) -> None:
        if self.weight_decay:
            values.mul_(1 - self.learning_rate * self.weight_decay)
        if self.momentum:
            gradient = self._kept("velocity", values).mul_(self.momentum).add_(gradient)
        values.sub_(gradient, alpha=self.learning_rate)


@dataclass
class AdamW(Optimizer):
    """The arithmetic of `torch.optim.AdamW`, less the noise's share of the second moment.

    Noise of a known variance adds just that to the expected squared gradient. Left in, it swamps
    the differences between coordinates that Adam is meant to even out (Tang et al. 2024).
    """

    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def step(self, values: Tensor, gradient: Tensor, noise_variance: Tensor | float = 0.0) -> None:
        self.state["steps"] = self.state.get("steps", torch.tensor(0)) + 1
        steps, (beta1, beta2) = int(self.state["steps"]), self.betas
        noise = self._kept("noise", values[..., :1]).mul_(beta2).add_(noise_variance * (1 - beta2))
        noisy, floor = bool(noise.any()), NOISE_FLOOR * noise
        tensors = values, gradient, self._kept("first", values), self._kept("second", values)
        width = max(256, _SLICE // noise.numel())
        for value, slope, first, second in zip(*(t.split(width, -1) for t in tensors), strict=True):
            first.lerp_(slope, 1 - beta1)
            second.mul_(beta2).addcmul_(slope, slope, value=1 - beta2)
            scale = (second - noise).clamp_min_(floor).sqrt_() if noisy else second.sqrt()
            scale.div_((1 - beta2**steps) ** 0.5).add_(self.eps)
            if self.weight_decay:
                value.mul_(1 - self.learning_rate * self.weight_decay)
            value.addcdiv_(first, scale, value=-self.learning_rate / (1 - beta1**steps))


def make_optimizer(settings: Training) -> Optimizer:
    rate, decay = chosen(settings.learning_rate), settings.weight_decay or 0.0
    if settings.optimizer == "adamw":
        return AdamW(rate, decay)
    return SGD(rate, settings.momentum or 0.0, decay)
