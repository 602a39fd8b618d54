"""Run a plan's training, and hand over what its guarantee lets an attacker see."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from flwr.app import Message

from fedpriv.clients.summaries import Summarising
from fedpriv.data.rows import Indices, Rows
from fedpriv.experiment.files import without_paths
from fedpriv.privacy.aggregation import Vector
from fedpriv.privacy.plan import Plan
from fedpriv.simulations.experiment_host import ExperimentHost
from fedpriv.simulations.grid import SimulatedGrid
from fedpriv.simulations.hosts import FIRST_NODE, Host, States
from fedpriv.simulations.workers import InProcess
from fedpriv.strategies.choosing import strategy_for
from fedpriv.strategies.collecting import Collected, Collector
from fedpriv.strategies.dispatcher import Dispatcher
from fedpriv.strategies.fedavg import FedAvg
from fedpriv.strategies.layout import named_as, to_arrays, to_record
from fedpriv.strategies.protocol import ARRAYS, Job
from fedpriv.strategies.rounds import run_rounds
from fedpriv.training.task import Parameters, Task, flatten

EVERYBODY = -1


@dataclass(frozen=True)
class Sighting:
    """What one round showed: but for a scale, a noised sum of gradients at `parameters`."""

    parameters: Parameters
    gradients: dict[int, Vector]
    """By client under local trust. Otherwise the model's change, under EVERYBODY."""


@dataclass
class _OverheardHost(ExperimentHost):
    """Keeps each client's latest reply, as a curious server would."""

    heard: dict[int, Vector] = field(default_factory=dict)

    def answer(self, message: Message, states: States) -> Message:
        reply = super().answer(message, states)
        client = message.metadata.dst_node_id - FIRST_NODE
        self.heard[client] = flatten(to_arrays(reply.content.array_records[ARRAYS]))
        return reply

    def fold(self, messages: Sequence[Message], states: States, collector: Collector) -> Collected:
        return Host.fold(self, messages, states, collector)


def watch_training(
    plan: Plan, task: Task, rows: Rows, train: Sequence[Indices]
) -> Iterator[Sighting]:
    """The clients, the strategy and the round loop of any run, in this process."""
    experiment, local = plan.experiment, plan.experiment.privacy.trust == "local"
    no_test_rows = [indices[:0] for indices in train]
    kind = _OverheardHost if local else ExperimentHost
    host = kind(experiment, plan.facts.labels, rows, train, no_test_rows, task=task)
    grid = SimulatedGrid(InProcess(), host, [1.0] * len(train))
    job = Job(run=secrets.token_hex(16), experiment=without_paths(experiment), facts=plan.facts)
    dispatcher = Dispatcher(plan, grid.nodes, job)
    strategy = strategy_for(experiment.federation)
    if not experiment.federation.is_custom:
        cast(FedAvg, strategy).begin(dispatcher)
    before = task.initial_parameters()
    if plan.has_statistics:
        size = cast(Summarising, task).statistics_size
        dispatcher.gather_statistics(grid, to_record(before), size)

    heard = host.heard if isinstance(host, _OverheardHost) else {}
    heard.clear()
    rounds = range(1, plan.rounds + 1)
    for done in run_rounds(strategy, grid, to_record(before), rounds, dispatcher):
        after = named_as(before, done.arrays)
        gradients = {} if local else {EVERYBODY: flatten(before) - flatten(after)}
        for client, sent in heard.items():
            mean_gradient = sent if plan.sends_gradients else flatten(before) - sent
            gradients[client] = mean_gradient * len(train[client])
        heard.clear()
        yield Sighting(before, gradients)
        before = after
