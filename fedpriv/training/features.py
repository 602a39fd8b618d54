"""One vector for each row from a frozen model."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModel

from fedpriv.data.rows import Rows
from fedpriv.experiment.settings import Runtime
from fedpriv.training.backbone import Backbone, row_means
from fedpriv.training.batches import Batch
from fedpriv.training.gradients.engine import Engine
from fedpriv.training.gradients.microbatches import Work
from fedpriv.training.gradients.segments import Segments
from fedpriv.training.pretrained import load_pretrained
from fedpriv.training.task import choose_device


class Encoder:
    def __init__(self, name: str, runtime: Runtime | None = None) -> None:
        self.runtime = runtime or Runtime()
        self.device = choose_device(self.runtime)
        with torch.random.fork_rng([]):
            model = load_pretrained(AutoModel, name)
        self.model = model.requires_grad_(False).to(self.device).eval()
        self.width: int = model.config.hidden_size
        self.depth: int = model.config.num_hidden_layers
        self.backbone, self._engine = Backbone(model, self.device), Engine(model)
        self.most_rows = 1 if self.backbone.feels_padding() else self.runtime.microbatch_size

    def pooled_features(
        self, rows: Rows, layer_weights: Sequence[float] | None = None
    ) -> NDArray[np.float32]:
        """Means over tokens: of the last layer, or of the last few times their `layer_weights`.

        They are not normalised. A row that is blank, or that the model cannot read, gives zeros.
        """
        backbone, mixed = self.backbone, self.runtime.precision == "bfloat16"
        table = backbone.readable(rows)
        features = np.zeros((len(rows), self.width), np.float32)
        readable = np.flatnonzero(table.lengths)
        work = Work.to_score(
            table.lengths[readable], backbone.budget(), not backbone.packs, self.most_rows
        )
        for part in work.cut(work.ordered()):
            chosen = readable[part]
            with (
                self._engine.scoring(len(chosen)) as tape,
                torch.autocast(self.device.type, torch.bfloat16, enabled=mixed),
            ):
                features[chosen] = self.pooled(table.batch(chosen, tape), layer_weights).cpu()
        return features

    def pooled(self, batch: Batch, layer_weights: Sequence[float] | None) -> Tensor:
        hidden = self.backbone.hidden(batch, layer_weights).to(batch.tape.dtype)
        return row_means(hidden, Segments(batch.lengths, self.device))
