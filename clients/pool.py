"""The clients that one process serves, all through one model."""

from collections.abc import Sequence

import numpy as np

from fedpriv.clients.huggingface import DPSGDClient, HuggingFaceClient
from fedpriv.data.rows import Indices, Rows
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import chosen
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.plan import Plan
from fedpriv.privacy.randomness import Randomness
from fedpriv.training.batches import Prepared
from fedpriv.training.loop import Member, train_cohort
from fedpriv.training.task import Task


class ClientPool:
    """Client `i` holds the `rows` at `train[i]` and `test[i]`. Only their features are kept."""

    def __init__(
        self, task: Task, rows: Rows, train: Sequence[Indices], test: Sequence[Indices]
    ) -> None:
        self.task, self._rows, self._train, self._test = task, rows, train, test
        self._prepared: dict[int, tuple[Prepared, Prepared]] = {}
        self._nothing: Prepared | None = None

    def clients(self, plan: Plan, numbers: Sequence[int]) -> list[HuggingFaceClient]:
        self._prepare([number for number in numbers if number not in self._prepared])
        kind = DPSGDClient if plan.experiment.privacy.uses_dpsgd else HuggingFaceClient
        return [kind(self.task, plan, *self._prepared[number], number) for number in numbers]

    def _prepare(self, numbers: list[int]) -> None:
        if not numbers:
            return
        if self._nothing is None:
            self._nothing = self.task.prepare(self._rows.take(np.zeros(0, np.int64)))
        scorers = [number for number in numbers if len(self._test[number])]
        wanted = [*(self._train[n] for n in numbers), *(self._test[n] for n in scorers)]
        prepared = self.task.prepare_all([self._rows.take(indices) for indices in wanted])
        tests = dict(zip(scorers, prepared[len(numbers) :], strict=True))
        for number, train in zip(numbers, prepared, strict=False):
            self._prepared[number] = train, tests.get(number, self._nothing)


def rehearse(task: Task, plan: Plan, stand_in: Rows) -> None:
    """Train one step on public rows. On private ones a fault would pass as a blank, unexplained."""
    dpsgd = None
    if plan.experiment.privacy.uses_dpsgd:
        dpsgd = DPSGD(Mechanism(1.0, stand_in.unit_count), chosen(plan.bound()))
    member = Member(task.prepare(stand_in), Randomness.seeded("rehearsal"), dpsgd)
    one_step = plan.experiment.training.model_copy(update={"local_steps": 1, "local_epochs": None})
    for trained in train_cohort(task, task.initial_parameters(), [member], one_step):
        if not (np.isfinite(trained.updates).all() and np.isfinite(trained.losses).all()):
            raise FedprivError("On made-up rows, one step of training gives no finite update.")
