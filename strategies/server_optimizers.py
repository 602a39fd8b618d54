"""What the server does with a round's mean: a chain of at most two optimizers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Federation, chosen
from fedpriv.privacy.aggregation import Released, Vector
from fedpriv.privacy.plan import Plan
from fedpriv.strategies.layout import Arrays
from fedpriv.training.optimizers import SGD, Optimizer, make_optimizer


@dataclass
class ServerAdam(Optimizer):
    """FedAdam (Reddi et al. 2021), with the step-size correction that Flower applies."""

    betas: tuple[float, float] = (0.9, 0.99)
    tau: float = 1e-3

    def step(self, values: Tensor, gradient: Tensor, noise_variance: Tensor | float = 0.0) -> None:
        self.state["steps"] = self.state.get("steps", torch.tensor(0)) + 1
        power, (beta1, beta2) = int(self.state["steps"]) + 1, self.betas
        first = self._kept("first", values).lerp_(gradient, 1 - beta1)
        second = self._kept("second", values).lerp_(gradient.square(), 1 - beta2)
        rate = self.learning_rate * (1 - beta2**power) ** 0.5 / (1 - beta1**power)
        values.addcdiv_(first, second.sqrt().add_(self.tau), value=-rate)


class ServerStep:
    """Gradients go through the training optimizer first. Updates go through the strategy's."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._optimizers: dict[str, Optimizer] = {}
        if plan.sends_gradients:
            self._optimizers["training"] = make_optimizer(plan.experiment.training)
        if optimizer := _strategy_optimizer(plan.experiment.federation):
            self._optimizers["server"] = optimizer

    def apply(self, model: Vector, released: Released, round_number: int) -> Vector:
        start = torch.from_numpy(model)
        values, mean = start.clone(), torch.from_numpy(released.mean).to(start.dtype)
        if training := self._optimizers.get("training"):
            settings = self._plan.training_settings(round_number)
            training.learning_rate = chosen(settings.learning_rate)
            training.step(values, mean, released.variance)
        else:
            values += mean
        if server := self._optimizers.get("server"):
            values, pseudo_gradient = start.clone(), (start - values if training else -mean)
            server.step(values, pseudo_gradient)
        if not np.isfinite(values.numpy()).all():
            raise FedprivError(
                f"Training diverged in round {round_number}: lower the learning rate."
            )
        return values.numpy()

    def state(self) -> Arrays:
        return {
            f"{role}.{name}": tensor.numpy()
            for role, optimizer in self._optimizers.items()
            for name, tensor in optimizer.state.items()
        }

    def restore(self, state: Arrays) -> None:
        for key, array in state.items():
            role, _, name = key.partition(".")
            self._optimizers[role].state[name] = torch.tensor(array)


def _strategy_optimizer(federation: Federation) -> Optimizer | None:
    rate, momentum = federation.server_learning_rate, federation.server_momentum
    if federation.strategy == "fedavgm":
        return SGD(chosen(rate), chosen(momentum))
    if federation.strategy == "fedadam":
        return ServerAdam(chosen(rate), (chosen(momentum), 0.99))
    return None
