"""Place the rows of a corpus: at which client, and whether for training or for scoring."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedpriv.data import partitions
from fedpriv.data.corpus import Corpus
from fedpriv.data.partitions import Mask
from fedpriv.data.rows import Indices
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Data, Federation

CLIENTS, ALPHA, HOLDOUT = 10, 0.5, 0.2
NOBODY = -1


@dataclass(frozen=True, eq=False)
class Units:
    """The protected units: rows, or the rows of one person in one group and one split."""

    of_row: Indices
    sizes: Indices
    labels: Indices
    # The file or column value that decides a unit's client. All zero where none does.
    groups: Indices
    is_test: Mask

    @classmethod
    def of(cls, corpus: Corpus, groups: Indices, is_test: Mask) -> Self:
        keys = (groups * 2 + is_test) * len(groups) + corpus.persons
        _, first, of_row = np.unique(keys, return_index=True, return_inverse=True)
        order = np.argsort(first)  # By position, which no other file or group affects.
        of_row, first = np.argsort(order)[of_row], first[order]
        return cls(of_row, np.bincount(of_row), corpus.labels[first], groups[first], is_test[first])


@dataclass(frozen=True, eq=False)
class Placement:
    """The client that trains on each unit and the one that scores it, or NOBODY."""

    clients: int
    train: Indices
    test: Indices
    # The group that each client stands for, where the groups are the clients.
    groups: Indices | None


def place(
    units: Units, data: Data, federation: Federation, partition: str, seed: int, *, hold_out: bool
) -> Placement:
    random = np.random.default_rng(seed)
    grouped = partition in ("column", "files")
    train, test = np.flatnonzero(~units.is_test), np.flatnonzero(units.is_test)
    if grouped and federation.clients is not None:
        train = _in_some_groups(units, train, federation.clients, partition, random)
    if hold_out:
        rows = len(train)
        share = data.holdout or (min(data.test_rows / rows, 0.5) if data.test_rows else HOLDOUT)
        held = partitions.held_out(units.groups[train], share, seed, tiny=partition == "column")
        train, test = train[~held], train[held]

    train, test = random.permutation(train), np.random.default_rng([seed, 2]).permutation(test)
    if grouped and (partition == "files" or federation.clients is not None):
        # These clients were asked for, so a subset takes one unit from each before any other.
        later = partitions.ranks_within(units.groups[train]) > 0
        train = train[np.argsort(later, kind="stable")]
        if (~later).sum() > (data.train_rows or np.inf):
            raise FedprivError("data.train_rows is too small for every client to get some rows.")
    # Subsets count units: how many rows a person has must not decide who else is in.
    train, test = train[: data.train_rows], test[: data.test_rows]

    groups = None
    if grouped:
        groups, owners = np.unique(units.groups[train], return_inverse=True)
        # A test group that is no client goes, whole, to the next client in turn.
        scorer = np.full(units.groups.max() + 1, NOBODY)
        scorer[groups] = np.arange(len(groups))
        scorer[scorer == NOBODY] = np.arange((scorer == NOBODY).sum()) % len(groups)
        scorers = scorer[units.groups[test]]
    else:
        owners = _spread(units.labels[train], federation, seed)
        scorers = partitions.dealt(len(test), owners)
    train_owners, test_owners = np.full((2, len(units.sizes)), NOBODY)
    train_owners[train], test_owners[test] = owners, scorers
    return Placement(int(owners.max()) + 1, train_owners, test_owners, groups)


def _in_some_groups(
    units: Units, train: Indices, clients: int, partition: str, random: np.random.Generator
) -> Indices:
    groups = np.unique(units.groups[train])
    if clients > len(groups):
        what = "files" if partition == "files" else "values of federation.column"
        raise FedprivError(
            f"federation.clients is {clients:,}, but there are only {len(groups):,} {what}. "
            "Lower it, or leave it out to use them all."
        )
    return train[np.isin(units.groups[train], random.choice(groups, clients, replace=False))]


def _spread(labels: Indices, federation: Federation, seed: int) -> Indices:
    clients = federation.clients or min(CLIENTS, len(labels))
    if clients > len(labels):
        raise FedprivError(
            f"federation.clients is {clients:,}, but there are only {len(labels):,} rows or "
            "persons to train on, and every client needs one. Lower it, or use more rows."
        )
    if federation.partition == "dirichlet":
        return partitions.dirichlet(labels, clients, federation.alpha or ALPHA, seed)
    return partitions.iid(len(labels), clients)
