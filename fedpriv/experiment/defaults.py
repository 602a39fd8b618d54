"""Choose what the user left open, from public facts alone."""

from typing import Any

from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import filled_in
from fedpriv.experiment.settings import Experiment

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "distilgpt2"


def with_model(experiment: Experiment) -> Experiment:
    """Choose the model and what to train. It needs no facts, so workers can start loading."""
    model = experiment.model
    is_lm = model.task == "causal-lm"
    wants_adapters = is_lm or any(key.startswith("model.lora_") for key in experiment.settings())
    return filled_in(
        experiment,
        {
            "model.name": LANGUAGE_MODEL if is_lm else ENCODER,
            "model.tune": "lora" if wants_adapters or model.dropout is not None else "head",
            "model.lora_rank": 8,
            "model.lora_alpha": 16.0,
            "model.lora_freeze_a": False,
            "model.dropout": True,
        },
    )


def with_defaults(experiment: Experiment, facts: Facts) -> Experiment:
    """Choose how to train. The plan fills in the budget and the mechanism's own constants."""
    experiment = with_model(experiment)
    privacy, is_head = experiment.privacy, experiment.model.tune == "head"
    defaults: dict[str, Any] = {
        "federation.rounds": 30,
        "federation.server_learning_rate": 0.01
        if experiment.federation.strategy == "fedadam"
        else 1.0,
        "training.optimizer": "sgd" if is_head or experiment.training.momentum else "adamw",
        "training.learning_rate": 10.0 if is_head else 1e-3,
        "training.momentum": 0.0,
        "training.weight_decay": 0.0,
        "training.schedule": "constant",
        "training.average_last": 0.0,
        "privacy.clip_norm": 1.0,
        "privacy.clipping": "fixed",
        "privacy.statistics_share": 0.0,
    }
    if privacy.uses_dpsgd:
        defaults |= {"training.sample_rate": 0.5, "training.local_steps": 1}
    else:
        defaults |= {"training.batch_size": 32, "training.local_epochs": 1}
    return filled_in(experiment, defaults)
