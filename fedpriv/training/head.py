"""A linear layer on the features of a frozen model, centred and scaled to length one.

Clipping spends its bound on whatever all rows have in common, so that is taken out twice: first
the mean of made-up public text, then a noised mean of the rows themselves.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.data.rows import NO_LABEL, Rows
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Model, Runtime, chosen
from fedpriv.training.batches import Batch, Prepared
from fedpriv.training.head_export import SavedHead, load_head, save_head
from fedpriv.training.head_features import ORDINARY_TEXTS, Features, FrozenModel, unit_length
from fedpriv.training.pretrained import save_pretrained
from fedpriv.training.task import Parameters, Task

# The bias is the weight of one more input. At 1, it would take half of every clipped gradient.
BIAS_INPUT = 0.2
# A row's statistics are its features and its one-hot class, scaled to a joint length of one.
CLASS_SCALE, FEATURE_SCALE = 0.5, 0.75**0.5
# How far the head starts toward the features of each class's name.
NAME_WEIGHT = 4.0
# The part of the classes' log-shares that predictions keep. Clipping itself favours common classes.
PRIOR_KEPT_PRIVATE, PRIOR_KEPT_EXACT = 0.3, 0.6


class HeadTask(Task):
    """Trains with the log of each class's share added to its logit (Menon et al. 2021).

    Clipping undoes a weight on a rare class's loss, and leaves such an offset as it is.
    """

    classes: int

    def __init__(self, model: Model, labels: Sequence[str], runtime: Runtime | None = None) -> None:
        if len(labels) < 2:
            raise FedprivError(f"Classification needs two labels or more, not {list(labels)}.")
        self.labels, self.classes = tuple(labels), len(labels)
        self.frozen = FrozenModel(chosen(model.name), runtime or Runtime())
        self.width = self.frozen.encoder.width
        self.public_centre: Features = self.frozen.of_texts(ORDINARY_TEXTS).mean(axis=0)
        layer = nn.utils.skip_init(nn.Linear, self.width + 1, self.classes, bias=False)
        layer.weight.data = functional.pad(torch.from_numpy(self._toward_names()), (0, 1))
        super().__init__(layer, runtime)
        self.use_statistics(None)

    @classmethod
    def exported(
        cls, folder: Path, runtime: Runtime | None = None
    ) -> tuple[Self, Parameters, tuple[str, ...]]:
        saved = load_head(folder)
        task = cls(Model(name=str(folder), tune="head"), saved.labels, runtime=runtime)
        task.public_centre, task.centre = saved.centres[0], task._tensor(saved.centres[1])
        weight = np.column_stack([saved.weight, saved.bias / BIAS_INPUT])
        return task, {"weight": weight}, saved.labels

    def prepare_all(self, tables: Sequence[Rows]) -> list[Prepared]:
        prepared = []
        for rows, features in zip(tables, self.frozen.features(tables), strict=True):
            usable = features.any(axis=1) & (rows.labels < self.classes)
            rows = replace(rows, labels=np.where(usable, rows.labels, NO_LABEL))
            prepared.append(Prepared.of_features(rows, unit_length(features - self.public_centre)))
        return prepared

    @property
    def statistics_size(self) -> int:
        return self.width + self.classes

    def statistics(self, prepared: Prepared) -> Features:
        """One vector a row, of length one, or zeros for a blank."""
        classes = prepared.labels[:, None] == np.arange(self.classes)
        vectors = np.column_stack([FEATURE_SCALE * prepared.inputs, CLASS_SCALE * classes])
        return np.asarray(vectors * (prepared.targets > 0)[:, None], np.float32)

    def use_statistics(self, mean: NDArray[np.floating] | None, noise_std: float = 0.0) -> None:
        """Takes the mean of `statistics` and the noise in each of its entries. None forgets."""
        mean = checked_statistics(mean, self.statistics_size)
        centre, shares = mean[: self.width] / FEATURE_SCALE, mean[self.width :] / CLASS_SCALE
        self.centre = self._tensor(_shrunk(centre, noise_std / FEATURE_SCALE))
        self.offsets = self._tensor(_log_shares(shares, noise_std / CLASS_SCALE))
        self.kept_offsets = self.offsets * (PRIOR_KEPT_PRIVATE if noise_std else PRIOR_KEPT_EXACT)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # Autocast is for the frozen model. Here it would save nothing and blur the logits.
        with torch.autocast(self.device.type, enabled=False):
            features = functional.normalize(batch.inputs - self.centre)
            logits = self.module(functional.pad(features, (0, 1), value=BIAS_INPUT))
        logits = logits + (self.offsets if torch.is_grad_enabled() else self.kept_offsets)
        return functional.cross_entropy(logits, batch.labels, reduction="none"), logits

    def export(self, parameters: Parameters, folder: Path, body: nn.Module | None = None) -> None:
        """A model for sentence-transformers, whose `encode` gives each class's logit.

        `body` takes the frozen model's place.
        """
        weight = self.flat(parameters).view(self.classes, -1).cpu().numpy()
        bias = BIAS_INPUT * weight[:, -1] + self.kept_offsets.cpu().numpy()
        centres = self.public_centre, self.centre.cpu().numpy()
        save_pretrained(body or self.frozen.encoder.model, self.frozen.name, folder)
        save_head(SavedHead(self.labels, centres, weight[:, :-1], bias), self.frozen, Path(folder))

    def _toward_names(self) -> Features:
        """Label names are public, and names that are words tell the model what to look for."""
        if not all(re.search(r"[^\W\d_]{3}", label) for label in self.labels):
            return np.zeros((self.classes, self.width), np.float32)
        names = self.frozen.of_texts([label.replace("_", " ") for label in self.labels])
        directions = unit_length(names - self.public_centre)
        return np.asarray(NAME_WEIGHT * (directions - directions.mean(axis=0)), np.float32)

    def _tensor(self, values: NDArray[np.floating]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)


def checked_statistics(mean: NDArray[np.floating] | None, size: int) -> NDArray[np.float64]:
    values = np.zeros(size) if mean is None else np.asarray(mean, np.float64)
    if values.shape != (size,) or not np.isfinite(values).all():
        raise FedprivError("The feature statistics do not fit the model and its labels.")
    return values


def _shrunk(noised: NDArray[np.float64], noise_std: float) -> NDArray[np.float64]:
    """Toward zero, by the share of its squared length that noise explains (James and Stein)."""
    explained = noised.size * noise_std**2 / max(float(noised @ noised), 1e-30)
    return noised * max(1 - explained, 0.0)


def _log_shares(shares: NDArray[np.float64], noise_std: float) -> NDArray[np.float64]:
    """Relative to the largest. Classes that the noise cannot tell apart come out even."""
    even = max(float(shares.mean()), 1e-9)
    shares = even + _shrunk(shares - shares.mean(), noise_std)
    shares = np.maximum(shares, max(noise_std, even / 50))
    return np.asarray(np.log(shares / shares.max()))
