"""FedAvg and its kin. Each is the plan's aggregation, followed by a server optimizer."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedpriv.errors import FedprivError
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import experiment_from
from fedpriv.privacy.aggregation import CLIP_NORM, Released
from fedpriv.privacy.plan import Plan, make_plan
from fedpriv.strategies.collecting import reported_metrics
from fedpriv.strategies.dispatcher import Attempt, Dispatcher
from fedpriv.strategies.layout import Arrays, Layout, to_record
from fedpriv.strategies.protocol import ARRAYS, CONFIG, PROXIMAL_MU, ROUND, WEIGHT
from fedpriv.strategies.rounds import Aggregate, run_rounds
from fedpriv.strategies.server_optimizers import ServerStep

OWN_CODE = "the clients' own code"  # Stands for `data.source` where fedpriv reads no data.


def own_code_plan(settings: dict[str, Any], clients: int, rounds: int) -> Plan:
    """The plan for clients that are opaque: each is one unit."""
    base = {"data.source": OWN_CODE, "privacy.unit": "none", "federation.rounds": rounds}
    experiment = experiment_from(base | settings | {"federation.clients": clients})
    return make_plan(experiment, Facts(sizes={1: clients}))


def connected_nodes(grid: Grid, at_least: int, timeout: float) -> list[int]:
    """Wait for enough nodes, and until no more are coming in."""
    deadline, nodes = time.monotonic() + timeout, sorted(grid.get_node_ids())
    while True:
        time.sleep(0.2)
        earlier, nodes = nodes, sorted(grid.get_node_ids())
        if (nodes == earlier and len(nodes) >= at_least) or time.monotonic() > deadline:
            return nodes


class FedAvg(Strategy):
    """The mean of the clients' models, weighted by rows.

    It asks `clients_per_round` clients, or all of them, once `min_clients` have connected.
    """

    def __init__(self, *, clients_per_round: int | None = None, min_clients: int = 1) -> None:
        self.settings: dict[str, Any] = {}
        """The same strategy as an experiment's settings."""
        self.min_clients = max(min_clients, clients_per_round or 1)
        self.dispatcher: Dispatcher | None = None
        self._set({"federation.clients_per_round": clients_per_round})

    def begin(self, dispatcher: Dispatcher, state: Arrays | None = None) -> None:
        """Follow a plan, from its start or from a saved `state()`."""
        self.dispatcher, self._step = dispatcher, ServerStep(dispatcher.plan)
        self._step.restore(state or {})

    def state(self) -> Arrays:
        return self._step.state()

    @property
    def streams(self) -> bool:
        """False in a subclass that chooses clients or reads replies in its own way."""
        methods = ("configure_train", "aggregate_train")
        return all(getattr(type(self), name) is getattr(FedAvg, name) for name in methods)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        dispatcher = self._begin_alone(grid, num_rounds, timeout)
        self.summary()
        result = Result(arrays=initial_arrays)

        def keep(history: dict[int, MetricRecord], number: int, value: MetricRecord | None) -> None:
            if value is not None:
                history[number] = value

        evaluate = evaluate_fn or (lambda *_: None)
        keep(result.evaluate_metrics_serverapp, 0, evaluate(0, initial_arrays))
        numbers, configs = range(1, num_rounds + 1), (train_config, evaluate_config)
        for done in run_rounds(self, grid, initial_arrays, numbers, dispatcher, *configs):
            result.arrays = done.arrays
            keep(result.train_metrics_clientapp, done.number, done.train_metrics)
            keep(result.evaluate_metrics_clientapp, done.number, done.evaluate_metrics)
            keep(result.evaluate_metrics_serverapp, done.number, evaluate(done.number, done.arrays))
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        dispatcher = self.dispatcher or self._begin_alone(grid, None, 3600)
        plan = dispatcher.plan
        if dispatcher.job is None and not plan.experiment.privacy.is_private:
            dispatcher.nodes = sorted(grid.get_node_ids())
        config = ConfigRecord({**config, ROUND: server_round})
        if (mu := plan.experiment.federation.proximal_mu) is not None:
            config[PROXIMAL_MU] = mu
        attempt = dispatcher.attempt(grid, "train", server_round, arrays, config=config)
        self._pending: tuple[Dispatcher, Attempt, ArrayRecord] = dispatcher, attempt, arrays
        return attempt.messages

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        dispatcher, attempt, _ = self._pending
        return self._conclude(dispatcher.release(attempt, attempt.collector.collect(replies)))

    def stream_train(self, grid: Grid) -> Aggregate:
        dispatcher, attempt, _ = self._pending
        return self._conclude(dispatcher.run(grid, attempt))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        dispatcher = self.dispatcher
        # An experiment has its own scoring, and an exact score would void a private run's ε.
        if dispatcher and (dispatcher.job or dispatcher.plan.experiment.privacy.is_private):
            return []
        content = RecordDict(
            {ARRAYS: arrays, CONFIG: ConfigRecord({**config, ROUND: server_round})}
        )
        return [Message(content, node, MessageType.EVALUATE) for node in grid.get_node_ids()]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        reports = [reported_metrics(reply.content) for reply in replies if not reply.has_error()]
        reports = [report for report in reports if report.get(WEIGHT, 0) > 0]
        means = MetricRecord()
        for name in dict.fromkeys(name for report in reports for name in report if name != WEIGHT):
            values, weights = zip(
                *((r[name], r[WEIGHT]) for r in reports if name in r), strict=True
            )
            means[name] = float(np.average(values, weights=weights))
        return means or None

    def summary(self) -> None:
        logging.getLogger("flwr").info("%s: %s", type(self).__name__, self.settings)

    def _set(self, settings: dict[str, Any]) -> None:
        self.settings |= {key: value for key, value in settings.items() if value is not None}
        experiment_from({"data.source": OWN_CODE, "privacy.unit": "none"} | self.settings)

    def _begin_alone(self, grid: Grid, rounds: int | None, timeout: float) -> Dispatcher:
        """In a plain Flower app the strategy makes the plan, from the nodes that it finds."""
        if rounds is None and self.settings.get("privacy.unit"):
            raise FedprivError("The budget depends on the rounds, so call the strategy's start().")
        nodes = connected_nodes(grid, self.min_clients, timeout)
        if len(nodes) < self.min_clients:
            raise FedprivError(f"Only {len(nodes)} of {self.min_clients} clients have connected.")
        plan = own_code_plan(self.settings, len(nodes), rounds or 1)
        dispatcher = Dispatcher(plan, nodes, timeout=timeout)
        self.begin(dispatcher)
        return dispatcher

    def _conclude(self, released: Released | None) -> Aggregate:
        dispatcher, attempt, arrays = self._pending
        # A second release of one attempt would not be charged.
        del self._pending
        metrics = MetricRecord()
        if (epsilon := dispatcher.plan.epsilon_after(attempt.number)) is not None:
            metrics.update({"epsilon": epsilon, CLIP_NORM: dispatcher.clip_norm or 0.0})
        if released is None:
            return None, metrics
        layout = Layout.of(arrays)
        if dispatcher.plan.trains_head_alone(attempt.number):
            # The head comes first. The rest is noise alone, which the adapter can do without.
            released.mean[next(iter(layout.floats.values())).size :] = 0
        model = self._step.apply(layout.flatten(layout.model), released, attempt.number)
        metrics.update(released.metrics)
        return to_record(layout.unflatten(model)), metrics


