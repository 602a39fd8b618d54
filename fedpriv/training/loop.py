"""The one local loop. Clients go through it side by side, in a cohort that may be of one."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedpriv.data.rows import Indices
from fedpriv.experiment.settings import Training, chosen
from fedpriv.privacy.clipping import Clipped, within_votes
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.randomness import Randomness
from fedpriv.training.batches import Prepared
from fedpriv.training.gradients.dropout import derived
from fedpriv.training.gradients.engine import Sums
from fedpriv.training.gradients.microbatches import Work
from fedpriv.training.gradients.tape import Tape
from fedpriv.training.optimizers import SGD, make_optimizer
from fedpriv.training.task import Parameters, Task

# A piece of a cohort holds this many trainable values, and its optimizer a few times as many.
PIECE_VALUES = 1 << 25
# Joining the members' rows copies them, so a piece holds no more than this many inputs.
PIECE_INPUTS = 1 << 24


@dataclass(frozen=True)
class Member:
    """One client in one round. Without `dpsgd` it trains on shuffled batches."""

    prepared: Prepared
    randomness: Randomness
    dpsgd: DPSGD | None = None


@dataclass(frozen=True, eq=False)
class Trained:
    """Some of a cohort, by their positions in it. `losses` is exact, so it is not private."""

    members: list[int]
    updates: NDArray[np.float32]
    losses: NDArray[np.float64]
    clip_norms: list[float | None]


def train_cohort(
    task: Task,
    parameters: Parameters,
    members: Sequence[Member],
    settings: Training,
    *,
    proximal_mu: float = 0.0,
) -> Iterator[Trained]:
    """Every member starts from `parameters`, with a new optimizer, as it would alone."""
    start = task.flat(parameters)
    steps = np.array([_step_count(member, settings) for member in members], np.int64)
    # With the longest runs first, the members that are still training are always a leading part.
    for positions in _pieces(task, members, np.argsort(-steps, kind="stable")):
        cohort = _Cohort(task, [members[i] for i in positions])
        updates = cohort.train(start, steps[positions], settings, proximal_mu)
        yield Trained(positions, updates.cpu().numpy(), cohort.mean_losses(), cohort.clip_norms)


def clipped_gradients(
    task: Task, parameters: Parameters, members: Sequence[Member]
) -> Iterator[tuple[int, Clipped]]:
    """One draw's clipped sum for each member, by position. It has no noise yet."""
    values = task.flat(parameters)
    for positions in _pieces(task, members, np.arange(len(members))):
        cohort = _Cohort(task, [members[i] for i in positions])
        yield from zip(positions, cohort.clipped(values, len(positions)), strict=True)


def clipped_gradient(task: Task, parameters: Parameters, member: Member) -> Clipped:
    return next(clipped_gradients(task, parameters, [member]))[1]


