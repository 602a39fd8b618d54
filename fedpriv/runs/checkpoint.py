"""All that a run needs to go on. It holds released values only, and no random key."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedpriv.errors import FedprivError
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.settings import Experiment
from fedpriv.runs.folder import CHECKPOINT_FILE, not_a_run, write_whole

FORMAT = 1
TENSOR_GROUPS = ("arrays", "strategy", "average")
PLAIN_FIELDS = (
    "run",
    "names",
    "given",
    "round",
    "clip_norm",
    "statistics",
    "history",
    "scores",
    "file_times",
)


@dataclass
class Checkpoint:
    run: str
    experiment: Experiment
    facts: Facts
    names: list[str]
    arrays: dict[str, NDArray[Any]]
    given: list[str] = field(default_factory=list)
    round: int = 0
    clip_norm: float | None = None
    statistics: dict[str, Any] | None = None
    strategy: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The server optimizers' state."""
    average: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The sum of the last rounds' models."""
    history: list[dict[str, Any]] = field(default_factory=list)
    scores: dict[str, Any] | None = None
    """The final scores. Kept, since noising them a second time would cost budget."""
    file_times: dict[str, str] = field(default_factory=dict)
    """When each data file had last been written, as the run began."""

    def save(self, folder: Path) -> None:
        tensors = {
            f"{group}/{name}": np.require(array, requirements="C")
            for group in TENSOR_GROUPS
            for name, array in getattr(self, group).items()
        }
        state = {name: getattr(self, name) for name in PLAIN_FIELDS} | {"order": list(tensors)}
        metadata = {
            "format": str(FORMAT),
            "experiment": self.experiment.model_dump_json(exclude_none=True),
            "facts": self.facts.model_dump_json(),
            "state": json.dumps(state),
        }
        write_whole(folder / CHECKPOINT_FILE, save(tensors, metadata))


def has_checkpoint(folder: Path) -> bool:
    return (folder / CHECKPOINT_FILE).is_file()


def load_checkpoint(folder: Path) -> Checkpoint:
    path = folder / CHECKPOINT_FILE
    if not path.is_file():
        raise not_a_run(folder)
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            if metadata["format"] != str(FORMAT):
                raise FedprivError(f"{path} has format {metadata['format']}. Upgrade fedpriv.")
            state = json.loads(metadata["state"])
            groups: dict[str, Any] = {group: {} for group in TENSOR_GROUPS}
            for key in state.pop("order"):
                group, _, name = key.partition("/")
                groups[group][name] = file.get_tensor(key)
        return Checkpoint(
            experiment=Experiment.model_validate_json(metadata["experiment"]),
            facts=Facts.model_validate_json(metadata["facts"]),
            **state,
            **groups,
        )
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise FedprivError(f"{path} is damaged: {error}.") from error
