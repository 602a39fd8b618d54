"""What a party keeps of a trained model: a file that is useless without the other party's."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import safetensors
import safetensors.numpy

from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Section
from fedpriv.runs.folder import MODEL_FOLDER
from fedpriv.vertical.features import Preparation
from fedpriv.vertical.fixed_point import Ring

_SIDES = ("first", "second")


class About(Section):
    format: Literal[1] = 1
    run: str
    """The same at both parties, and for no other run."""
    party: str
    rank: int
    label_holder: int
    positive: str | None
    preparation: Preparation


@dataclass(frozen=True)
class Share:
    about: About
    weights: list[Ring]
    """This party's share of the first party's weights, and of the second's."""

    def save(self, folder: Path) -> None:
        tensors = dict(zip(_SIDES, self.weights, strict=True))
        path = folder / _file_name(self.about.party)
        path.touch(0o600)
        path.write_bytes(safetensors.numpy.save(tensors, {"about": self.about.model_dump_json()}))

    @classmethod
    def load(cls, run: str | os.PathLike[str], party: str) -> "Share":
        """Read a party's share from a run folder, or from the model folder in it."""
        folder = Path(run).expanduser()
        if (folder / MODEL_FOLDER).is_dir():
            folder /= MODEL_FOLDER
        if not (path := folder / _file_name(party)).is_file():
            raise FedprivError(f"{run} holds no {path.name}. Name the run folder of {party}.")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                about = About.model_validate_json(file.metadata()["about"])
                return cls(about, [file.get_tensor(side) for side in _SIDES])
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise FedprivError(f"{path} is damaged, or from a newer fedpriv.") from error


def _file_name(party: str) -> str:
    return f"{party}.share.safetensors"
