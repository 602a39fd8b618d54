"""Choose what the user left open, from public facts alone. docs/defaults.md explains the rule.

Clipped gradients all have about the bound's length, so what matters is how far the weights travel
in the whole run. The best distance lets noise alone move each weight by a fixed amount, `drift`.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import filled_in
from fedpriv.experiment.settings import Experiment, chosen

ENCODER = "intfloat/e5-small-v2"
LANGUAGE_MODEL = "distilgpt2"
DEFAULT_EPSILON = 3.0

LARGEST_COHORT = 1000  # Of clients in a round of DP-FedAvg, to bound its time.
PLAIN_STEPS = 200  # That a transformer takes one after another, in a run without noise.
LEAST_MULTIPLIER = 0.6  # However rare a draw, ε needs about this much noise.
ADAPTER_NOISE = 3e-5  # With less than this, an adapter under the head repays its time.
ADAPTER_ROUNDS = 20  # Few and large, since for the same passes that takes the least noise.

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Constants:
    """Those of one way of tuning."""

    drift: float
    """The standard deviation that a whole run's noise leaves in each weight."""
    longest_step: float
    """How far a step may go, however little noise there is."""
    clip_norm: float
    momentum: float
    adam_rate: float
    """AdamW's learning rate where steps are not noised."""


CONSTANTS = {
    "head": Constants(drift=0.6, longest_step=160.0, clip_norm=0.3, momentum=0.0, adam_rate=0.08),
    "head+lora": Constants(0.7, 300.0, clip_norm=0.3, momentum=0.5, adam_rate=0.08),
    "lora": Constants(drift=0.03, longest_step=4.0, clip_norm=0.1, momentum=0.8, adam_rate=1e-3),
    "full": Constants(drift=0.005, longest_step=1.0, clip_norm=0.1, momentum=0.8, adam_rate=5e-5),
}


def with_model(experiment: Experiment) -> Experiment:
    """Choose the model. It needs no facts, so sites can be asked whether they hold it."""
    is_lm = experiment.model.task == "causal-lm"
    return filled_in(experiment, {"model.name": LANGUAGE_MODEL if is_lm else ENCODER})


def with_defaults(experiment: Experiment, facts: Facts) -> Experiment:
    """Choose what to train and how. The plan fills in the budget and the mechanism's constants."""
    experiment = filled_in(with_model(experiment), _tuning(experiment, facts))
    if experiment.privacy.uses_dpsgd:
        stages = (_dpsgd_work, _dpsgd_steps)
    elif experiment.privacy.is_private:
        stages = (_client_work, _client_steps)
    else:
        stages = (_plain_work, _plain_steps)
    # How much work is done comes first, and the step size follows from it, whoever chose it.
    for stage in stages:
        experiment = filled_in(experiment, stage(experiment, facts))
    return filled_in(
        experiment,
        {
            "federation.server_learning_rate": 1.0,
            "training.momentum": 0.0,
            "training.weight_decay": 0.0,
            "training.schedule": "constant",
            "training.average_last": 0.0,
            "privacy.clipping": "fixed",
        },
    )


def _tuning(experiment: Experiment, facts: Facts) -> dict[str, Any]:
    model, federation, privacy = experiment.model, experiment.federation, experiment.privacy
    given = experiment.settings()
    if model.task == "causal-lm" or any(
        key.startswith(("model.lora_", "model.dropout")) for key in given
    ):
        tune = "lora"
    else:
        # Settings that were meant for a head could make an adapter's run a hundred times as long.
        left_to_us = federation.strategy == "fedavg" and not any(
            key.startswith(("training.", "federation.rounds")) for key in given
        )
        quiet = privacy.uses_dpsgd and _dpsgd_noise(experiment, facts) < ADAPTER_NOISE
        tune = "head+lora" if left_to_us and quiet else "head"
    return {
        "model.tune": tune,
        "model.lora_rank": 8,
        "model.lora_alpha": 2.0 * (model.lora_rank or 8),
        "model.lora_freeze_a": privacy.is_private,
        # Noise regularises more than enough.
        "model.dropout": not privacy.is_private,
    }


