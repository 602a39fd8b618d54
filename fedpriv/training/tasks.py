"""From settings to a task, and from an exported folder back to one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from fedpriv.data.tokenising import load_tokenizer
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Model, Runtime
from fedpriv.training.adapted_head import AdaptedHead
from fedpriv.training.fine_tuning import CausalLanguageModel, Classification
from fedpriv.training.generation import continuations
from fedpriv.training.head import HeadTask
from fedpriv.training.task import Parameters, Task


def load_task(
    model: Model, labels: Sequence[str], *, seed: int, runtime: Runtime | None = None
) -> Task:
    """The same `seed` gives the same initial parameters in every process."""
    if model.tune == "head":
        return HeadTask(model, labels, runtime=runtime)
    if model.tune == "head+lora":
        return AdaptedHead(model, labels, seed=seed, runtime=runtime)
    if model.task == "causal-lm":
        return CausalLanguageModel(model, seed=seed, runtime=runtime)
    return Classification(model, labels, seed=seed, runtime=runtime)


@dataclass(frozen=True, eq=False)
class Exported:
    folder: Path
    task: Task
    parameters: Parameters
    labels: tuple[str, ...]
    kind: Literal["classification", "causal-lm"]

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(str(self.folder))

    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int = 40,
        *,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> list[str]:
        """What follows each prompt: the likeliest tokens, or sampled ones at a `temperature`."""
        if not isinstance(self.task, CausalLanguageModel):
            raise FedprivError(f"{self.folder} holds a classifier, which cannot continue a text.")
        backbone = self.task.backbone
        return continuations(backbone, self.tokenizer, prompts, max_new_tokens, temperature, seed)


def load_exported(folder: Path, runtime: Runtime | None = None) -> Exported:
    folder = Path(folder)
    if (folder / "modules.json").is_file():
        head, parameters, names = HeadTask.exported(folder, runtime or Runtime())
        return Exported(folder, head, parameters, tuple(names), "classification")
    try:
        config = json.loads((folder / "config.json").read_bytes())
        classifies = config["architectures"][0].endswith("ForSequenceClassification")
        by_index = config["id2label"] if classifies else {}
        labels = tuple(by_index[str(index)] for index in range(len(by_index)))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise FedprivError(
            f"{folder} is not a model that fedpriv exported: its config.json is absent or damaged."
        ) from error
    model = Model(
        name=str(folder), task="classification" if classifies else "causal-lm", tune="full"
    )
    task = load_task(model, labels, seed=0, runtime=runtime)
    return Exported(folder, task, task.initial_parameters(), labels, model.task)
