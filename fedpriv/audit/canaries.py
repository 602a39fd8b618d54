"""One run with canaries: plant them, then score each by how much of its gradient came out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedpriv.audit.watching import EVERYBODY, watch_training
from fedpriv.data.rows import Indices, Rows
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.plan import Plan
from fedpriv.privacy.randomness import Randomness
from fedpriv.training.batches import Prepared
from fedpriv.training.loop import Member, clipped_gradients
from fedpriv.training.task import Parameters, Task

TOKENS = 3  # Of a canary. The fewer, the less alike the canaries' gradients are.
COPIES = 3  # Of its row in a person or a client, so that clipping row by row would show.
MOST_VALUES = 1 << 27  # Of the canaries' gradients that are in memory at once.
RIDGE = 0.1  # Keeps the least-squares fit steady, relative to a canary's own gradient.

Scores = NDArray[np.float64]


@dataclass(frozen=True)
class Canaries:
    """Rows of random tokens with random labels, each in the place of one unit of some client."""

    tokens: Indices
    labels: Indices
    clients: Indices
    included: NDArray[np.bool_]
    """A fair coin for each. The others are blanks, as are all units that hold no canary."""


def place_canaries(
    plan: Plan, units: Sequence[int], wanted: int, size: int, generator: np.random.Generator
) -> Indices:
    """A client for each canary. One sum of `size` values can tell only so many of them apart."""
    in_one_sum = max(min(size // 6, MOST_VALUES // size, 500), 1)
    if plan.experiment.privacy.trust != "local":
        wanted = min(wanted, in_one_sum)
    order = generator.permutation(len(units))
    return np.repeat(order, np.minimum(np.asarray(units)[order], in_one_sum))[:wanted]


def make_canaries(
    clients: Indices, vocabulary: Indices, classes: int, generator: np.random.Generator
) -> Canaries:
    count = len(clients)
    tokens = generator.choice(vocabulary, (count, TOKENS))
    labels = generator.integers(0, classes, count) if classes else np.full(count, -1)
    return Canaries(tokens, labels, clients, generator.random(count) < 0.5)


def score_canaries(plan: Plan, task: Task, units: Sequence[int], canaries: Canaries) -> Scores:
    """Train, and fit all that was seen as a mix of the canaries' gradients, by least squares.

    Only the clients' rows depend on `canaries.included`. The scoring never reads it.
    """
    owners = canaries.clients
    if plan.experiment.privacy.trust != "local":
        owners = np.full_like(owners, EVERYBODY)
    groups = {int(owner): np.flatnonzero(owners == owner) for owner in np.unique(owners)}
    pairs = zip(canaries.tokens.tolist(), canaries.labels.tolist(), strict=True)
    alone = task.prepare_all([Rows.of([tokens], [label]) for tokens, label in pairs])
    overlaps = {owner: np.zeros((len(group), len(group))) for owner, group in groups.items()}
    matches = np.zeros(len(owners))
    for seen in watch_training(plan, task, *_planted(plan, units, canaries)):
        for owner in groups.keys() & seen.gradients.keys():
            directions = _directions(task, seen.parameters, [alone[i] for i in groups[owner]])
            overlaps[owner] += directions @ directions.T
            matches[groups[owner]] += directions @ seen.gradients[owner]
    scores = np.zeros(len(owners))
    for owner, group in groups.items():
        scores[group] = _fitted(overlaps[owner], matches[group])
    return scores


def _planted(plan: Plan, units: Sequence[int], canaries: Canaries) -> tuple[Rows, list[Indices]]:
    """The table of all rows, and each client's positions in it."""
    ends = np.cumsum(units)
    next_free = ends - units
    copies = 1 if plan.experiment.privacy.unit == "record" else COPIES
    held = np.full(ends[-1], -1)
    for canary, client in enumerate(canaries.clients):
        held[next_free[client]] = canary
        next_free[client] += 1
    row_units = np.repeat(np.arange(len(held)), np.where(held < 0, 1, copies))
    present = (held[row_units] >= 0) & canaries.included[held[row_units]]
    tokens = canaries.tokens[held[row_units[present]]].astype(np.int32).ravel()
    offsets = np.concatenate([[0], np.cumsum(present * TOKENS)])
    labels = np.where(present, canaries.labels[held[row_units]], -1)
    train = np.split(np.arange(len(row_units)), np.searchsorted(row_units, ends[:-1]))
    return Rows(tokens, offsets, labels, row_units), train


def _directions(task: Task, parameters: Parameters, rows: list[Prepared]) -> NDArray[np.float32]:
    every_row, randomness = DPSGD(Mechanism(1.0), 1.0), Randomness.seeded("audit")
    members = [Member(row, randomness, every_row) for row in rows]
    gradients = np.empty((len(rows), task.engine.size), np.float32)
    for position, clipped in clipped_gradients(task, parameters, members):
        gradients[position] = clipped.total.cpu().numpy()
    gradients /= np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True), 1e-20)
    return gradients


def _fitted(overlaps: Scores, matches: Scores) -> Scores:
    """Each canary's weight in the mix, shrunk toward the weight that all have on average."""
    if not overlaps.any():
        return np.zeros(len(matches))
    steadied = overlaps + RIDGE * overlaps.diagonal().mean() * np.eye(len(matches))
    weights, if_all_ones = np.linalg.solve(steadied, np.stack([matches, overlaps.sum(1)], 1)).T
    return np.asarray(weights + weights.sum() / if_all_ones.sum() * (1 - if_all_ones))
