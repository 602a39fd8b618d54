"""An experiment's clients inside a worker, all through one model."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from flwr.app import Message

from fedpriv.clients.pool import ClientPool
from fedpriv.data.rows import Indices, Rows
from fedpriv.experiment.settings import Experiment
from fedpriv.flower.client import Responder
from fedpriv.flower.failures import failure_text
from fedpriv.simulations.hosts import FIRST_NODE, Host, States
from fedpriv.strategies.collecting import Collected, Collector
from fedpriv.training.task import Task
from fedpriv.training.tasks import load_task


@dataclass
class ExperimentHost(Host):
    experiment: Experiment
    labels: Sequence[str]
    rows: Rows
    train: Sequence[Indices]
    test: Sequence[Indices]
    model_files: dict[str, bytes] = field(default_factory=dict)
    """A model folder's content, for workers on other machines."""
    task: Task | None = None
    """The server's own, when the clients run in its process."""

    def __getstate__(self) -> dict[str, Any]:
        """A worker loads a model of its own."""
        return {item.name: getattr(self, item.name) for item in fields(self)} | {"task": None}

    def answer(self, message: Message, states: States) -> Message:
        return self._responder.reply(message, message.metadata.dst_node_id - FIRST_NODE)

    def describe(self, error: Exception) -> str:
        return failure_text(error, self.experiment)

    def fold(self, messages: Sequence[Message], states: States, collector: Collector) -> Collected:
        if collector.aggregation.ring is not None:
            return super().fold(messages, states, collector)
        clients = [message.metadata.dst_node_id - FIRST_NODE for message in messages]
        try:
            return self._responder.fold(messages, clients, collector)
        except Exception:
            # One client's failure must not blank those that were trained beside it.
            return super().fold(messages, states, collector)

    @cached_property
    def _responder(self) -> Responder:
        return Responder(ClientPool(self.task or self._load(), self.rows, self.train, self.test))

    def _load(self) -> Task:
        experiment, model = self.experiment, self.experiment.model
        with tempfile.TemporaryDirectory(prefix="fedpriv-model-") as folder:
            for name, content in self.model_files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            if self.model_files:
                model = model.model_copy(update={"name": folder})
            return load_task(model, self.labels, seed=experiment.seed, runtime=experiment.runtime)
