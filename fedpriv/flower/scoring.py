"""Scores of the global model: exact on public rows at the server, or from the clients' rows."""

from functools import cached_property

from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from fedpriv.data.rows import Rows
from fedpriv.runs.scores import Scores, public_scores, scores_from, sums_size
from fedpriv.strategies.dispatcher import Dispatcher
from fedpriv.strategies.layout import to_arrays
from fedpriv.training.batches import Prepared
from fedpriv.training.task import Task

SCORED_ROUNDS = 10  # By default, for a model that has to read every test text again each time.


class Scorer:
    def __init__(self, task: Task, public_rows: Rows | None, dispatcher: Dispatcher, grid: Grid):
        self._task, self._rows, self._dispatcher, self._grid = task, public_rows, dispatcher, grid

    def is_due(self, round_number: int) -> bool:
        """Whether to score a round before the last. Noised scores come only at the end."""
        plan = self._dispatcher.plan
        experiment = plan.experiment
        cheap = experiment.model.tune == "head" and experiment.scored_at_server
        every = experiment.evaluation.every or (1 if cheap else -(-plan.rounds // SCORED_ROUNDS))
        exact = experiment.scored_at_server or plan.shows_exact_values
        return exact and round_number % every == 0 and round_number < plan.rounds

    def score(self, arrays: ArrayRecord, round_number: int) -> Scores | None:
        dispatcher, plan = self._dispatcher, self._dispatcher.plan
        labels, kind = plan.facts.labels, plan.experiment.model.task
        if plan.experiment.scored_at_server and self._rows is not None:
            predicted = self._task.predict(to_arrays(arrays), self._public)
            rows = predicted.probabilities, predicted.loss, predicted.targets, self._public.labels
            return public_scores(
                *rows, labels, kind, tuple(plan.experiment.evaluation.metrics or ())
            )
        if not plan.facts.test_units:
            return None
        size = sums_size(len(labels))
        attempt = dispatcher.attempt(self._grid, "scores", round_number, arrays, size=size)
        released = dispatcher.run(self._grid, attempt)
        if released is None:
            return None
        sums, noise_std = released.mean * released.weight, released.variance**0.5 * released.weight
        return scores_from(sums, labels, kind, noise_std, released.weight)

    @cached_property
    def _public(self) -> Prepared:
        assert self._rows is not None
        return self._task.prepare(self._rows)