def _step_count(member: Member, settings: Training) -> int:
    if member.dpsgd is not None:
        return member.dpsgd.steps
    rows = int(np.count_nonzero(member.prepared.targets))
    if rows and settings.local_steps:
        return settings.local_steps
    return (settings.local_epochs or 1) * -(-rows // chosen(settings.batch_size))


def _pieces(task: Task, members: Sequence[Member], order: Indices) -> Iterator[list[int]]:
    most = max(1, PIECE_VALUES // task.engine.size)
    for private in (False, True):
        piece: list[int] = []
        inputs = 0
        for position in order.tolist():
            if (members[position].dpsgd is not None) != private:
                continue
            size = members[position].prepared.inputs.size
            if piece and (len(piece) == most or inputs + size > PIECE_INPUTS):
                yield piece
                piece, inputs = [], 0
            piece.append(position)
            inputs += size
        if piece:
            yield piece


def _shuffled(member: Member, settings: Training) -> Iterator[Indices]:
    usable, batch_size = member.prepared.targets.nonzero()[0], chosen(settings.batch_size)
    if len(usable) <= batch_size:
        yield from itertools.repeat(usable)
    while True:
        order = usable[member.randomness.permutation(len(usable))]
        yield from np.split(order, range(batch_size, len(order), batch_size))


class _Cohort:
    """Members that all use DP-SGD, or that all do not."""

    def __init__(self, task: Task, members: Sequence[Member]) -> None:
        self.task, self.members = task, members
        self.table = Prepared.joined([member.prepared for member in members])
        self.clip_norms = [m.dpsgd.clip_norm if m.dpsgd else None for m in members]
        sizes = np.array([len(member.prepared) for member in members])
        self._owners = np.repeat(np.arange(len(members)), sizes)
        self._first_rows = np.cumsum(sizes) - sizes
        self._keys = None
        if task.dropout:
            self._keys = np.array([member.randomness.seed() for member in members], np.uint64)
        self._loss_sums, self._targets = np.zeros((2, len(members)))

    def mean_losses(self) -> NDArray[np.float64]:
        """Over all steps. NaN for a member that trained on nothing."""
        return self._loss_sums / np.where(self._targets > 0, self._targets, np.nan)

    def train(self, start: Tensor, steps: Indices, settings: Training, mu: float) -> Tensor:
        optimizer = make_optimizer(settings)
        batches = [_shuffled(member, settings) for member in self.members if not member.dpsgd]

        def mean_gradient(values: Tensor, count: int) -> tuple[Tensor, Tensor | float]:
            if not batches:
                return self._private_means(values, count)
            return self._means(values, [next(rows) for rows in batches[:count]]), 0.0

        if (steps == 1).all() and isinstance(optimizer, SGD) and not optimizer.weight_decay:
            # For a tiny client, copying a whole model would take longer than its one step.
            return mean_gradient(start, len(steps))[0].mul_(-optimizer.learning_rate)
        values = start.repeat(len(steps), 1)
        for step in range(steps[0]):
            active = values[: np.count_nonzero(steps > step)]
            # Until they have moved, all members compute with the same weights, which is quicker.
            gradient, variance = mean_gradient(active if step else start, len(active))
            if mu and step:
                gradient.add_(active - start, alpha=mu)
            optimizer.step(active, gradient, variance)
            del gradient
        return values.sub_(start)

    def _means(self, values: Tensor, batches: list[Indices]) -> Tensor:
        """The gradient of each member's mean loss over the targets in its batch."""
        rows = np.concatenate(batches)
        rows += np.repeat(self._first_rows[: len(batches)], [len(batch) for batch in batches])
        owners = self._owners[rows]
        weights = 1 / np.bincount(owners, self.table.targets[rows])[owners]
        return self._sums(values, len(batches), rows, np.arange(len(rows)), weights, None).flat

    def _private_means(self, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
        means = []
        for i, clipped in enumerate(self.clipped(values, count)):
            member = self.members[i]
            means.append(chosen(member.dpsgd).release(clipped, member.randomness))
            self.clip_norms[i] = means[-1].clip_norm
        noised = [mean.values for mean in means]
        gradient = torch.stack(noised) if count > 1 else noised[0][None]
        return gradient, gradient.new_tensor([[mean.variance] for mean in means])

    def clipped(self, values: Tensor, count: int) -> list[Clipped]:
        """A draw for each of the first `count` members. A unit counts as the mean of its rows."""
        table, drawn, first = self.table, np.zeros(self.table.unit_count, np.bool_), 0
        for member in self.members[:count]:
            units = chosen(member.dpsgd).draw(member.randomness)
            drawn[first + units[units < member.prepared.unit_count]] = True
            first += member.prepared.unit_count
        rows = np.flatnonzero(drawn[table.units] & (table.targets > 0))
        _, firsts, units = np.unique(table.units[rows], return_index=True, return_inverse=True)
        weights = 1 / (np.bincount(units)[units] * table.targets[rows])
        bounds = np.array(self.clip_norms[:count], np.float64)
        sums = self._sums(values, count, rows, units, weights, bounds)
        owners = self._owners[rows[firsts]]
        votes = within_votes(sums.norms.cpu(), torch.from_numpy(bounds[owners]))
        within = np.bincount(owners, votes.numpy(), count)
        return [Clipped(sums.flat[i], float(bounds[i]), float(within[i])) for i in range(count)]

    def _sums(
        self,
        values: Tensor,
        count: int,
        rows: Indices,
        units: Indices,
        weights: NDArray[np.float64],
        clip_norms: NDArray[np.float64] | None,
    ) -> Sums:
        task, table, owners = self.task, self.table, self._owners[rows]
        keys = None
        if self._keys is not None:
            self._keys = derived(self._keys, 0)
            keys = derived(self._keys[owners], 1 + rows - self._first_rows[owners])

        def losses(part: Indices, tape: Tape) -> Tensor:
            return task.run(table, rows[part], tape, None if keys is None else keys[part])[0]

        limits = task.budget, task.padded, task.most_rows
        work = Work(units, owners, weights, table.lengths[rows], *limits)
        work = work if clip_norms is None else work.apart(units)
        sums = task.engine.run(losses, work, count, clip_norms, values)
        loss = sums.losses.cpu().numpy()
        counted = np.ones(len(rows), np.bool_) if clip_norms is None else np.isfinite(loss)
        self._loss_sums[:count] += np.bincount(owners[counted], loss[counted], count)
        self._targets[:count] += np.bincount(owners, table.targets[rows] * counted, count)
        return sums