def _dpsgd_work(experiment: Experiment, facts: Facts) -> dict[str, Any]:
    federation, training = experiment.federation, experiment.training
    noise, head_rounds = _dpsgd_noise(experiment, facts), 0
    # FedProx acts between a round's steps, and other strategies expect models that have moved.
    steps = 4 if federation.strategy == "fedprox" else 1
    # A row costs a pass through the model each time it is drawn, so the passes are few.
    passes = max(100_000 / facts.train_units, 1.0)
    if experiment.model.tune == "head":
        rounds, rate = _head_rounds(noise), 1.0
    elif experiment.model.tune == "head+lora":
        rounds = federation.rounds or ADAPTER_ROUNDS + _or(training.head_rounds, 2 * ADAPTER_ROUNDS)
        head_rounds = 2 * rounds // 3
        # It is left out where the rounds cannot have it.
        used = filled_in(experiment, {"training.head_rounds": head_rounds}).training.head_rounds
        rate = min(min(passes, 3.0) / (rounds - (used or 0)), 1.0)
    else:
        rounds = int(min(max(0.02 / noise, 30), 150))
        rate = min(min(passes, 2.0) / (federation.rounds or rounds), 1.0)
    return {
        "federation.rounds": rounds,
        "training.head_rounds": head_rounds,
        "training.sample_rate": _rounded(rate),
        "training.local_steps": steps if experiment.privacy.trust in (None, "local") else 1,
        "privacy.statistics_share": _statistics_share(experiment, noise),
    }


def _dpsgd_steps(experiment: Experiment, facts: Facts) -> dict[str, Any]:
    federation, training = experiment.federation, experiment.training
    constants, units = CONSTANTS[chosen(experiment.model.tune)], facts.train_units
    rate = training.sample_rate or min(chosen(training.batch_size) * facts.clients / units, 1.0)
    local_steps = training.local_steps or chosen(training.local_epochs) * math.ceil(1 / rate)
    steps = chosen(federation.rounds) * local_steps
    multiplier = _step_multiplier(experiment, units, rate, steps)
    noise = multiplier * _noise_copies(experiment, facts) / (rate * units)
    length = _step_length(constants, noise, steps, units)

    # Momentum would multiply a rate that the user gives, and a client forgets it every round.
    at_server = local_steps == 1 and federation.strategy == "fedavg"
    momentum = constants.momentum if at_server and training.learning_rate is None else 0.0
    momentum = _or(training.momentum, momentum)
    clip_norm = experiment.privacy.clip_norm or _within_limits(experiment, constants.clip_norm)
    optimizer = _private_optimizer(experiment)
    if optimizer == "adamw":
        # Adam moves each weight by about its rate in every step, whatever the bound.
        learning_rate = length * noise / 2
    else:
        learning_rate = length * (1 - momentum) / clip_norm
    return {
        "training.optimizer": optimizer,
        "training.learning_rate": _rounded(learning_rate * _server_damping(experiment)),
        "training.momentum": momentum,
        "training.average_last": _averaged_share(experiment),
        "privacy.clip_norm": clip_norm,
        "federation.server_learning_rate": _adam_rate(experiment, constants),
    }


