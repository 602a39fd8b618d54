"""The Python interface. Heavy libraries load only once the settings have been checked."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.errors import FedprivError
from fedpriv.experiment.files import ExperimentSource, Overrides, load_experiment, run_name
from fedpriv.runs.folder import RESULT_FILE, check_unused
from fedpriv.runs.progress import Progress
from fedpriv.runs.result import Result
from fedpriv.simulations.simulator import Simulator

if TYPE_CHECKING:
    from flwr.serverapp.strategy import Strategy

    from fedpriv.flower.numpy_client import ClientFn
    from fedpriv.runs.outlook import Outlook
    from fedpriv.simulations.own_code import EvaluateFn, InitialParameters

Folder = str | os.PathLike[str]


def run(
    experiment: ExperimentSource,
    overrides: Overrides | None = None,
    *,
    out: Folder | None = None,
    strategy: "Strategy | None" = None,
    simulator: Simulator | None = None,
    quiet: bool = False,
) -> Result:
    """Simulate a recipe, an experiment file, a dict or an `Experiment`, and write its run folder.

    `overrides` maps dotted keys to values. `strategy` takes the place of `federation.strategy`.
    """
    if strategy is not None:
        from fedpriv.strategies.choosing import strategy_settings

        overrides = {**strategy_settings(strategy), **(overrides or {})}
    loaded = load_experiment(experiment, overrides)
    check_unused(out)
    from fedpriv.simulations.experiments import simulate_experiment

    with Progress(quiet=quiet) as progress, _simulator(simulator) as shared:
        name = run_name(experiment)
        result = simulate_experiment(loaded, out, name, shared, progress, strategy=strategy)
    progress.conclude(result)
    return result


def resume(
    folder: Folder,
    overrides: Overrides | None = None,
    *,
    strategy: "Strategy | None" = None,
    simulator: Simulator | None = None,
    quiet: bool = False,
) -> Result:
    """Go on with a simulation that was stopped. Only `runtime` settings may be overridden."""
    from fedpriv.runs.checkpoint import load_checkpoint
    from fedpriv.runs.freshness import refuse_changed_data

    path = Path(folder).expanduser().absolute()
    if changed := [key for key in overrides or {} if not key.startswith("runtime.")]:
        raise FedprivError(f"{changed[0]} is fixed by the run's plan. Only runtime.* can change.")
    if (path / RESULT_FILE).exists():
        finished, progress = Result.load(path), Progress(quiet=quiet)
        progress.note("This run has finished already.")
        progress.conclude(finished)
        return finished
    checkpoint = load_checkpoint(path)
    if checkpoint.names:
        raise FedprivError(f"{folder} was run with real sites. Use `fedpriv server resume`.")
    loaded = load_experiment(checkpoint.experiment, overrides)
    refuse_changed_data(checkpoint, path)
    from fedpriv.simulations.experiments import simulate_experiment

    with Progress(quiet=quiet) as progress, _simulator(simulator) as shared:
        result = simulate_experiment(
            loaded, None, "", shared, progress, strategy=strategy, resumed=path
        )
    progress.conclude(result)
    return result


def plan(
    experiment: ExperimentSource,
    overrides: Overrides | None = None,
    *,
    rows: int | Sequence[int] | None = None,
) -> "Outlook":
    """The noise, ε and prospects of a run, with no training. `rows` by client replaces the data."""
    loaded = load_experiment(experiment, overrides)
    from fedpriv.runs.outlook import outlook_for

    return outlook_for(loaded, rows)


def simulate(
    client_fn: "ClientFn",
    *,
    clients: int,
    rounds: int,
    strategy: "Strategy | None" = None,
    initial_parameters: "InitialParameters | None" = None,
    config: Mapping[str, Any] | None = None,
    evaluate_fn: "EvaluateFn | None" = None,
    dropout: float | None = None,
    workers: int | None = None,
    gpus_per_worker: float | None = None,
    ray_address: str | None = None,
    out: Folder | None = None,
    simulator: Simulator | None = None,
    quiet: bool = False,
) -> Result:
    """Simulate your own NumPyClient, which `client_fn` makes from Flower's `Context`.

    `config` goes to `fit` and `evaluate`. `evaluate_fn(round, arrays)` scores public rows at the
    server. With `strategy=DPFedAvg(...)` the run is private, and no client is asked for a score.
    The clients' states are not stored, so a run that is stopped cannot be resumed.
    """
    from fedpriv.simulations.own_code import simulate_own_code
    from fedpriv.strategies.choosing import strategy_settings
    from fedpriv.strategies.fedavg import FedAvg, own_code_plan

    if not callable(client_fn):
        raise FedprivError("client_fn must be a function from a Context to a NumPyClient.")
    strategy = strategy or FedAvg()
    settings = strategy_settings(strategy) | {
        "federation.dropout": dropout,
        "runtime.workers": workers,
        "runtime.gpus_per_worker": gpus_per_worker,
        "runtime.ray_address": ray_address,
    }
    planned = own_code_plan(settings, clients, rounds)
    check_unused(out)
    with Progress(quiet=quiet) as progress, _simulator(simulator) as shared:
        job = client_fn, planned, strategy, initial_parameters, config or {}, evaluate_fn
        try:
            result = simulate_own_code(*job, out, shared, progress)
        except KeyboardInterrupt:
            progress.note("Stopped. A run of your own clients cannot be resumed: nothing is kept.")
            raise
    progress.conclude(result)
    return result


def _simulator(given: Simulator | None) -> AbstractContextManager[Simulator]:
    return Simulator() if given is None else nullcontext(given)
