"""The one round loop. It drives any Flower strategy, from any round, over any Grid."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedpriv.errors import FedprivError
from fedpriv.privacy.aggregation import CLIP_NORM, Stage
from fedpriv.strategies.collecting import NO_ANSWER, exchange, reported_metrics
from fedpriv.strategies.dispatcher import Dispatcher
from fedpriv.strategies.protocol import MESSAGE_TYPES, RECORD

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


@runtime_checkable
class Streaming(Protocol):
    """A strategy that needs only the replies' sum, so they are added up as they come."""

    @property
    def streams(self) -> bool: ...

    def stream_train(self, grid: Grid) -> Aggregate: ...


@dataclass(frozen=True)
class Round:
    number: int
    arrays: ArrayRecord
    train_metrics: MetricRecord | None
    evaluate_metrics: MetricRecord | None


def run_rounds(
    strategy: Strategy,
    grid: Grid,
    arrays: ArrayRecord,
    rounds: range,
    dispatcher: Dispatcher,
    train_config: ConfigRecord | None = None,
    evaluate_config: ConfigRecord | None = None,
) -> Iterator[Round]:
    train_config, evaluate_config = (
        train_config or ConfigRecord(),
        evaluate_config or ConfigRecord(),
    )
    plan = dispatcher.plan
    clients_score = plan.shows_exact_values and (plan.facts.test_units or not dispatcher.job)
    for number in rounds:
        messages = strategy.configure_train(number, arrays, train_config, grid)
        if isinstance(strategy, Streaming) and strategy.streams:
            aggregated, train_metrics = strategy.stream_train(grid)
        else:
            replies = _deliver(grid, messages, "train", number, dispatcher)
            aggregated, train_metrics = strategy.aggregate_train(number, replies)
        arrays = arrays if aggregated is None else aggregated
        evaluate_metrics = None
        if clients_score:
            messages = strategy.configure_evaluate(number, arrays, evaluate_config, grid)
            if replies := _deliver(grid, messages, "scores", number, dispatcher):
                evaluate_metrics = strategy.aggregate_evaluate(number, replies)
        yield Round(number, arrays, train_metrics, evaluate_metrics)


def _deliver(
    grid: Grid, asked: Iterable[Message], stage: Stage, number: int, dispatcher: Dispatcher
) -> list[Message]:
    """Each reply for itself, to a strategy that knows nothing of plans."""
    messages = list(asked)
    nodes = {message.metadata.dst_node_id for message in messages}
    if len(nodes) < len(messages):
        raise FedprivError(f"The strategy wrote to one client twice in round {number}.")
    if stage == "train":
        messages = dispatcher.after_dropout(messages, number)
    if dispatcher.job is not None:
        request = {RECORD: dispatcher.record(stage, number)}
        messages = [
            Message(
                RecordDict({**m.content, **request}), m.metadata.dst_node_id, MESSAGE_TYPES[stage]
            )
            for m in messages
        ]
    replies = list(exchange(grid, messages, dispatcher.timeout))
    if stage == "train":
        _review(messages, replies, number, dispatcher)
    return replies


def _review(
    messages: list[Message], replies: list[Message], number: int, dispatcher: Dispatcher
) -> None:
    good = {reply.metadata.src_node_id: reply for reply in replies if not reply.has_error()}
    reasons = {r.metadata.src_node_id: str(r.error.reason) for r in replies if r.has_error()}
    failed = {message.metadata.dst_node_id for message in messages} - good.keys()
    dispatcher.check("train", number, len(good), {n: reasons.get(n, NO_ANSWER) for n in failed})
    bounds = [reported_metrics(reply.content).get(CLIP_NORM) for reply in good.values()]
    if proposed := [bound for bound in bounds if bound and not dispatcher.hides_cohort]:
        dispatcher.clip_norm = dispatcher.plan.bound(float(np.mean(proposed)))
