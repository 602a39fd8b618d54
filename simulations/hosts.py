"""What lives in a worker: many clients, and the one model that they share."""

import shutil
import tempfile
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict

from fedpriv.clients.pool import ClientPool
from fedpriv.data.rows import Indices, Rows
from fedpriv.experiment.settings import Experiment
from fedpriv.flower.client import Responder, failure_text
from fedpriv.flower.numpy_client import ClientFn, numpy_client_reply
from fedpriv.strategies.collecting import Collected, Collector
from fedpriv.training.task import Task
from fedpriv.training.tasks import load_task

FIRST_NODE = 2  # Flower keeps the node ids below this for its server.

States = dict[int, RecordDict]
"""`Context.state` by node. It travels with the messages, so any worker can serve any client."""


class Host(ABC):
    @abstractmethod
    def answer(self, message: Message, states: States) -> Message:
        """One client's reply."""

    @abstractmethod
    def describe(self, error: Exception) -> str:
        """What the server may be told of a client's failure."""

    def replies(self, messages: Sequence[Message], states: States) -> list[Message]:
        return [self._reply(message, states) for message in messages]

    def fold(self, messages: Sequence[Message], states: States, collector: Collector) -> Collected:
        return collector.collect(self._reply(message, states) for message in messages)

    def _reply(self, message: Message, states: States) -> Message:
        try:
            return self.answer(message, states)
        except Exception as error:
            return Message(Error(0, self.describe(error)), reply_to=message)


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
        experiment, model = self.experiment, self.experiment.model
        if self.model_files:
            model = model.model_copy(update={"name": self._unpacked_model()})
        task = self.task or load_task(
            model, self.labels, seed=experiment.seed, runtime=experiment.runtime
        )
        return Responder(ClientPool(task, self.rows, self.train, self.test))

    def _unpacked_model(self) -> str:
        folder = tempfile.mkdtemp(prefix="fedpriv-model-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for name, content in self.model_files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return folder


@dataclass
class OwnCodeHost(Host):
    """Makes each client anew for each message, as Flower does."""

    client_fn: ClientFn
    clients: int

    def answer(self, message: Message, states: States) -> Message:
        node = message.metadata.dst_node_id
        place = {"partition-id": node - FIRST_NODE, "num-partitions": self.clients}
        context = Context(
            message.metadata.run_id, node, {**place}, states.get(node, RecordDict()), {}
        )
        reply = numpy_client_reply(self.client_fn, message, context)
        if context.state or node in states:
            states[node] = context.state
        return reply

    def describe(self, error: Exception) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        where = "".join(traceback.format_list(frames[-3:]))
        return f"{failure_text(error)}\n{where}".rstrip()