def _client_work(experiment: Experiment, facts: Facts) -> dict[str, Any]:
    """Nothing here reads the clients' numbers of rows, which this guarantee keeps secret."""
    federation, is_head = experiment.federation, experiment.model.tune == "head"
    noise = _whole_budget_multiplier(experiment, facts.clients) / facts.clients
    cohort = min(facts.clients, LARGEST_COHORT)
    if not is_head and experiment.privacy.trust == "central":
        cohort = min(cohort, max(facts.clients // 10, 100))
    return {
        "federation.rounds": _head_rounds(noise) if is_head else 50,
        "federation.clients_per_round": cohort if cohort < facts.clients else None,
        "training.batch_size": 256 if is_head else 16,
        "training.local_steps": 4 if federation.strategy == "fedprox" else 1,
        "privacy.statistics_share": _statistics_share(experiment, noise),
    }


def _client_steps(experiment: Experiment, facts: Facts) -> dict[str, Any]:
    federation, training = experiment.federation, experiment.training
    constants, rounds = CONSTANTS[chosen(experiment.model.tune)], chosen(federation.rounds)
    cohort = min(federation.clients_per_round or facts.clients, facts.clients)
    # Under masks the server sees who is in a round, so choosing few saves no noise.
    rate = cohort / facts.clients if experiment.privacy.trust == "central" else 1.0
    noise = _step_multiplier(experiment, facts.clients, rate, rounds) / cohort
    # A client's rows partly cancel, so more of its clipped update is signal than of a row's.
    length = _step_length(constants, 1.5 * noise, rounds, 10 * facts.clients)
    length *= _server_damping(experiment)
    clip_norm = experiment.privacy.clip_norm or _within_limits(experiment, _rounded(length))
    defaults = {
        "training.average_last": 0.25,
        "privacy.clip_norm": clip_norm,
        "federation.server_learning_rate": _adam_rate(experiment, constants),
    }
    if training.local_steps != 1 or _private_optimizer(experiment) == "adamw":
        return _plain_steps(experiment, facts) | {"training.schedule": "constant"} | defaults
    # So long a step that nearly every update is clipped, and the bound sets the pace.
    learning_rate = _rounded(4 * min(length, clip_norm) / constants.clip_norm)
    return defaults | {"training.optimizer": "sgd", "training.learning_rate": learning_rate}


def _plain_work(experiment: Experiment, facts: Facts) -> dict[str, Any]:
    if experiment.model.tune == "head":
        return {"federation.rounds": 30, "training.batch_size": 32, "training.local_epochs": 1}
    batch_size = experiment.training.batch_size or 16
    steps = experiment.training.local_steps or facts.train_units / facts.clients / batch_size
    return {
        "federation.rounds": min(max(math.ceil(PLAIN_STEPS / steps), 3), 50),
        "training.batch_size": batch_size,
        "training.local_epochs": 1,
    }


def _plain_steps(experiment: Experiment, facts: Facts) -> dict[str, Any]:
    training, is_head = experiment.training, experiment.model.has_head
    constants = CONSTANTS[chosen(experiment.model.tune)]
    optimizer = training.optimizer or ("sgd" if is_head or training.momentum else "adamw")
    learning_rate = constants.adam_rate
    if optimizer == "sgd":
        learning_rate *= 100
        if is_head and not experiment.privacy.is_private:
            learning_rate = _plain_head_rate(experiment, facts)
        learning_rate *= 1 - (training.momentum or 0.0)
    return {
        "training.optimizer": optimizer,
        "training.learning_rate": _rounded(learning_rate),
        "training.average_last": 0.25 if is_head else 0.0,
        "federation.server_learning_rate": _adam_rate(experiment, constants),
    }


def _plain_head_rate(experiment: Experiment, facts: Facts) -> float:
    """Rate times steps is half the rows: stopping there regularises as a ridge would."""
    training, rows = experiment.training, facts.train_units
    in_an_epoch = max(rows / facts.clients / chosen(training.batch_size), 1)
    steps = training.local_steps or chosen(training.local_epochs) * in_an_epoch
    rate = 0.5 * rows / (chosen(experiment.federation.rounds) * steps)
    return min(max(rate, 1.0), 40.0)


def _private_optimizer(experiment: Experiment) -> str:
    """Whoever gives a transformer a learning rate, and no more, means one of AdamW's size."""
    training = experiment.training
    rate_alone = training.learning_rate is not None and training.momentum is None
    usual = "adamw" if rate_alone and not experiment.model.has_head else "sgd"
    return training.optimizer or usual


def _whole_budget_multiplier(experiment: Experiment, units: int) -> float:
    """The noise multiplier of one release, without sampling, that would spend the whole budget."""
    from dp_accounting import get_sigma_gaussian

    privacy = experiment.privacy
    if privacy.noise_multiplier is not None:
        return privacy.noise_multiplier / math.sqrt(experiment.federation.rounds or 30)
    delta = privacy.delta or min(1e-5, 0.1 / units)
    return float(get_sigma_gaussian(privacy.epsilon or DEFAULT_EPSILON, delta))


def _step_multiplier(experiment: Experiment, units: int, rate: float, steps: int) -> float:
    """Near what the plan will calibrate, which is enough to set a step size."""
    if experiment.privacy.noise_multiplier is not None:
        return experiment.privacy.noise_multiplier
    unsampled = _whole_budget_multiplier(experiment, units) * math.sqrt(steps)
    return unsampled if rate == 1 else math.hypot(rate * unsampled, LEAST_MULTIPLIER)


def _dpsgd_noise(experiment: Experiment, facts: Facts) -> float:
    """What one release of the mean over all units would carry, if it spent the whole budget."""
    units = facts.train_units
    return _whole_budget_multiplier(experiment, units) * _noise_copies(experiment, facts) / units


def _noise_copies(experiment: Experiment, facts: Facts) -> float:
    """The noise in the mean over all units, as a multiple of what one central copy leaves."""
    asked = min(experiment.federation.clients_per_round or facts.clients, facts.clients)
    copies = asked if experiment.privacy.trust in (None, "local") else 1
    return math.sqrt(copies) * facts.clients / asked


def _step_length(constants: Constants, noise: float, steps: int, rows: int) -> float:
    """For a gradient of length one with `noise` in each entry. Few rows limit it as noise does."""
    distance = constants.drift / math.hypot(noise / math.sqrt(steps), 1 / rows)
    return min(distance / steps, constants.longest_step)


def _head_rounds(noise: float) -> int:
    """More rounds help only where the noise allows more than thirty of the longest steps."""
    head = CONSTANTS["head"]
    return int(min(max(head.drift / noise / head.longest_step, 30), 60))


def _statistics_share(experiment: Experiment, noise: float) -> float:
    if not experiment.model.has_head:
        return 0.0
    return 0.05 if noise < 0.003 else 0.1


def _averaged_share(experiment: Experiment) -> float:
    """After rounds of the head alone, half of the adapter's."""
    head_rounds, rounds = experiment.training.head_rounds, chosen(experiment.federation.rounds)
    return _rounded((1 - head_rounds / rounds) / 2) if head_rounds else 0.25


def _server_damping(experiment: Experiment) -> float:
    """What makes up for the server's momentum, which lengthens every step."""
    federation = experiment.federation
    if federation.strategy != "fedavgm":
        return 1.0
    momentum = _or(federation.server_momentum, 0.9)
    return (1 - momentum) / (federation.server_learning_rate or 1.0)


def _adam_rate(experiment: Experiment, constants: Constants) -> float | None:
    if experiment.federation.strategy != "fedadam":
        return None
    return _rounded(constants.drift / math.sqrt(chosen(experiment.federation.rounds)))


def _within_limits(experiment: Experiment, clip_norm: float) -> float:
    privacy = experiment.privacy
    return min(max(clip_norm, privacy.min_clip_norm or 0.0), privacy.max_clip_norm or math.inf)


def _or(given: Number | None, default: Number) -> Number:
    return default if given is None else given


def _rounded(value: float) -> float:
    """To three digits: readable in experiment.toml, and the same on every machine."""
    return float(f"{value:.3g}")
