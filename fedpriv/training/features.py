"""One vector for each row from a frozen model."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel

from fedpriv.data.rows import Rows
from fedpriv.experiment.settings import Runtime
from fedpriv.training.backbone import Backbone, pooled
from fedpriv.training.batches import Prepared
from fedpriv.training.gradients.engine import Engine
from fedpriv.training.gradients.microbatches import Work
from fedpriv.training.gradients.segments import Segments
from fedpriv.training.pretrained import load_pretrained
from fedpriv.training.task import choose_device

Pooling = Literal["mean", "first", "last"]


class Encoder:
    def __init__(self, name: str, runtime: Runtime | None = None) -> None:
        self.runtime = runtime or Runtime()
        self.device = choose_device(self.runtime)
        with torch.random.fork_rng([]):
            model = load_pretrained(AutoModel, name)
        self.model = model.requires_grad_(False).to(self.device).eval()
        self.width: int = model.config.hidden_size
        self.depth: int = model.config.num_hidden_layers
        self._backbone, self._engine = Backbone(model, self.device), Engine(model)
        self._most_rows = 1 if self._backbone.feels_padding() else self.runtime.microbatch_size

    def pooled_features(
        self, rows: Rows, pooling: Pooling = "mean", layer_weights: Sequence[float] | None = None
    ) -> NDArray[np.float32]:
        """Of the last layer, or of the sum of the last few times their `layer_weights`.

        They are not normalised. A row that is blank, or that the model cannot read, gives zeros.
        """
        backbone, mixed = self._backbone, self.runtime.precision == "bfloat16"
        table = Prepared.of_tokens(rows, vocabulary=backbone.vocabulary, longest=backbone.longest)
        features = np.zeros((len(rows), self.width), np.float32)
        readable = np.flatnonzero(table.lengths)
        work = Work.to_score(
            table.lengths[readable], backbone.budget(), not backbone.packs, self._most_rows
        )
        for part in work.cut(work.ordered()):
            chosen = readable[part]
            with (
                self._engine.scoring(len(chosen)) as tape,
                torch.autocast(self.device.type, torch.bfloat16, enabled=mixed),
            ):
                hidden = backbone.hidden(table.batch(chosen, tape), layer_weights).float()
            segments = Segments(table.lengths[chosen], self.device)
            features[chosen] = pooled(hidden, segments, pooling).cpu().numpy()
        return features
