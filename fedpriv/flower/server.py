"""Run an experiment over any Grid, from its first round or from its checkpoint."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedpriv.clients.pool import rehearse
from fedpriv.clients.summaries import Summarising
from fedpriv.data.federation import FederatedData
from fedpriv.data.rows import Rows
from fedpriv.data.tokenising import stand_in_rows
from fedpriv.errors import FedprivError
from fedpriv.experiment.files import experiment_toml, without_paths
from fedpriv.experiment.settings import Experiment, chosen
from fedpriv.flower.client import use_statistics
from fedpriv.flower.recording import finish, history_entry, refuse_untrained
from fedpriv.flower.roster import Roster
from fedpriv.flower.scoring import Scorer
from fedpriv.privacy.plan import Plan, plan_with_defaults
from fedpriv.runs.checkpoint import Checkpoint, has_checkpoint, load_checkpoint
from fedpriv.runs.folder import (
    EXPERIMENT_FILE,
    MODEL_FOLDER,
    RESULT_FILE,
    claimed,
    staged,
    write_whole,
)
from fedpriv.runs.metrics import named_metrics
from fedpriv.runs.progress import Progress
from fedpriv.runs.result import Result
from fedpriv.strategies.choosing import strategy_for
from fedpriv.strategies.dispatcher import Dispatcher
from fedpriv.strategies.fedavg import FedAvg
from fedpriv.strategies.layout import named_as, to_record
from fedpriv.strategies.protocol import Job, Statistics
from fedpriv.strategies.rounds import run_rounds
from fedpriv.training.task import Task
from fedpriv.training.tasks import load_task


@dataclass(frozen=True)
class Setup:
    """An experiment that has passed every check that needs no private row."""

    plan: Plan
    roster: Roster
    task: Task
    strategy: Strategy
    rows: Rows
    """All the rows that this process holds: in a deployment, only the public ones."""
    data: FederatedData
    given: Sequence[str]


def set_up(
    experiment: Experiment, roster: Roster, data: FederatedData, strategy: Strategy | None = None
) -> Setup:
    """Work out the plan, load the model, and rehearse. Nothing is written or sent yet."""
    plan = plan_with_defaults(experiment, roster.facts)
    model, labels, complete = plan.experiment.model, roster.facts.labels, plan.experiment
    strategy = strategy or strategy_for(complete.federation)
    if not (complete.federation.is_custom or (isinstance(strategy, FedAvg) and strategy.streams)):
        raise FedprivError(
            f"The plan is for built-in {complete.federation.strategy}, so no ε could be claimed "
            f"with {type(strategy).__name__}. Leave out either the strategy or its setting."
        )
    named_metrics(tuple(complete.evaluation.metrics or ()), len(labels), model.task)
    rows = data.tokenised(chosen(model.name), complete.data.max_length)
    task = load_task(model, labels, seed=complete.seed, runtime=complete.runtime)
    if complete.privacy.is_private:
        rehearse(task, plan, stand_in_rows(chosen(model.name), labels))
    return Setup(plan, roster, task, strategy, rows, data, list(experiment.settings()))


def serve(setup: Setup, grid: Grid, folder: Path, progress: Progress) -> Result:
    """Train, score and export. If `folder` has a checkpoint, go on from there."""
    with claimed(folder):
        if (folder / RESULT_FILE).exists():
            raise FedprivError(f"The run in {folder} has finished, and is never overwritten.")
        return _Run(setup, grid, folder, progress).complete()


class _Run:
    """Each release is in the checkpoint before it is shown, so one that is redone never left."""

    def __init__(self, setup: Setup, grid: Grid, folder: Path, progress: Progress) -> None:
        self.setup, self.grid, self.folder, self.progress = setup, grid, folder, progress
        plan, roster, public = setup.plan, setup.roster, setup.data.public_test
        self.state = state = self._resumed() if has_checkpoint(folder) else self._begun()
        write_whole(folder / EXPERIMENT_FILE, experiment_toml(state.experiment))
        shared = without_paths(plan.experiment)
        self.dispatcher = Dispatcher(
            plan,
            roster.nodes,
            Job(run=state.run, experiment=shared, facts=plan.facts, names=state.names),
            timeout=plan.experiment.runtime.round_timeout or 3600.0,
            statistics=Statistics(**state.statistics) if state.statistics else None,
            clip_norm=state.clip_norm,
        )
        self.own = None if plan.experiment.federation.is_custom else cast(FedAvg, setup.strategy)
        if self.own is not None:
            self.own.begin(self.dispatcher, state.strategy)
        public_rows = None if public is None else setup.rows.take(public)
        self.scorer = Scorer(setup.task, public_rows, self.dispatcher, grid)

    def complete(self) -> Result:
        plan, state = self.setup.plan, self.state
        if plan.has_statistics:
            self._use_statistics()
        self._train()
        refuse_untrained(state.history)
        self.progress.status("Scoring and saving the model")
        if state.scores is None:
            scores = self.scorer.score(to_record(state.arrays), plan.rounds)
            state.scores = scores.to_json() if scores else {}
            state.history[-1] |= scores.metrics if scores else {}
            state.save(self.folder)
        with staged(self.folder / MODEL_FOLDER) as draft:
            draft.mkdir()
            self.setup.task.export(state.arrays, draft)
        details = self.setup.data.details() | ({"scores": state.scores} if state.scores else {})
        metrics = state.scores.get("metrics", {})
        return finish(self.folder, plan, state.history, metrics, details=details, given=state.given)

    def _begun(self) -> Checkpoint:
        setup = self.setup
        state = Checkpoint(
            run=secrets.token_hex(16),
            experiment=setup.plan.experiment,
            facts=setup.plan.facts,
            names=list(setup.roster.names),
            arrays=setup.task.initial_parameters(),
            given=list(setup.given),
            file_times=setup.data.file_times,
        )
        state.save(self.folder)
        return state

    def _resumed(self) -> Checkpoint:
        state, plan = load_checkpoint(self.folder), self.setup.plan
        if (state.facts, state.names) != (plan.facts, list(self.setup.roster.names)):
            raise FedprivError(
                f"The clients, their row counts or their classes have changed since the run in "
                f"{self.folder} began, so its plan no longer holds. Restore them, or start anew."
            )
        if without_paths(state.experiment) != without_paths(plan.experiment):
            raise FedprivError(f"{self.folder} holds a run of another experiment.")
        if plan.experiment.federation.is_custom and 0 < state.round < plan.rounds:
            self.progress.note("The strategy starts afresh: only fedpriv's own save their state.")
        return state

    def _use_statistics(self) -> None:
        state, dispatcher, task = self.state, self.dispatcher, cast(Summarising, self.setup.task)
        if state.statistics is None:
            self.progress.status("The clients are reading their rows")
            dispatcher.gather_statistics(self.grid, to_record(state.arrays), task.statistics_size)
            if dispatcher.statistics is None:
                self.progress.note("A client dropped out, so the features are not centred.")
            state.statistics = dispatcher.statistics.model_dump() if dispatcher.statistics else {}
            state.save(self.folder)
        use_statistics(self.setup.task, dispatcher.statistics)

    def _train(self) -> None:
        plan, state, dispatcher = self.setup.plan, self.state, self.dispatcher
        self.progress.status("Training")
        numbers = range(state.round + 1, plan.rounds + 1)
        start = to_record(state.arrays)
        for done in run_rounds(self.setup.strategy, self.grid, start, numbers, dispatcher):
            entry = history_entry(done, dispatcher, self.progress)
            state.arrays = named_as(state.arrays, done.arrays)
            if self.scorer.is_due(done.number):
                scores = self.scorer.score(to_record(state.arrays), done.number)
                entry |= scores.metrics if scores else {}
            state.round, state.clip_norm = done.number, dispatcher.clip_norm
            state.strategy = self.own.state() if self.own else {}
            state.history.append(entry)
            self._average(done.number)
            state.save(self.folder)
            self._show(entry, done.number)

    def _show(self, entry: dict[str, Any], number: int) -> None:
        """Rounds of the head alone are counted apart: their pace says nothing of the others'."""
        plan = self.setup.plan
        head_rounds = plan.experiment.training.head_rounds or 0
        if number > head_rounds:
            self.progress.round(entry, plan.rounds)
        else:
            self.progress.round(entry, head_rounds, "head round")
        if number == head_rounds:
            self.progress.status("Training the adapter too")

    def _average(self, number: int) -> None:
        plan, state = self.setup.plan, self.state
        count = round((plan.experiment.training.average_last or 0) * plan.rounds)
        if count > 1 and number > plan.rounds - count:
            share: dict[str, Any] = {name: array / count for name, array in state.arrays.items()}
            state.average = {
                name: state.average.get(name, 0) + part for name, part in share.items()
            }
            if number == plan.rounds:
                state.arrays, state.average = state.average, {}
