"""Which settings go together."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedpriv.experiment.settings import Experiment

ALTERNATIVES = (
    ("privacy.epsilon", "privacy.noise_multiplier"),
    ("training.batch_size", "training.sample_rate"),
    ("training.local_steps", "training.local_epochs"),
)


class NoEffectError(ValueError):
    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key} would have no effect: {reason}. Remove it.")
        self.key = key


def check_combination(experiment: "Experiment") -> None:
    given = experiment.settings()
    for first, second in ALTERNATIVES:
        if first in given and second in given:
            raise ValueError(f"{first} and {second} set the same thing. Keep one of them.")
    for idle, section, names, reason in _idle_settings(experiment):
        for name in names.split():
            if idle and f"{section}.{name}" in given:
                raise NoEffectError(f"{section}.{name}", reason)
    if experiment.privacy.unit == "none" and experiment.privacy.trust in ("local", "central"):
        raise NoEffectError("privacy.trust", 'with privacy.unit = "none" nobody adds noise')
    for broken, message in (*_privacy_conflicts(experiment), *_other_conflicts(experiment)):
        if broken:
            raise ValueError(message)


def _idle_settings(experiment: "Experiment") -> Iterator[tuple[bool, str, str, str]]:
    """When settings of a section do nothing, which they are, and why."""
    data, federation, model = experiment.data, experiment.federation, experiment.model
    training, privacy = experiment.training, experiment.privacy
    strategy, at_server = federation.strategy, experiment.scored_at_server
    adaptive = "clip_quantile clip_learning_rate min_clip_norm max_clip_norm count_noise_multiplier"
    noise = f"epsilon noise_multiplier delta clip_norm clipping statistics_share {adaptive}"
    lora = "lora_alpha lora_targets lora_freeze_a"
    is_lm = model.task == "causal-lm"
    yield not privacy.is_private, "privacy", f"{noise} colluders", 'privacy.unit is "none"'
    yield privacy.clipping != "adaptive", "privacy", adaptive, 'privacy.clipping is not "adaptive"'
    yield privacy.trust != "distributed", "privacy", "colluders", 'trust is not "distributed"'
    yield is_lm or model.tune in ("lora", "full"), "privacy", "statistics_share", "there is no head"
    yield privacy.unit != "person", "data", "person", 'privacy.unit is not "person"'
    yield is_lm, "data", "labels", "a language model has no classes"
    yield at_server, "data", "holdout", "the server scores, on public rows"
    yield not at_server, "data", "public_test", 'evaluation.on is "clients"'
    yield bool(data.built_in), "data", "columns delimiter sheet", f"{data.source} is not a file"
    yield federation.partition != "dirichlet", "federation", "alpha", 'partition is not "dirichlet"'
    yield federation.partition != "column", "federation", "column", 'partition is not "column"'
    yield strategy != "fedprox", "federation", "proximal_mu", 'the strategy is not "fedprox"'
    yield (
        strategy not in ("fedavgm", "fedadam"),
        "federation",
        "server_learning_rate server_momentum",
        'the strategy is neither "fedavgm" nor "fedadam"',
    )
    yield not federation.is_custom, "federation", "strategy_options", "the strategy is built in"
    yield federation.is_custom, "federation", "clients_per_round", f"{strategy} chooses its clients"
    yield model.tune in ("head", "full"), "model", "lora_rank", "model.tune has no adapters"
    yield model.tune not in (None, "lora"), "model", lora, 'model.tune is not "lora"'
    yield model.has_head, "model", "dropout", "the layers under a head are frozen"
    yield model.tune != "head+lora", "training", "head_rounds", 'model.tune is not "head+lora"'
    yield (
        not privacy.uses_dpsgd
        or training.local_steps not in (None, 1)
        or training.local_epochs is not None
        or strategy not in ("fedavg", "fedavgm", "fedadam"),
        "training",
        "head_rounds",
        "a round is not one DP-SGD step under a built-in strategy",
    )
    yield not privacy.uses_dpsgd, "training", "sample_rate max_batch_size", "DP-SGD is off"
    yield training.optimizer == "adamw", "training", "momentum", 'the optimizer is "adamw"'
    yield not at_server, "evaluation", "metrics", "only public rows at the server get these"
    yield is_lm, "evaluation", "metrics", "a language model is scored by loss and perplexity"
    yield (
        privacy.is_private and not data.is_study and not at_server,
        "evaluation",
        "every",
        "private rows are scored once, at the end",
    )
    yield experiment.runtime.workers == 0, "runtime", "ray_address gpus_per_worker", "workers is 0"
    yield experiment.runtime.device == "cpu", "runtime", "gpus_per_worker", 'the device is "cpu"'


def _privacy_conflicts(experiment: "Experiment") -> Iterator[tuple[bool, str]]:
    data, federation = experiment.data, experiment.federation
    training, privacy = experiment.training, experiment.privacy
    shared_noise = privacy.trust in ("central", "distributed")
    yield (
        privacy.unit == "client" and not shared_noise,
        'privacy.unit = "client" needs privacy.trust = "central" (the server adds the noise) or '
        '"distributed" (the clients share it). Local noise on whole updates drowns any model.',
    )
    yield (
        privacy.unit == "person" and data.person is None,
        'privacy.unit = "person" needs data.person, the column that says whose row it is.',
    )
    yield (
        privacy.is_private and not data.is_study and federation.partition == "dirichlet",
        'federation.partition = "dirichlet" places rows by their private labels, which would void '
        'ε. Use "iid" or "column", or, if the data is no secret, set data.public = true.',
    )
    yield (
        privacy.uses_dpsgd
        and shared_noise
        and (training.local_steps not in (None, 1) or training.local_epochs is not None),
        f'With privacy.trust = "{privacy.trust}" a round is one step. Remove training.local_steps '
        "and training.local_epochs, and set federation.rounds.",
    )
    yield (
        privacy.uses_dpsgd and shared_noise and training.max_batch_size is not None,
        'training.max_batch_size is accounted only with privacy.trust = "local". Remove it.',
    )
    yield (
        privacy.uses_dpsgd
        and privacy.trust == "central"
        and federation.clients_per_round not in (None, federation.clients),
        'Under DP-SGD with privacy.trust = "central" every client is in every round. '
        "Remove federation.clients_per_round, and lower training.sample_rate.",
    )
    yield (
        federation.is_custom and shared_noise,
        f'With privacy.trust = "{privacy.trust}" the aggregation is part of the guarantee, so '
        f"federation.strategy cannot be {federation.strategy}. Use a built-in strategy, or "
        'privacy.trust = "local", where a strategy sees only noised values.',
    )
    start = privacy.clip_norm
    limits = [n for n in (privacy.min_clip_norm, start, privacy.max_clip_norm) if n is not None]
    yield (
        limits != sorted(limits),
        "privacy.clip_norm must lie between privacy.min_clip_norm and privacy.max_clip_norm.",
    )


def _other_conflicts(experiment: "Experiment") -> Iterator[tuple[bool, str]]:
    data, federation, model = experiment.data, experiment.federation, experiment.model
    training, is_lm = experiment.training, model.task == "causal-lm"
    yield (
        federation.partition == "column" and federation.column is None,
        'federation.partition = "column" needs federation.column.',
    )
    yield (
        is_lm and federation.partition == "dirichlet",
        'federation.partition = "dirichlet" needs labels, which a language model does not read.',
    )
    yield is_lm and model.has_head, 'A language model needs model.tune = "lora" or "full".'
    yield (
        (training.head_rounds or 0) >= (federation.rounds or math.inf),
        "training.head_rounds leaves none of federation.rounds for the adapter. Lower it.",
    )
    yield (
        (federation.clients_per_round or 0) > (federation.clients or 10**9),
        f"federation.clients_per_round is above federation.clients ({federation.clients}).",
    )
    yield (
        (training.batch_size or 0) > (training.max_batch_size or 10**9),
        "training.max_batch_size is below training.batch_size.",
    )
    yield (
        experiment.evaluation.on == "server" and data.public_test is None and not data.is_study,
        'evaluation.on = "server" scores exactly, so it needs data.public_test or public data.',
    )
    yield (
        data.labels is not None and len(set(data.labels)) < len(data.labels),
        "data.labels names a class twice.",
    )
