"""The NumPyClients. Only trainable parameters travel, and `fit` is a cohort of one."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from flwr.client import NumPyClient
from flwr.common import Config, NDArrays, Scalar

from fedpriv.clients.summaries import Summarising, score_part, statistics_part
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import chosen
from fedpriv.privacy.aggregation import CLIP_NORM, NOISE_VARIANCE, WITHIN, Parts, Stage
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.plan import Plan
from fedpriv.privacy.randomness import Randomness
from fedpriv.training.adapted_head import AdaptedHead
from fedpriv.training.batches import Prepared
from fedpriv.training.loop import Member, clipped_gradients, train_cohort
from fedpriv.training.task import Parameters, Task, flatten, unflatten

Pieces = Iterator[tuple[list[int], Parts]]
"""What a cohort computed, piece by piece, with each piece's positions in the cohort."""


class HuggingFaceClient(NumPyClient):
    """Trains without noise: for runs that are not private, or where whole clients are the unit."""

    protects_rows = False

    def __init__(
        self, task: Task, plan: Plan, train: Prepared, test: Prepared, number: int = 0
    ) -> None:
        privacy = plan.experiment.privacy
        if privacy.uses_dpsgd != self.protects_rows:
            name = type(self).__name__
            raise FedprivError(f'A {name} cannot follow a plan with unit = "{privacy.unit}".')
        self.task, self.plan, self.train, self.test, self.number = task, plan, train, test, number
        self.units = int(train.units.max()) + 1

    def get_properties(self, config: Config) -> dict[str, Scalar]:
        return {"units": self.units}

    def get_parameters(self, config: Config) -> NDArrays:
        return list(self.task.initial_parameters().values())

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """One round. `config` has its "server-round", and its "clip-norm" if the bound adapts."""
        trust, number = self.plan.experiment.privacy.trust, int(config.get("server-round", 0))
        if trust == "distributed" or (self.protects_rows and trust != "local"):
            raise FedprivError(
                f'With trust = "{trust}" an update is protected by the steps around the client. '
                "It will send one only from within fedpriv's ClientApp."
            )
        if not 1 <= number <= self.plan.rounds:
            raise FedprivError(f'"server-round" must be from 1 to {self.plan.rounds}, as planned.')
        named = self._named(parameters)
        bound = float(config[CLIP_NORM]) if CLIP_NORM in config else None
        ((_, parts),) = self.fit_cohort([self], named, number, bound)
        fitted = unflatten(flatten(named) + parts.vectors[0], named)
        metrics: dict[str, Scalar] = {name: float(v[0]) for name, v in parts.metrics.items()}
        secret = self.plan.experiment.privacy.unit == "client" and not self.plan.shows_exact_values
        return list(fitted.values()), 1 if secret else self.units, metrics

    def evaluate(
        self, parameters: NDArrays, config: Config
    ) -> tuple[float, int, dict[str, Scalar]]:
        if not self.plan.shows_exact_values:
            raise FedprivError("In a private run a client releases no exact score.")
        parts = self.summary("scores", self._named(parameters), self.plan.rounds)
        metrics: dict[str, Scalar] = {name: float(v[0]) for name, v in parts.metrics.items()}
        return float(metrics.pop("loss")), int(parts.weights[0]), metrics

    def summary(self, stage: Stage, parameters: Parameters, attempt: int) -> Parts:
        """Its scores or its statistics, bounded and, where the plan has it so, noised."""
        randomness = self.randomness(stage, attempt)
        if stage == "scores":
            return score_part(self.task, self.plan, parameters, self.test, randomness)
        assert isinstance(self.task, Summarising)
        return statistics_part(self.task, self.plan, self.train, randomness)

    def randomness(self, purpose: str, attempt: int) -> Randomness:
        if self.plan.shows_exact_values:
            return Randomness.seeded(self.plan.experiment.seed, self.number, purpose, attempt)
        return Randomness.secret()

    @classmethod
    def fit_cohort(
        cls, clients: Sequence[Self], parameters: Parameters, number: int, clip_norm: float | None
    ) -> Pieces:
        """Each client's update after a round of local steps, all through one model."""
        task, plan = clients[0].task, clients[0].plan
        members = [client._member(number, clip_norm) for client in clients]
        settings, mu = plan.training_settings(number), plan.experiment.federation.proximal_mu
        units = np.array([client.units for client in clients], float)
        for trained in train_cohort(task, parameters, members, settings, proximal_mu=mu or 0.0):
            metrics = {}
            if plan.shows_exact_values:
                metrics["train_loss"] = np.nan_to_num(trained.losses, posinf=0.0)
            if cls.protects_rows and plan.adaptive:
                metrics[CLIP_NORM] = np.array(trained.clip_norms, float)
            yield trained.members, Parts(trained.updates, units[trained.members], metrics)

    def _member(self, number: int, clip_norm: float | None) -> Member:
        return Member(self.train, self.randomness("train", number))

    def _named(self, parameters: NDArrays) -> Parameters:
        return dict(zip(self.task.engine.parameters, parameters, strict=True))


class DPSGDClient(HuggingFaceClient):
    """Trains with DP-SGD, which protects each row or each person."""

    protects_rows = True

    @classmethod
    def step_cohort(
        cls, clients: Sequence[Self], parameters: Parameters, number: int, clip_norm: float | None
    ) -> Pieces:
        """Each client's gradient for one step: noised here under local trust, else only clipped."""
        task, plan = clients[0].task, clients[0].plan
        members = [client._member(number, clip_norm) for client in clients]
        if isinstance(task, AdaptedHead) and plan.trains_head_alone(number):
            gradients = task.head_gradients(parameters, members)
        else:
            gradients = clipped_gradients(task, parameters, members)
        for position, clipped in gradients:
            member = members[position]
            dpsgd = chosen(member.dpsgd)
            if plan.experiment.privacy.trust == "local":
                mean = dpsgd.release(clipped, member.randomness)
                vector, weight = mean.values, float(dpsgd.mechanism.units)
                metrics = {NOISE_VARIANCE: mean.variance, CLIP_NORM: mean.clip_norm}
            else:
                vector, weight = clipped.total, dpsgd.mechanism.expected_size
                metrics = {WITHIN: clipped.within} if plan.adaptive else {}
            yield [position], Parts.single(vector.cpu().numpy(), weight, metrics)

    def _member(self, number: int, clip_norm: float | None) -> Member:
        plan, schedule = self.plan, self.plan.schedule(self.units)
        bound = chosen(plan.bound(clip_norm))
        dpsgd = DPSGD(schedule.mechanism, bound, schedule.steps, plan.adaptive)
        return Member(self.train, self.randomness("train", number), dpsgd)
