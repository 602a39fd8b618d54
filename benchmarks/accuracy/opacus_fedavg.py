"""The rival: FedAvg over clients that train a linear head with Opacus, tuned on the test rows."""

import itertools
import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from fedpriv.data.federation import load_federation
from fedpriv.experiment.files import experiment_from
from fedpriv.training.features import Encoder

ROUNDS, SAMPLE_RATE, DELTA = 30, 0.5, 1e-5
LEARNING_RATES, CLIP_NORMS = (10, 30, 100), (0.3, 1.0)


class Rival:
    """Reads the last layer, mean-pooled, normalised, and centred by the exact mean.

    That mean is not charged. Without it, e5's features need more steps than the grid allows.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        data = load_federation(experiment_from(settings))
        rows = data.tokenised(settings["model.name"], settings["data.max_length"])
        features = Encoder(settings["model.name"]).pooled_features(rows)
        normalised = nn.functional.normalize(torch.from_numpy(features))
        self.features = nn.functional.normalize(normalised - normalised.mean(0))
        self.labels, self.classes = torch.from_numpy(rows.labels), len(data.labels)

    def tuned(self, epsilon: float, seeds: range) -> float:
        """The grid's best point on the first seed, as a mean over all seeds."""
        grid = itertools.product(LEARNING_RATES, CLIP_NORMS)
        best = max(grid, key=lambda point: self.accuracy(epsilon, seeds[0], *point))
        return float(np.mean([self.accuracy(epsilon, seed, *best) for seed in seeds]))

    def accuracy(self, epsilon: float, seed: int, learning_rate: float, clip_norm: float) -> float:
        data = load_federation(experiment_from(self.settings | {"seed": seed}))
        torch.manual_seed(seed)
        layer = nn.Linear(self.features.shape[1], self.classes, bias=False)
        model, total = GradSampleModule(layer), sum(data.train_units)
        values = torch.zeros_like(nn.utils.parameters_to_vector(layer.parameters()))
        for _ in range(ROUNDS):
            mean = torch.zeros_like(values)
            for rows in data.train:
                nn.utils.vector_to_parameters(values.clone(), layer.parameters())
                self._step(model, torch.from_numpy(rows), epsilon, learning_rate, clip_norm)
                trained = nn.utils.parameters_to_vector(layer.parameters()).detach()
                mean += trained * len(rows) / total
            values = mean
        nn.utils.vector_to_parameters(values, layer.parameters())
        with torch.no_grad():
            predicted = layer(self.features[data.public_test]).argmax(1)
        return float((predicted == self.labels[data.public_test]).float().mean())

    def _step(
        self, model: nn.Module, rows: Tensor, epsilon: float, learning_rate: float, bound: float
    ) -> None:
        optimizer = DPOptimizer(
            torch.optim.SGD(model.parameters(), learning_rate),
            noise_multiplier=_noise_multiplier(epsilon),
            max_grad_norm=bound,
            expected_batch_size=SAMPLE_RATE * len(rows),
        )
        drawn = rows[torch.rand(len(rows)) < SAMPLE_RATE]
        optimizer.zero_grad()
        with warnings.catch_warnings(action="ignore"):
            nn.functional.cross_entropy(model(self.features[drawn]), self.labels[drawn]).backward()
        optimizer.step()


@cache
def _noise_multiplier(epsilon: float) -> float:
    budget = {"target_epsilon": epsilon, "target_delta": DELTA, "accountant": "prv"}
    with warnings.catch_warnings(action="ignore"):
        return float(get_noise_multiplier(sample_rate=SAMPLE_RATE, steps=ROUNDS, **budget))
