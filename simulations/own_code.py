"""Simulate the user's own NumPyClient."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray
from safetensors.numpy import save

from fedpriv.errors import FedprivError
from fedpriv.experiment.files import experiment_toml
from fedpriv.flower.numpy_client import ClientFn, make_client
from fedpriv.flower.recording import finish, history_entry, refuse_untrained
from fedpriv.privacy.plan import Plan
from fedpriv.runs.folder import EXPERIMENT_FILE, MODEL_FOLDER, claimed, create_folder, write_whole
from fedpriv.runs.progress import Progress
from fedpriv.runs.result import PARAMETERS_FILE, Result
from fedpriv.simulations.grid import SimulatedGrid
from fedpriv.simulations.hosts import FIRST_NODE, OwnCodeHost
from fedpriv.simulations.simulator import Simulator
from fedpriv.strategies.dispatcher import Dispatcher
from fedpriv.strategies.fedavg import FedAvg
from fedpriv.strategies.layout import Arrays, to_arrays, to_record
from fedpriv.strategies.rounds import run_rounds

InitialParameters = Sequence[NDArray[Any]] | Mapping[str, NDArray[Any]] | ArrayRecord
EvaluateFn = Callable[[int, list[NDArray[Any]]], Mapping[str, float]]


def simulate_own_code(
    client_fn: ClientFn,
    plan: Plan,
    strategy: Strategy,
    initial: InitialParameters | None,
    config: Mapping[str, Any],
    evaluate_fn: EvaluateFn | None,
    out: str | os.PathLike[str] | None,
    simulator: Simulator,
    progress: Progress,
) -> Result:
    clients = plan.facts.clients
    arrays = to_record(_first_arrays(client_fn, plan, initial))
    progress.status("Starting the clients")
    workers = simulator.workers(plan.experiment.runtime, plan.clients_per_round, show_output=True)
    host = OwnCodeHost(client_fn, clients, plan.experiment)
    grid = SimulatedGrid(workers, host, [1.0] * clients)
    dispatcher = Dispatcher(plan, grid.nodes, timeout=None)
    if isinstance(strategy, FedAvg) and strategy.streams:
        strategy.begin(dispatcher)
    history, metrics = [], {}
    numbers, configs = range(1, plan.rounds + 1), (ConfigRecord({**config}) for _ in range(2))
    for done in run_rounds(strategy, grid, arrays, numbers, dispatcher, *configs):
        arrays, entry = done.arrays, history_entry(done, dispatcher, progress)
        scores: dict[str, Any] = dict(done.evaluate_metrics or {})
        if evaluate_fn is not None:
            own = evaluate_fn(done.number, arrays.to_numpy_ndarrays())
            if not isinstance(own, Mapping):
                raise FedprivError('evaluate_fn must return named scores, such as {"loss": 0.3}.')
            scores |= own
        metrics = {k: float(v) for k, v in scores.items() if np.ndim(v) == 0 and np.isfinite(v)}
        history.append(metrics | entry)
        progress.round(history[-1], plan.rounds)
    refuse_untrained(history)
    folder = create_folder(out, "own-clients")
    with claimed(folder):
        write_whole(folder / EXPERIMENT_FILE, experiment_toml(plan.experiment))
        (folder / MODEL_FOLDER).mkdir()
        final = to_arrays(arrays)
        order = {"order": "\n".join(final)}
        write_whole(folder / MODEL_FOLDER / PARAMETERS_FILE, save(final, order))
        return finish(folder, plan, history, metrics, own_code=True)


def _first_arrays(client_fn: ClientFn, plan: Plan, initial: InitialParameters | None) -> Arrays:
    if initial is None and plan.experiment.privacy.is_private:
        raise FedprivError("Pass initial_parameters: a client's own could depend on its data.")
    if initial is None:
        place = {"partition-id": 0, "num-partitions": plan.facts.clients}
        context = Context(1, FIRST_NODE, {**place}, RecordDict(), {})
        initial = make_client(client_fn, context).get_parameters({})
    if isinstance(initial, ArrayRecord):
        initial = to_arrays(initial)
    named = initial if isinstance(initial, Mapping) else dict(enumerate(initial))
    arrays = {str(name): np.asarray(array) for name, array in named.items()}
    if not any(array.dtype.kind == "f" and array.size for array in arrays.values()):
        raise FedprivError("initial_parameters must hold at least one floating-point array.")
    return arrays
