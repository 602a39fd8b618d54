"""Simulate an experiment: read and partition its data, and serve it over the simulated Grid."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedpriv.data.federation import FederatedData, load_federation
from fedpriv.data.rows import Rows
from fedpriv.experiment.model_size import estimate_size, find_config
from fedpriv.experiment.settings import Experiment, chosen
from fedpriv.privacy.plan import Plan, plan_with_defaults
from fedpriv.runs.folder import create_folder, resumable
from fedpriv.runs.outlook import outlook_of
from fedpriv.runs.progress import Progress
from fedpriv.runs.result import Result
from fedpriv.simulations.simulator import Simulator
from fedpriv.simulations.workers import InProcess, LateWorkers, Workers

if TYPE_CHECKING:
    from flwr.serverapp.strategy import Strategy

WORKER_MODULES = ("fedpriv.simulations.experiment_host", "transformers.modeling_utils")
MODEL_FILE_TYPES = (".json", ".txt", ".model", ".safetensors", ".jinja")
LIGHT_ROUND_OPERATIONS = 1e12  # A few seconds on two cores.
LIGHT_FEATURE_OPERATIONS, LIGHT_HEAD_REPLIES = 2e13, 50_000  # Each under a minute on two cores.
CHARACTERS_PER_TOKEN = 4
TOKENS_OF_OVERHEAD = 8  # What a client costs beyond its tokens.


def simulate_experiment(
    experiment: Experiment,
    out: str | os.PathLike[str] | None,
    name: str,
    simulator: Simulator,
    progress: Progress,
    *,
    strategy: "Strategy | None" = None,
    resumed: Path | None = None,
) -> Result:
    progress.status("Reading the data")
    data = load_federation(experiment)
    for note in (told := list(data.notes)):
        progress.note(note)
    facts = data.facts
    plan = plan_with_defaults(experiment, facts)
    find_config(chosen(plan.experiment.model.name))
    if (outlook := outlook_of(plan)).verdict == "hopeless":
        progress.note(
            f"The noise will drown the data. What would help: {'; '.join(outlook.advice)}."
        )
    progress.status("Loading the model")
    workers = _start_workers(plan, data, simulator)

    # Imported only now: a fault in the data shows sooner, and the workers start meanwhile.
    from fedpriv.flower.roster import Roster
    from fedpriv.flower.server import serve, set_up
    from fedpriv.simulations.experiment_host import ExperimentHost
    from fedpriv.simulations.grid import SimulatedGrid
    from fedpriv.simulations.hosts import FIRST_NODE

    roster = Roster(range(FIRST_NODE, FIRST_NODE + facts.clients), facts)
    setup = set_up(experiment, roster, data, strategy)
    for note in data.notes[len(told) :]:
        progress.note(note)
    complete = plan.experiment
    host = ExperimentHost(complete, data.labels, setup.rows, data.train, data.test)
    host.task = setup.task
    if complete.runtime.ray_address is not None:
        host.model_files = _files_of(Path(chosen(complete.model.name)))
    sticky = complete.model.has_head
    grid = SimulatedGrid(workers, host, _costs(data, setup.rows), sticky=sticky)
    folder = resumed or create_folder(out, name)
    with resumable(folder, "fedpriv resume", progress.note):
        return serve(setup, grid, folder, progress)


def _start_workers(plan: Plan, data: FederatedData, simulator: Simulator) -> Workers:
    runtime, model = plan.experiment.runtime, plan.experiment.model
    size = estimate_size(model, len(plan.facts.labels))
    # The weights and a packed copy; for what is trained, gradients, moments and sums as well.
    model_bytes = 8 * size.parameters + 48 * size.trainable if size else 0
    start = partial(
        simulator.workers,
        runtime,
        plan.clients_per_round,
        model_bytes=model_bytes,
        modules=WORKER_MODULES,
    )
    left_to_us = runtime.workers is None and not (runtime.ray_address or runtime.gpus_per_worker)
    if not (left_to_us and size):
        return start()
    if model.has_head:
        # It cannot move later, since its features stay where they were computed.
        forward = _tokens(plan, data) * size.work_per_token / 2
        if model.tune == "head+lora":
            rounds = plan.rounds - (plan.experiment.training.head_rounds or 0)
            forward += rounds * _round_tokens(plan, data) * size.work_per_token
        replies = plan.clients_per_round * plan.rounds
        light = forward < LIGHT_FEATURE_OPERATIONS and replies < LIGHT_HEAD_REPLIES
        return InProcess() if light else start()
    light = _round_tokens(plan, data) * size.work_per_token < LIGHT_ROUND_OPERATIONS
    return LateWorkers(start, plan.rounds) if light else start()


def _tokens(plan: Plan, data: FederatedData) -> float:
    """Roughly, before any text is tokenised."""
    most = plan.experiment.data.max_length
    return sum(min(len(text) / CHARACTERS_PER_TOKEN, most) for text in data.texts)


def _round_tokens(plan: Plan, data: FederatedData) -> float:
    training, tokens = plan.experiment.training, _tokens(plan, data)
    batch_share = (training.batch_size or 0) * len(data.train) / len(data.texts)
    passes = training.local_epochs or chosen(training.local_steps) * min(
        training.sample_rate or batch_share, 1
    )
    return tokens * passes * plan.clients_per_round / len(data.train)


def _costs(data: FederatedData, rows: Rows) -> list[float]:
    lengths = rows.lengths
    return [float(lengths[indices].sum()) + TOKENS_OF_OVERHEAD for indices in data.train]


def _files_of(folder: Path) -> dict[str, bytes]:
    """Empty for a Hub id, which each machine loads by name."""
    files = (path for path in folder.rglob("*") if path.suffix in MODEL_FILE_TYPES)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
