"""Turn replies into one total as they come, so that memory does not grow with the cohort."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedpriv.errors import FedprivError
from fedpriv.privacy.aggregation import CLIP_NORM, NOISE_VARIANCE, Aggregation, Parts, Total, Vector
from fedpriv.strategies.layout import Layout, to_arrays
from fedpriv.strategies.protocol import VALUES, WEIGHT

LARGEST = float(np.finfo(np.float32).max)  # A number beyond it would turn the model infinite.
NO_ANSWER = "it did not answer in time"
NOT_FINITE = "Its update is not finite. Training has diverged: lower the learning rate."


@dataclass
class Collected:
    total: Total
    answered: int = 0
    failures: dict[int, str] = field(default_factory=dict)
    """Why each node that failed did so."""
    malformed: set[int] = field(default_factory=set)
    """Those of them that answered, but with something unusable."""

    def add(self, other: "Collected") -> None:
        self.total.add(other.total)
        self.answered += other.answered
        self.failures |= other.failures
        self.malformed |= other.malformed


@dataclass(frozen=True)
class Collector:
    aggregation: Aggregation
    layout: Layout | None = None
    """Set when replies are whole models. Otherwise each is one flat array."""

    def empty(self) -> Collected:
        return Collected(self.aggregation.empty())

    def collect(self, replies: Iterable[Message]) -> Collected:
        collected = self.empty()
        base = None if self.layout is None else self.layout.flatten(self.layout.model)
        for reply in replies:
            node = reply.metadata.src_node_id
            if reply.has_error():
                collected.failures[node] = reply.error.reason or "it gave no reason"
                continue
            try:
                collected.add(Collected(self._total(reply.content, base), 1))
            except FedprivError as error:
                collected.failures[node] = str(error)
                collected.malformed.add(node)
        return collected

    def collect_parts(self, nodes: Sequence[int], parts: Parts) -> Collected:
        """The same for a cohort's vectors, which a worker holds without making messages."""
        usable = torch.from_numpy(parts.vectors).sum(dim=1).isfinite().numpy()
        if not usable.all():
            metrics = {name: column[usable] for name, column in parts.metrics.items()}
            parts = Parts(parts.vectors[usable], parts.weights[usable], metrics)
        failures = {nodes[i]: NOT_FINITE for i in np.flatnonzero(~usable).tolist()}
        return Collected(self.aggregation.contribute(parts), int(usable.sum()), failures)

    def _total(self, content: RecordDict, base: Vector | None) -> Total:
        if len(content.array_records) != 1:
            raise FedprivError("A reply must hold exactly one ArrayRecord.")
        arrays = to_arrays(next(iter(content.array_records.values())))
        metrics = reported_metrics(content)
        weight = 1.0 if self.aggregation.clips_clients else _weight(metrics)
        metrics.pop(WEIGHT, None)
        if not (metrics.get(NOISE_VARIANCE, 0) >= 0 and metrics.get(CLIP_NORM, 1) > 0):
            raise FedprivError("A reply's noise or bound is negative.")
        if self.aggregation.ring is not None:
            masked, blank = arrays.get(VALUES), self.aggregation.empty().values
            if masked is None or (masked.dtype, masked.shape) != (blank.dtype, blank.shape):
                raise FedprivError("A reply is not masked as the plan says.")
            return Total(masked, min(weight, self.aggregation.most_units))
        if self.layout is None or base is None:
            vector = Layout({VALUES: np.empty(self.aggregation.size)}).flatten(arrays)
        else:
            vector = self.layout.flatten(arrays) - base
        if not np.abs(vector).max(initial=0) <= LARGEST:
            raise FedprivError(NOT_FINITE)
        return self.aggregation.contribute(Parts.single(vector.astype(float), weight, metrics))


@runtime_checkable
class FoldingGrid(Protocol):
    def fold(self, messages: Sequence[Message], collector: Collector) -> Collected:
        """Deliver messages that share one content, and sum the replies in the workers."""


def gather(
    grid: Grid, messages: Sequence[Message], collector: Collector, timeout: float | None
) -> Collected:
    if messages and isinstance(grid, FoldingGrid):
        return grid.fold(messages, collector)
    silent = {message.metadata.dst_node_id for message in messages}

    def replies() -> Iterator[Message]:
        for reply in exchange(grid, messages, timeout):
            silent.discard(reply.metadata.src_node_id)
            yield reply

    collected = collector.collect(replies())
    collected.failures |= dict.fromkeys(silent, NO_ANSWER)
    return collected


def exchange(grid: Grid, messages: Sequence[Message], timeout: float | None) -> Iterator[Message]:
    """Yield each node's one reply as it arrives. Flower's own call polls only every 3 s."""
    if not messages:
        return
    waiting = set(grid.push_messages(messages))
    nodes = {message.metadata.dst_node_id for message in messages}
    started = time.monotonic()
    while waiting and (timeout is None or time.monotonic() - started < timeout):
        arrived = list(grid.pull_messages(list(waiting)))
        for reply in arrived:
            asked = reply.metadata.reply_to_message_id in waiting
            waiting.discard(reply.metadata.reply_to_message_id)
            # A second reply from one node would double its influence.
            if asked and (reply.metadata.src_node_id in nodes or reply.has_error()):
                nodes.discard(reply.metadata.src_node_id)
                yield reply
        if not arrived:
            time.sleep(min(0.002 + (time.monotonic() - started) / 20, 0.2))


def reported_metrics(content: RecordDict) -> dict[str, float]:
    return {
        name: float(value)
        for record in content.metric_records.values()
        for name, value in record.items()
        if not isinstance(value, list) and abs(value) <= LARGEST
    }


def _weight(metrics: dict[str, float]) -> float:
    if not (metrics.get(WEIGHT) == 0 or metrics.get(WEIGHT, -1) > 1 / LARGEST):
        raise FedprivError(f"A reply must report {WEIGHT!r}, the number of its rows.")
    return metrics[WEIGHT]
