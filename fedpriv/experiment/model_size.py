"""A transformer's rough size from its config, without loading it or torch."""

import json
from dataclasses import dataclass
from pathlib import Path

from fedpriv.experiment.settings import Model, chosen


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    trainable: int
    work_per_token: int
    """Floating-point operations, forward and backward."""


def estimate_size(model: Model, classes: int) -> ModelSize | None:
    """None if the config cannot be had. Loading the model will then say why."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name = chosen(model.name)
    try:
        found = Path(name, "config.json")
        if not found.is_file():
            cached = try_to_load_from_cache(name, "config.json")
            found = Path(
                cached if isinstance(cached, str) else hf_hub_download(name, "config.json")
            )
        config = json.loads(found.read_bytes())
        width = next(config[k] for k in ("hidden_size", "dim", "n_embd", "d_model") if k in config)
        depth = next(config[k] for k in ("num_hidden_layers", "n_layers", "n_layer") if k in config)
    except (OSError, ValueError, StopIteration):
        return None
    embeddings = config.get("vocab_size", 0) * config.get("embedding_size", width)
    parameters = embeddings + 12 * width**2 * config.get("num_hidden_groups", depth)
    matrices = len(model.lora_targets or "qv") * (1 if model.lora_freeze_a else 2)
    trainable = {
        "head": 0,
        "lora": depth * matrices * width * (model.lora_rank or 0),
        "full": parameters,
    }[chosen(model.tune)]
    multiplied = 12 * width**2 * depth + (embeddings if model.task == "causal-lm" else 0)
    return ModelSize(parameters, trainable + (width + 1) * classes, 4 * multiplied)
