"""A Flower Grid over simulated clients."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from flwr.app import Message

from fedpriv.errors import FedprivError
from fedpriv.flower.internals import BaseGrid, stamp
from fedpriv.simulations.hosts import FIRST_NODE, Host, States
from fedpriv.simulations.workers import Call, Workers
from fedpriv.strategies.collecting import Collected, Collector


class SimulatedGrid(BaseGrid):
    """Shares a round's clients between the workers by their `costs`.

    With `sticky`, a client returns to the worker that has its features.
    """

    def __init__(
        self, workers: Workers, host: Host, costs: Sequence[float], *, sticky: bool = False
    ):
        super().__init__()
        workers.open(host)
        self.nodes = range(FIRST_NODE, FIRST_NODE + len(costs))
        self._workers, self._costs, self._sticky = workers, costs, sticky
        self._homes: dict[int, int] = {}
        self._states: States = {}
        self._replies: dict[str, Message] = {}
        self._running = 0

    def get_node_ids(self) -> Iterable[int]:
        return self.nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        ids = [stamp(message) for message in messages]
        self._send("replies", messages)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        for replies in self._receive(timeout=0.2):
            self._replies |= {reply.metadata.reply_to_message_id: reply for reply in replies}
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def fold(self, messages: Sequence[Message], collector: Collector) -> Collected:
        while self._running:
            self.pull_messages([])
        self._send("fold", messages, collector)
        collected = collector.empty()
        while self._running:
            for part in self._receive(timeout=1.0):
                collected.add(part)
        return collected

    def _send(self, method: str, messages: Sequence[Message], *arguments: Any) -> None:
        for worker, batch in self._shared_out(messages).items():
            nodes = (message.metadata.dst_node_id for message in batch)
            states = {node: self._states[node] for node in nodes if node in self._states}
            self._workers.submit(worker, Call(method, (batch, states, *arguments)))
            self._running += 1

    def _receive(self, timeout: float) -> Iterable[Any]:
        for result, states in self._workers.finished(timeout):
            self._running -= 1
            self._states |= states
            yield result

    def _shared_out(self, messages: Sequence[Message]) -> dict[int, list[Message]]:
        """The costliest client first, each to the worker with the least work so far."""
        loads = dict.fromkeys(self._workers.ready(), 0.0)
        batches: dict[int, list[Message]] = {worker: [] for worker in loads}
        homeless = []
        for message in messages:
            node = message.metadata.dst_node_id
            if node not in self.nodes:
                raise FedprivError(f"A message is addressed to node {node}, which does not exist.")
            cost = self._costs[node - FIRST_NODE]
            if (home := self._homes.get(node)) in loads:
                batches[home].append(message)
                loads[home] += cost
            else:
                homeless.append((cost, node, message))
        lightest = sorted((load, worker) for worker, load in loads.items())
        for cost, node, message in sorted(homeless, key=lambda entry: -entry[0]):
            load, worker = lightest[0]
            heapq.heapreplace(lightest, (load + cost, worker))
            batches[worker].append(message)
            if self._sticky:
                self._homes[node] = worker
        return {worker: batch for worker, batch in batches.items() if batch}
