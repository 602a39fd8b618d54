"""What the local loop needs of a job: a model, a loss for each row, and a way to save it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedpriv.data.rows import Indices, Rows
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Runtime
from fedpriv.training.batches import Batch, Prepared
from fedpriv.training.gradients.dropout import Keys
from fedpriv.training.gradients.engine import Engine
from fedpriv.training.gradients.microbatches import Work
from fedpriv.training.gradients.tape import Tape

Parameters = dict[str, NDArray[Any]]


def flatten(parameters: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([array.ravel() for array in parameters.values()])


def unflatten(flat: NDArray[Any], like: Mapping[str, NDArray[Any]]) -> Parameters:
    parts = np.split(flat, np.cumsum([array.size for array in like.values()])[:-1])
    return {name: part.reshape(like[name].shape) for name, part in zip(like, parts, strict=True)}


def choose_device(runtime: Runtime) -> torch.device:
    if runtime.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(runtime.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise FedprivError(f'runtime.device is "{device}", but torch finds no GPU. Use "cpu".')
    return device


@dataclass(frozen=True, eq=False)
class Predictions:
    """For each row: its summed loss, the number of terms in that sum, and class probabilities."""

    loss: NDArray[np.float64]
    targets: Indices
    probabilities: NDArray[np.float64] | None


class Task(ABC):
    """Trains the parameters of `module` that require a gradient.

    The module keeps its initial values for good: all others are handed in with each call.
    """

    # Entries of `Prepared.inputs` in a microbatch, and whether rows are padded to the longest.
    budget = 1 << 14
    padded = False
    dropout = False
    # How many probabilities `predict` gives, even when no row can be read. None: see the logits.
    classes: int | None = None

    def __init__(self, module: nn.Module, runtime: Runtime | None = None) -> None:
        self.runtime = runtime or Runtime()
        self.device = choose_device(self.runtime)
        self.module = module.to(self.device).eval()
        self.engine = Engine(module)
        self.most_rows = self.runtime.microbatch_size

    @abstractmethod
    def prepare_all(self, tables: Sequence[Rows]) -> list[Prepared]:
        """What each client keeps between rounds."""

    @abstractmethod
    def forward(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Each row's summed loss, and its logits if it has a class. Rows must not interact."""

    @abstractmethod
    def export(self, parameters: Parameters, folder: Path) -> None:
        """Saves a model that loads without fedpriv."""

    def prepare(self, rows: Rows) -> Prepared:
        return self.prepare_all([rows])[0]

    def initial_parameters(self) -> Parameters:
        trainable = self.engine.parameters
        return {name: value.detach().cpu().numpy().copy() for name, value in trainable.items()}

    def flat(self, parameters: Mapping[str, NDArray[Any]]) -> Tensor:
        """`parameters`, matched by name, as one new tensor on the device."""
        shapes = {name: tuple(value.shape) for name, value in self.engine.parameters.items()}
        given = {name: array.shape for name, array in parameters.items()}
        if given != shapes:
            name = min(name for name in {*given, *shapes} if given.get(name) != shapes.get(name))
            raise FedprivError(
                f"The parameters do not fit the model: {name} should be "
                f"{shapes.get(name, 'absent')} and is {given.get(name, 'absent')}."
            )
        flat = flatten({name: parameters[name] for name in shapes})
        return torch.from_numpy(flat).to(self.device, self.engine.dtype)

    def run(
        self, prepared: Prepared, rows: Indices, tape: Tape, keys: Keys | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """`forward` on some rows, with dropout if they have `keys`."""
        if self.module.training != (keys is not None):
            self.module.train(keys is not None)
        mixed = self.runtime.precision == "bfloat16"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed):
            return self.forward(prepared.batch(rows, tape, keys))

    def predict(self, parameters: Parameters, prepared: Prepared) -> Predictions:
        values, loss = self.flat(parameters), np.zeros(len(prepared))
        probabilities = None if self.classes is None else _even(len(prepared), self.classes)
        readable = np.flatnonzero(prepared.lengths)
        work = Work.to_score(prepared.lengths[readable], self.budget, self.padded, self.most_rows)
        for part in work.apart(np.arange(len(readable))).cut(work.ordered()):
            rows = readable[part]
            with self.engine.scoring(len(rows), values) as tape:
                losses, logits = self.run(prepared, rows, tape)
            loss[rows] = losses.double().cpu().numpy()
            if logits is not None:
                if probabilities is None:
                    probabilities = _even(len(prepared), logits.shape[1])
                probabilities[rows] = logits.double().softmax(1).cpu().numpy()
        return Predictions(np.where(prepared.targets > 0, loss, 0), prepared.targets, probabilities)


def _even(rows: int, classes: int) -> NDArray[np.float64]:
    return np.full((rows, classes), 1 / classes)
