"""The tasks that train a transformer itself, in full or through LoRA adapters."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from fedpriv.data.rows import Rows
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Model, Runtime, chosen
from fedpriv.training.adapters import add_adapters, save_adapters
from fedpriv.training.backbone import DECODERS, Backbone
from fedpriv.training.batches import Batch, Prepared
from fedpriv.training.gradients.segments import Segments
from fedpriv.training.last_layer import fold_last_layer, standardise_last_layer
from fedpriv.training.pretrained import load_with_new_names, save_pretrained
from fedpriv.training.task import Parameters, Task
from fedpriv.training.vocabulary_loss import vocabulary_loss


class FineTuning(Task):
    auto_class: ClassVar[Any]

    def __init__(self, settings: Model, seed: int, runtime: Runtime | None, **options: Any) -> None:
        self.settings, self.name = settings, chosen(settings.name)
        self.dropout = settings.dropout is not False
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self.model, new = load_with_new_names(self.auto_class, self.name, **options)
            lora = settings.tune == "lora"
            module = add_adapters(self.model, settings, new) if lora else self.model
        if lora and settings.task == "classification":
            standardise_last_layer(module, self.name, freeze_hidden=bool(settings.lora_freeze_a))
        super().__init__(module, runtime)
        self.backbone = Backbone(self.model, self.device)
        self.budget, self.padded = self.backbone.budget(), not self.backbone.packs
        if self.backbone.feels_padding():
            self.most_rows = 1

    def export(self, parameters: Parameters, folder: Path) -> None:
        """A whole model for transformers. With LoRA, `adapter/` also holds the adapter for PEFT."""
        module: Any = copy.deepcopy(self.module).eval()
        with torch.no_grad():
            for name, value in self.engine.named(self.flat(parameters)).items():
                module.get_parameter(name).copy_(value)
        if self.settings.tune == "lora":
            fold_last_layer(module)
            save_adapters(module, self.name, Path(folder) / "adapter")
            module = module.merge_and_unload()
        save_pretrained(module, self.name, folder)


class Classification(FineTuning):
    auto_class = AutoModelForSequenceClassification
    classes: int

    def __init__(
        self, settings: Model, labels: Sequence[str], *, seed: int, runtime: Runtime | None = None
    ) -> None:
        if len(labels) < 2:
            raise FedprivError(f"Classification needs two labels or more, not {list(labels)}.")
        super().__init__(
            settings,
            seed,
            runtime,
            id2label=dict(enumerate(labels)),
            label2id={label: index for index, label in enumerate(labels)},
            problem_type="single_label_classification",
            ignore_mismatched_sizes=True,
        )
        self.classes = len(labels)
        config = self.model.config
        if getattr(config, "pad_token_id", None) is None:
            # A decoder finds the end of a row by its padding, and many come without any.
            end = getattr(config, "eos_token_id", None) or 0
            config.pad_token_id = self.backbone.pad = int(np.ravel(end)[0])

    def prepare_all(self, tables: Sequence[Rows]) -> list[Prepared]:
        return [self.backbone.readable(rows).of_classes(self.classes) for rows in tables]

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = self.backbone.class_logits(batch).to(batch.tape.dtype)
        return functional.cross_entropy(logits, batch.labels, reduction="none"), logits


class CausalLanguageModel(FineTuning):
    auto_class = AutoModelForCausalLM

    def __init__(self, settings: Model, *, seed: int, runtime: Runtime | None = None) -> None:
        super().__init__(settings, seed, runtime)
        if not self._looks_back_only():
            raise FedprivError(
                f'"{settings.name}" reads a text in both directions, so it cannot learn to '
                'continue one. Name a causal model such as "distilgpt2", or change model.task.'
            )
        output = self.model.get_output_embeddings()
        frozen = type(output) is torch.nn.Linear and not output.weight.requires_grad
        self._fused = self.backbone.packs and frozen and output.bias is None
        if not self._fused:
            self.budget = self.backbone.budget(3 * self.backbone.vocabulary)

    def _looks_back_only(self) -> bool:
        if self.backbone.kind in DECODERS:
            return True
        ids = torch.tensor([[5, 6, 7], [5, 6, 8]], device=self.device)
        with torch.no_grad():
            first, second = self.model(input_ids=ids).logits[:, 0]
        return bool((first - second).abs().max() <= 1e-4 * first.abs().max())

    def prepare_all(self, tables: Sequence[Rows]) -> list[Prepared]:
        prepared = [self.backbone.readable(rows, shortest=2) for rows in tables]
        return [replace(table, targets=np.maximum(table.lengths - 1, 0)) for table in prepared]

    def forward(self, batch: Batch) -> tuple[Tensor, None]:
        # A row's last token predicts nothing, so it does not go through the model.
        whole = Segments(batch.lengths, self.device)
        later = whole.tensor(np.flatnonzero(whole.positions))
        targets = batch.inputs[later]
        batch = replace(batch, inputs=batch.inputs[later - 1], lengths=batch.lengths - 1)
        output = self.model.get_output_embeddings()
        if self._fused:
            losses = vocabulary_loss(self.backbone.hidden(batch), output.weight, targets)
        else:
            if self.backbone.packs:
                logits = output(self.backbone.hidden(batch))
            else:
                with self.backbone.inputs(batch) as inputs:
                    logits = self.model(**inputs).logits[inputs["attention_mask"].bool()]
            losses = functional.cross_entropy(
                logits.to(batch.tape.dtype), targets, reduction="none"
            )
        return Segments(batch.lengths, self.device).sum(losses), None
