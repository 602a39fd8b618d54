"""What lives in a worker and answers for many clients."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import Context, Error, Message, RecordDict

from fedpriv.experiment.settings import Experiment
from fedpriv.flower.failures import failure_text
from fedpriv.flower.numpy_client import ClientFn, ContractError, numpy_client_reply
from fedpriv.strategies.collecting import Collected, Collector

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
class OwnCodeHost(Host):
    """Makes each client anew for each message, as Flower does."""

    client_fn: ClientFn
    clients: int
    experiment: Experiment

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
        if isinstance(error, ContractError):
            return str(error)
        frames = traceback.extract_tb(error.__traceback__)
        where = "".join(traceback.format_list(frames[-3:]))
        return f"{failure_text(error, self.experiment)}\n{where}".rstrip()
