"""A trained head as a sentence-transformers folder, written and read without that library."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from fedpriv.errors import FedprivError
from fedpriv.training.head_features import Features, FrozenModel

FORMAT = 1
CENTRES, CLASSIFIER = ("public_centre", "centre"), "classifier"


@dataclass(frozen=True, eq=False)
class SavedHead:
    labels: tuple[str, ...]
    centres: tuple[Features, Features]
    """Each is taken off in turn, and the result scaled to length one."""
    weight: Features
    bias: Features


def save_head(head: SavedHead, frozen: FrozenModel, folder: Path) -> None:
    """Into a folder that holds the model under it already."""
    encoder = frozen.encoder
    config = json.loads((folder / "config.json").read_bytes())
    config["id2label"] = dict(enumerate(head.labels))
    config["label2id"] = {label: index for index, label in enumerate(head.labels)}
    config["output_hidden_states"] = frozen.layer_weights is not None
    config["fedpriv_head_format"] = FORMAT
    _write_json(folder / "config.json", config)
    _write_json(folder / "sentence_bert_config.json", {"do_lower_case": False})

    modules = [("", "Transformer")]

    def add(path: str, kind: str, settings: dict[str, Any], tensors: dict[str, Any]) -> None:
        modules.append((path, kind))
        (folder / path).mkdir(exist_ok=True)
        _write_json(folder / path / "config.json", settings)
        if tensors:
            arrays = {name: np.ascontiguousarray(x, np.float32) for name, x in tensors.items()}
            save_file(arrays, folder / path / "model.safetensors", metadata={"format": "pt"})

    def add_dense(path: str, weight: Any, bias: Features) -> None:
        sizes = {"in_features": encoder.width, "out_features": len(bias), "bias": True}
        settings = sizes | {"activation_function": "torch.nn.modules.linear.Identity"}
        add(path, "Dense", settings, {"linear.weight": weight, "linear.bias": bias})

    width = {"word_embedding_dimension": encoder.width}
    if weights := frozen.layer_weights:
        span = {"num_hidden_layers": encoder.depth, "layer_start": encoder.depth + 1 - len(weights)}
        add("layers", "WeightedLayerPooling", width | span, {"layer_weights": weights})
    add("pooling", "Pooling", width | {"pooling_mode_mean_tokens": True}, {})
    for path, centre in zip(CENTRES, head.centres, strict=True):
        add_dense(path, np.eye(encoder.width), -centre)
        add(f"{path}_length", "Normalize", {}, {})
    add_dense(CLASSIFIER, head.weight, head.bias)
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(modules)
    ]
    _write_json(folder / "modules.json", listed)


def load_head(folder: Path) -> SavedHead:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        if config["fedpriv_head_format"] != FORMAT:
            raise FedprivError(f"{folder} is from a newer fedpriv. Upgrade fedpriv to load it.")
        first, second, last = (
            load_file(folder / path / "model.safetensors") for path in (*CENTRES, CLASSIFIER)
        )
        labels = tuple(config["id2label"][str(i)] for i in range(len(last["linear.bias"])))
        centres = -first["linear.bias"], -second["linear.bias"]
        return SavedHead(labels, centres, last["linear.weight"], last["linear.bias"])
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise FedprivError(
            f"{folder} is not a classifier that fedpriv exported, or a part of it is damaged."
        ) from error


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
