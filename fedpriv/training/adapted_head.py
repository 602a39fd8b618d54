"""The head, with a LoRA adapter on the frozen model's token embeddings.

Rows share few tokens, so their gradients there hardly interfere, and a few large batches are
enough. Inside the layers, a third to four fifths of a gradient is the same in every row.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.data.rows import Rows
from fedpriv.experiment.settings import Model, Runtime, chosen
from fedpriv.privacy.clipping import Clipped
from fedpriv.privacy.randomness import Randomness
from fedpriv.training.batches import Batch, Prepared
from fedpriv.training.head import HeadTask, checked_statistics
from fedpriv.training.head_features import Features, unit_length
from fedpriv.training.loop import Member, clipped_gradients
from fedpriv.training.task import Parameters, Predictions, Task

HEAD, ADAPTER = "head.weight", "adapter.tokens.weight"
# The adapter's pace against the head's. With it, its gradient is about twice as long.
PACE = 0.1
# Tokens are counted in this many buckets, by their numbers, to keep the statistics short.
BUCKETS = 1021
# The counts' length in a row's statistics. The head's part fills it up to one.
COUNT_SCALE, HEAD_SCALE = 0.3, 0.91**0.5
COMMON = 3.0  # A bucket with more than this many times the mean count is slowed.


class TokenAdapter(nn.Module):
    """Trains LoRA's A, a short vector for each token. B is fixed, so averaging is exact."""

    directions: Tensor
    paces: Tensor

    def __init__(self, table: Tensor, special: Sequence[int], rank: int, seed: int) -> None:
        super().__init__()
        count, width = table.shape
        self.tokens = nn.Embedding.from_pretrained(torch.zeros(count, rank), freeze=False)
        # Random mixes of the embeddings, which point where tokens really differ.
        signs = Randomness.seeded(seed, "token adapter").bernoulli(rank * count, 0.5) * 2.0 - 1
        centred = table - table.mean(0)
        mixes = centred.new_tensor(signs).view(rank, count) @ centred
        self.register_buffer("directions", mixes * PACE * (width / rank / count) ** 0.5)
        self._ordinary = np.isin(np.arange(count), special, invert=True)
        self.register_buffer("paces", table.new_tensor(self._ordinary[:, None]))

    def counts(self, rows: Prepared) -> Features:
        """Of each row's tokens by bucket, scaled to length one."""
        counts = np.zeros((len(rows), BUCKETS), np.float32)
        places = np.repeat(np.arange(len(rows)), rows.lengths), rows.inputs % BUCKETS
        np.add.at(counts, places, self._ordinary[rows.inputs])
        return unit_length(counts)

    def slow_common_tokens(self, mean_counts: NDArray[Any], noise_std: float) -> None:
        """They move all rows at once, and would swing the whole model from side to side.

        The special tokens, which every row has, do not train at all.
        """
        limit = max(COMMON * (float(mean_counts.mean()) + noise_std), 1e-12)
        by_token = np.resize(limit / np.maximum(mean_counts, limit), len(self._ordinary))
        self.paces = self.paces.new_tensor((by_token * self._ordinary)[:, None])

    def add(self, embedding: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
        """A forward hook for the model's embedding layer, which may scale what it looks up."""
        change = (self.tokens(inputs[0]) * self.paces[inputs[0]]) @ self.directions
        return embedded.add(change * getattr(embedding, "embed_scale", 1.0))


class AdaptedHead(Task):
    """While the adapter is zero, `head` does the work, on features that are computed once."""

    def __init__(
        self, model: Model, labels: Sequence[str], *, seed: int, runtime: Runtime | None = None
    ) -> None:
        self.head = HeadTask(model, labels, runtime=runtime)
        frozen, self.classes = self.head.frozen, len(labels)
        self.encoder, self.embedding = frozen.encoder, frozen.encoder.model.get_input_embeddings()
        special, rank = frozen.tokenizer.all_special_ids, chosen(model.lora_rank)
        self.adapter = TokenAdapter(self.embedding.weight, special, rank, seed)
        parts = {"head": self.head.module, "adapter": self.adapter, "body": self.encoder.model}
        super().__init__(nn.ModuleDict(parts), runtime)
        backbone = self.encoder.backbone
        self.budget, self.padded = backbone.budget(), not backbone.packs
        self.most_rows = self.encoder.most_rows
        self.statistics_size = self.head.statistics_size + BUCKETS
        self._features: WeakKeyDictionary[Prepared, Prepared] = WeakKeyDictionary()

    def prepare_all(self, tables: Sequence[Rows]) -> list[Prepared]:
        return [
            self.encoder.backbone.readable(rows).of_classes(self.head.classes) for rows in tables
        ]

    def statistics(self, prepared: Prepared) -> Features:
        of_head = self.head.statistics(self._as_features([prepared])[0])
        counts = self.adapter.counts(prepared) * of_head.any(axis=1, keepdims=True)
        return np.hstack([HEAD_SCALE * of_head, COUNT_SCALE * counts])

    def use_statistics(self, mean: NDArray[Any] | None, noise_std: float = 0.0) -> None:
        mean = checked_statistics(mean, self.statistics_size)
        self.head.use_statistics(mean[:-BUCKETS] / HEAD_SCALE, noise_std / HEAD_SCALE)
        self.adapter.slow_common_tokens(mean[-BUCKETS:], noise_std)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with self.embedding.register_forward_hook(self.adapter.add):
            features = self.encoder.pooled(batch, self.head.frozen.layer_weights)
        features = functional.normalize(features - features.new_tensor(self.head.public_centre))
        return self.head.forward(replace(batch, inputs=features))

    def head_gradients(
        self, parameters: Parameters, members: Sequence[Member]
    ) -> Iterator[tuple[int, Clipped]]:
        """`clipped_gradients` for a round that trains the head alone. The adapter's are zero."""
        features = self._as_features([member.prepared for member in members])
        members = [replace(m, prepared=f) for m, f in zip(members, features, strict=True)]
        padding = 0, self.engine.size - self.head.engine.size
        for position, clipped in clipped_gradients(self.head, _of_head(parameters), members):
            yield position, replace(clipped, total=functional.pad(clipped.total, padding))

    def predict(self, parameters: Parameters, prepared: Prepared) -> Predictions:
        if parameters[ADAPTER].any():
            return super().predict(parameters, prepared)
        return self.head.predict(_of_head(parameters), self._as_features([prepared])[0])

    def export(self, parameters: Parameters, folder: Path) -> None:
        """As a head's, with the adapter merged into the embeddings."""
        body, trained = copy.deepcopy(self.encoder.model), self.engine.named(self.flat(parameters))
        change = (trained[ADAPTER] * self.adapter.paces) @ self.adapter.directions
        body.get_input_embeddings().weight.add_(change)
        self.head.export(_of_head(parameters), folder, body)

    def _as_features(self, tables: Sequence[Prepared]) -> list[Prepared]:
        new = [table for table in tables if table not in self._features]
        computed = self.head.prepare_all([table.rows() for table in new]) if new else []
        self._features.update(zip(new, computed, strict=True))
        return [self._features[table] for table in tables]


def _of_head(parameters: Parameters) -> Parameters:
    return {"weight": parameters[HEAD]}