class FedAvgM(FedAvg):
    """FedAvg with momentum at the server (Hsu et al. 2019)."""

    name, default_rate = "fedavgm", 1.0

    def __init__(
        self,
        *,
        server_learning_rate: float | None = None,
        server_momentum: float = 0.9,
        clients_per_round: int | None = None,
        min_clients: int = 1,
    ) -> None:
        super().__init__(clients_per_round=clients_per_round, min_clients=min_clients)
        rate = self.default_rate if server_learning_rate is None else server_learning_rate
        self._set(
            {
                "federation.strategy": self.name,
                "federation.server_learning_rate": rate,
                "federation.server_momentum": server_momentum,
            }
        )


class FedAdam(FedAvgM):
    """FedAvg with Adam at the server (Reddi et al. 2021). The momentum is its first beta."""

    name, default_rate = "fedadam", 0.01


class FedProx(FedAvg):
    """FedAvg whose clients are pulled toward the round's model (Li et al. 2020)."""

    def __init__(
        self,
        *,
        proximal_mu: float = 0.01,
        clients_per_round: int | None = None,
        min_clients: int = 1,
    ) -> None:
        super().__init__(clients_per_round=clients_per_round, min_clients=min_clients)
        self._set({"federation.strategy": "fedprox", "federation.proximal_mu": proximal_mu})
