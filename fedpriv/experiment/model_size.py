"""A transformer's rough size from its config, without loading it or torch."""

import json
from dataclasses import dataclass
from pathlib import Path

from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Model, chosen
from fedpriv.experiment.validation import similar_path


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    trainable: int
    work_per_token: int
    """Floating-point operations, forward and backward."""


def find_config(name: str) -> Path:
    """A model's config.json. Looking for it shows a mistyped name before torch is imported."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if Path(name).is_dir():
        if not (config := Path(name, "config.json")).is_file():
            raise FedprivError(f"{name} has no config.json, so it is not a model's folder.")
        return config
    try:
        cached = try_to_load_from_cache(name, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json"))
    except (OSError, ValueError) as error:
        raise FedprivError(
            f'Cannot find the model "{name}". Name a folder, or a model on the Hugging Face Hub '
            f"that this machine can reach or has cached.{similar_path(name)}"
        ) from error


def estimate_size(model: Model, classes: int) -> ModelSize | None:
    """None if the config cannot be had, or has keys of its own."""
    try:
        config = json.loads(find_config(chosen(model.name)).read_bytes())
        width = next(config[k] for k in ("hidden_size", "dim", "n_embd", "d_model") if k in config)
        depth = next(config[k] for k in ("num_hidden_layers", "n_layers", "n_layer") if k in config)
    except (FedprivError, OSError, ValueError, StopIteration):
        return None
    embeddings = config.get("vocab_size", 0) * config.get("embedding_size", width)
    parameters = embeddings + 12 * width**2 * config.get("num_hidden_groups", depth)
    matrices = len(model.lora_targets or "qv") * (1 if model.lora_freeze_a else 2)
    trainable = {
        "head": 0,
        "head+lora": config.get("vocab_size", 0) * (model.lora_rank or 0),
        "lora": depth * matrices * width * (model.lora_rank or 0),
        "full": parameters,
    }[chosen(model.tune)]
    multiplied = 12 * width**2 * depth + (embeddings if model.task == "causal-lm" else 0)
    return ModelSize(parameters, trainable + (width + 1) * classes, 4 * multiplied)
