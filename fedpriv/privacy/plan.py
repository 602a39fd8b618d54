"""The plan: every release of a run under one budget, worked out from public values alone."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedpriv.errors import FedprivError
from fedpriv.experiment.defaults import DEFAULT_EPSILON, with_defaults
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import filled_in
from fedpriv.experiment.settings import LEAST_BOUND, MOST_BOUND, Experiment, Training, chosen
from fedpriv.privacy.accounting import Releases, calibrate, single_release_noise, spent_epsilon
from fedpriv.privacy.mechanism import AdaptiveBound, Mechanism

COUNT_SHARE = 0.05  # Of each step's budget, for an adaptive bound's count.
SCORES_SHARE = 0.1  # Of the budget, when scored rows belong to the units that also train.
MOST_SHAPES = 32  # Past this many kinds of client, similar ones are calibrated together.
MOST_STEPS = 10**6  # Of one client in a run. Accounting for more takes minutes and gigabytes.


@dataclass(frozen=True)
class Schedule:
    """What one kind of client does in a round, and what it is charged for: never less."""

    mechanism: Mechanism
    steps: int
    charged: tuple[Mechanism, int]


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    facts: Facts
    training: Mapping[int, Schedule]
    """By a client's number of units. When the clients are the units, by their number."""
    statistics: Mechanism | None = None
    scores: Mechanism | None = None

    @property
    def rounds(self) -> int:
        """Attempts, strictly: one that fails is used up."""
        return chosen(self.experiment.federation.rounds)

    @property
    def epsilon(self) -> float | None:
        """That of the worst-off client, for the whole run."""
        if not self.training:
            return None
        return max(map(self.client_epsilon, self.training))

    def client_epsilon(self, units: int, *, credit_sampling: bool = True) -> float:
        """A site passes `credit_sampling=False`: it cannot check how it was chosen."""
        mechanism, steps = self.schedule(units).charged
        protects_clients = self.experiment.privacy.unit == "client"
        if protects_clients and not credit_sampling:
            mechanism = replace(mechanism, sample_rate=1.0)
        releases = (*_once(self.statistics), (mechanism, steps * self.rounds))
        if protects_clients:
            return self._spent((*releases, *_once(self.scores)))
        # Held-out units are in no other release, so the larger ε covers both kinds.
        return max(self._spent(releases), self._spent(_once(self.scores)))

    def epsilon_after(self, rounds: int) -> float | None:
        """What is spent by then. Long runs are accounted in stretches, each charged up front."""
        if not self.training or rounds >= self.rounds:
            return self.epsilon
        charged = {schedule.charged for schedule in self.training.values()}
        stretch = math.ceil(self.rounds / max(100 // len(charged), 4))
        stretches = math.ceil(rounds / stretch)
        if stretches * stretch > self.rounds:
            return self.epsilon
        opening, rounds = _once(self.statistics), stretches * stretch
        spent = ((*opening, (mechanism, steps * rounds)) for mechanism, steps in charged)
        return max(self._spent(releases, max(stretches, 1)) for releases in spent)

    def schedule(self, units: int) -> Schedule:
        if self.experiment.privacy.unit == "client":
            return self.training[self.facts.clients]
        if units not in self.training:
            raise FedprivError(f"The plan has no client with {units} units.")
        return self.training[units]

    @property
    def adaptive(self) -> AdaptiveBound | None:
        privacy = self.experiment.privacy
        if privacy.clipping != "adaptive":
            return None
        return AdaptiveBound(
            chosen(privacy.clip_quantile),
            chosen(privacy.clip_learning_rate),
            chosen(privacy.min_clip_norm),
            chosen(privacy.max_clip_norm),
        )

    def bound(self, proposed: float | None = None) -> float | None:
        """The round's clip norm. Only an adaptive one follows a proposal, within its limits."""
        if self.adaptive is None or proposed is None:
            return self.experiment.privacy.clip_norm
        return min(max(proposed, self.adaptive.lowest), self.adaptive.highest)

    @property
    def sends_gradients(self) -> bool:
        """A round is one DP-SGD step, and the optimizer keeps its state at the server."""
        experiment = self.experiment
        one_step = experiment.privacy.uses_dpsgd and experiment.training.local_steps == 1
        return one_step and not experiment.federation.is_custom

    def trains_head_alone(self, round_number: int) -> bool:
        """Such a round is noised and charged as any other."""
        return round_number <= (self.experiment.training.head_rounds or 0)

    @property
    def has_statistics(self) -> bool:
        """Without privacy they cost nothing, so a head always gets them."""
        free = not self.experiment.privacy.is_private and self.experiment.model.has_head
        return free or self.statistics is not None

    @property
    def shows_exact_values(self) -> bool:
        return self.experiment.data.is_study or not self.experiment.privacy.is_private

    @property
    def clients_per_round(self) -> int:
        return self.experiment.federation.clients_per_round or self.facts.clients

    @property
    def fewest_members(self) -> int:
        """Under masks, with fewer the server and the colluders would see one client's message."""
        return (self.experiment.privacy.colluders or 0) + 2

    def training_settings(self, round_number: int) -> Training:
        """The training settings with that round's learning rate."""
        training = self.experiment.training
        if training.schedule != "linear":
            return training
        rate = chosen(training.learning_rate) * (1 - (round_number - 1) / self.rounds)
        return training.model_copy(update={"learning_rate": rate})

    def _spent(self, releases: Releases, stretches: int = 1) -> float:
        return spent_epsilon(releases, chosen(self.experiment.privacy.delta), stretches)


def plan_with_defaults(experiment: Experiment, facts: Facts) -> Plan:
    """Choose whatever the experiment leaves open about the model and its training, then plan."""
    facts = _public(experiment, facts)
    return make_plan(with_defaults(experiment, facts), facts)


def make_plan(experiment: Experiment, facts: Facts) -> Plan:
    experiment = _completed(experiment, facts)
    privacy = experiment.privacy
    if not privacy.is_private:
        return Plan(experiment, facts, {})
    delta, budget = chosen(privacy.delta), privacy.epsilon
    if budget is None:
        # The noise is given, so the side releases are sized by what training comes to.
        budget = chosen(Plan(experiment, facts, _schedules(experiment, facts, ())).epsilon)
    statistics = scores = None
    if privacy.statistics_share:
        statistics = Mechanism(single_release_noise(budget, delta, privacy.statistics_share))
    side_releases = _once(statistics)
    if facts.test_units and not experiment.scored_at_server:
        share = SCORES_SHARE if privacy.unit == "client" else 1.0
        scores = Mechanism(single_release_noise(budget, delta, share))
        side_releases += _once(scores) if privacy.unit == "client" else ()
    return Plan(experiment, facts, _schedules(experiment, facts, side_releases), statistics, scores)


def _public(experiment: Experiment, facts: Facts) -> Facts:
    """Where a client is the unit, its number of rows is part of its secret."""
    if experiment.privacy.unit != "client":
        return facts
    scorers = 0 if experiment.scored_at_server else facts.clients
    return Facts(sizes={1: facts.clients}, test_units=scorers, labels=facts.labels)


def _schedules(experiment: Experiment, facts: Facts, others: Releases) -> dict[int, Schedule]:
    privacy, rounds = experiment.privacy, chosen(experiment.federation.rounds)
    cap = experiment.training.max_batch_size
    shapes = _rates_and_steps(experiment, facts)
    cover = _covering(shapes, experiment)

    def mechanism(noise: float, rate: float, units: int) -> Mechanism:
        count = privacy.count_noise_multiplier
        if privacy.clipping == "adaptive" and count is None:
            count = noise * math.sqrt(1 / COUNT_SHARE - 1)
        return Mechanism(noise, units, rate, count, cap if cap and cap < units else None)

    def schedule(units: int) -> Schedule:
        rate, steps = shapes[units]
        charged_rate, charged_steps = cover(rate, steps)
        # Only a cap makes ε depend on the number of units; without one, clients share the result.
        charged_units = units if cap else 1

        def releases(noise: float) -> Releases:
            return (
                *others,
                (mechanism(noise, charged_rate, charged_units), charged_steps * rounds),
            )

        noise = privacy.noise_multiplier or calibrate(
            releases, chosen(privacy.epsilon), chosen(privacy.delta)
        )
        charged = mechanism(noise, charged_rate, charged_units), charged_steps
        return Schedule(mechanism(noise, rate, units), steps, charged)

    return {units: schedule(units) for units in shapes}


def _rates_and_steps(experiment: Experiment, facts: Facts) -> dict[int, tuple[float, int]]:
    training = experiment.training
    if experiment.privacy.unit == "client":
        per_round = experiment.federation.clients_per_round or facts.clients
        # Under masks the server knows who is in a round, so choosing few earns nothing.
        rate = per_round / facts.clients if experiment.privacy.trust == "central" else 1.0
        return {facts.clients: (rate, 1)}
    shapes = {}
    for units in facts.sizes:
        rate = training.sample_rate or min(chosen(training.batch_size) / units, 1.0)
        steps = training.local_steps or chosen(training.local_epochs) * math.ceil(1 / rate - 1e-9)
        shapes[units] = rate, steps
        if (total := steps * chosen(experiment.federation.rounds)) > MOST_STEPS:
            raise FedprivError(
                f"A client would take {total:,} steps, and the limit is {MOST_STEPS:,}. Lower "
                "federation.rounds or the work in a round, or take larger batches."
            )
    if training.max_batch_size and len(shapes) > MOST_SHAPES:
        raise FedprivError(
            f"training.max_batch_size is accounted for up to {MOST_SHAPES} sizes of client, and "
            f"there are {len(shapes):,}. Remove it: microbatches already bound memory."
        )
    return shapes


def _covering(
    shapes: Mapping[int, tuple[float, int]], experiment: Experiment
) -> Callable[[float, int], tuple[float, int]]:
    """The rate and steps that a client is charged for. ε grows with both."""
    if experiment.privacy.trust != "local":
        # One noise serves all, so it must cover the client that samples most.
        highest = max(rate for rate, _ in shapes.values())
        return lambda _, steps: (highest, steps)
    if len(set(shapes.values())) <= MOST_SHAPES:
        return lambda rate, steps: (rate, steps)

    def up(value: float) -> float:
        return max(value, float(2 ** (math.ceil(8 * math.log2(value)) / 8)))

    return lambda rate, steps: (up(rate), int(up(steps)))


def _completed(experiment: Experiment, facts: Facts) -> Experiment:
    """Fill in the budget and the mechanism's constants, and check them against the facts."""
    privacy, federation = experiment.privacy, experiment.federation
    if federation.clients not in (None, facts.clients):
        raise FedprivError(
            f"federation.clients is {federation.clients}, but there are {facts.clients} clients."
        )
    units = facts.clients if privacy.unit == "client" else facts.train_units + facts.test_units
    if privacy.delta is not None and privacy.delta >= 1 / units:
        raise FedprivError(
            f"privacy.delta = {privacy.delta:g} would allow one of the {units:,} units to be "
            f"published outright. Keep it below {1 / units:.3g}, or leave it out."
        )
    members = federation.clients_per_round or facts.clients
    start = privacy.clip_norm or 1.0
    defaults: dict[str, Any] = {
        "federation.clients": facts.clients,
        "federation.server_momentum": 0.9,
        "federation.proximal_mu": 0.01,
        "evaluation.on": "server" if experiment.scored_at_server else "clients",
        "privacy.trust": "local" if privacy.uses_dpsgd else None,
        "privacy.epsilon": DEFAULT_EPSILON,
        "privacy.delta": min(1e-5, 0.1 / units),
        "privacy.clip_norm": start,
        "privacy.clipping": "fixed",
        "privacy.clip_quantile": 0.5,
        "privacy.clip_learning_rate": 0.2,
        "privacy.min_clip_norm": max(start / 1000, LEAST_BOUND),
        "privacy.max_clip_norm": min(start * 1000, MOST_BOUND),
        "privacy.colluders": max(members // 10, 1) if members > 2 else 0,
    }
    experiment = filled_in(experiment, defaults)
    if privacy.trust == "distributed" and members < (experiment.privacy.colluders or 0) + 2:
        raise FedprivError(
            'privacy.trust = "distributed" needs two more clients in a round than '
            f"privacy.colluders, but a round has {members}."
        )
    if federation.strategy == "fedprox" and experiment.training.local_steps == 1:
        raise FedprivError(
            'federation.strategy = "fedprox" would have no effect: its term is zero in a '
            "round's first step, and a round has only one. Raise training.local_steps, under "
            'privacy.trust = "local", or use "fedavg".'
        )
    return experiment


def _once(mechanism: Mechanism | None) -> Releases:
    return ((mechanism, 1),) if mechanism else ()
