"""The opening query: who the clients are, and their public facts."""

from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedpriv.errors import FedprivError
from fedpriv.experiment.facts import Facts
from fedpriv.strategies.collecting import exchange
from fedpriv.strategies.protocol import read_introduction


@dataclass(frozen=True)
class Roster:
    nodes: Sequence[int]
    """Node ids, by client number."""
    facts: Facts
    names: Sequence[str] = ()


def meet(grid: Grid, nodes: Sequence[int], timeout: float | None = None) -> Roster:
    """Ask `nodes` to introduce themselves. All must answer, since the plan counts on each."""
    queries = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
    met = {}
    for reply in exchange(grid, queries, timeout):
        if reply.has_error():
            raise FedprivError(f"A client could not join: {reply.error.reason}")
        met[reply.metadata.src_node_id] = read_introduction(reply.content)
    if len(met) < len(nodes) or not met:
        raise FedprivError(f"Only {len(met)} of {len(nodes)} clients answered the opening query.")
    order = sorted(met, key=lambda node: (len(met[node].name), met[node].name))
    clients = [met[node] for node in order]
    if len({client.name for client in clients}) < len(clients):
        raise FedprivError("Two clients gave the same name.")
    for client in clients:
        if client.labels != clients[0].labels:
            raise FedprivError(
                f"Clients {clients[0].name} and {client.name} list different classes: "
                f"{clients[0].labels} and {client.labels}. data.labels must be the same at each."
            )
    train, test = [c.train_units for c in clients], [c.test_units for c in clients]
    return Roster(order, Facts.of(train, test, clients[0].labels), [c.name for c in clients])
