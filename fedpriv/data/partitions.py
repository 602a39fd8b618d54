"""Who gets which rows. Whole units are placed, by position and seed, so persons stay together.

Only `dirichlet` sees labels, and a private run allows it only as a study. IID and by-value
partitions are those of flwr-datasets, made as index arrays in one pass: its own partitioners
build a data set for each client, which takes minutes for 100,000.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.rows import Indices

Mask = NDArray[np.bool_]


def ranks_within(groups: Indices) -> Indices:
    """How many earlier entries share each entry's group."""
    order = np.argsort(groups, kind="stable")
    counts = np.bincount(groups)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(groups)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks


def held_out(owners: Indices, share: float, seed: int, *, tiny: bool = False) -> Mask:
    """Choose a share of each owner's units, never its last one.

    An owner's choice depends on its own units alone, so a site makes the same one as its
    simulation did. For `tiny` owners, whose share may be half a unit, it rounds at random.
    """
    counts = np.bincount(owners)
    rounding = np.random.default_rng([seed, 3]).random(len(counts)) if tiny else 0.5
    quotas = np.minimum(np.floor(counts * share + rounding), counts - 1)
    luck = np.random.default_rng([seed, 1]).random(counts.max())[ranks_within(owners)]
    order = np.argsort(luck, kind="stable")
    held = np.empty(len(owners), bool)
    held[order] = ranks_within(owners[order]) < quotas[owners[order]]
    return held


def iid(count: int, clients: int) -> Indices:
    """The client of each of `count` shuffled units."""
    size, larger = divmod(count, clients)
    return np.repeat(np.arange(clients), size + (np.arange(clients) < larger))


def dirichlet(labels: Indices, clients: int, alpha: float, seed: int) -> Indices:
    """The client of each shuffled unit. Each client gets one unit first, so none is empty."""
    import datasets
    from flwr_datasets.partitioner import DirichletPartitioner

    if len(labels) < 2 * clients:
        return iid(len(labels), clients)
    partitioner = DirichletPartitioner(clients, "label", alpha, min_partition_size=0, seed=seed)
    # In any format but Arrow's, it would read the column one row at a time.
    partitioner.dataset = datasets.Dataset.from_dict({"label": labels[clients:]}).with_format(
        "arrow"
    )
    owners = np.arange(len(labels))
    for client in range(partitioner.num_partitions):
        # `load_partition` would build a data set from these positions, at a millisecond each.
        owners[clients:][partitioner._partition_id_to_indices[client]] = client
    return owners


def dealt(count: int, owners: Indices) -> Indices:
    """Clients for `count` further units, in proportion to the units that each has."""
    return np.sort(owners)[((np.arange(count) + 0.5) * len(owners) / count).astype(np.int64)]


class ByOwner(Sequence[Indices]):
    """For each client, the positions that it owns. An owner of -1 is nobody.

    Two arrays hold it all, so that it goes to a worker at once, however many the clients.
    """

    def __init__(self, owners: Indices, clients: int) -> None:
        self._order = np.argsort(owners, kind="stable")
        self._ends = np.bincount(owners + 1, minlength=clients + 1).cumsum()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        client = range(len(self))[index]
        if isinstance(client, range):
            return [self[each] for each in client]
        return self._order[self._ends[client] : self._ends[client + 1]]
