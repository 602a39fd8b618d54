"""A grid of runs that share workers and features. Run again, it does only what is left."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedpriv.api import resume
from fedpriv.errors import FedprivError
from fedpriv.experiment.defaults import DEFAULT_EPSILON
from fedpriv.experiment.files import (
    ExperimentSource,
    Overrides,
    load_experiment,
    parse_overrides,
    plain,
    run_name,
)
from fedpriv.experiment.settings import Experiment
from fedpriv.privacy.statement import shown_epsilon
from fedpriv.runs.checkpoint import has_checkpoint, load_checkpoint
from fedpriv.runs.comparison import Comparison
from fedpriv.runs.folder import RESULT_FILE, check_writable
from fedpriv.runs.freshness import refuse_changed_data
from fedpriv.runs.metrics import ALWAYS_GIVEN
from fedpriv.runs.pages import setting
from fedpriv.runs.progress import Progress
from fedpriv.runs.result import Result
from fedpriv.simulations.simulator import Simulator

PAGE = "comparison.html"
MAX_RUNS = 1000


def sweep(
    experiment: ExperimentSource,
    vary: Mapping[str, Sequence[Any]],
    overrides: Overrides | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    metric: str | None = None,
    quiet: bool = False,
) -> Comparison:
    """Run every combination of the values in `vary`, and write their comparison into `out`."""
    points = _points(experiment, {key: plain(vary[key]) for key in vary}, overrides or {})
    folder = Path(out or Path("runs", f"sweep-{run_name(experiment)}")).expanduser()
    check_writable(folder)
    _check_metric(metric, [planned for planned, _ in points.values()])
    results = []
    with _ProgressOfMany(quiet=quiet) as progress, Simulator() as simulator:
        if cost := _cost([planned for planned, _ in points.values()]):
            progress.note(cost)
        for number, (digest, (planned, varied)) in enumerate(points.items(), 1):
            title = ", ".join(f"{key} = {setting(value)}" for key, value in varied.items())
            path = next(folder.glob(f"*_{digest}"), folder / f"{_file_name(varied)}_{digest}")
            if has_checkpoint(path):
                refuse_changed_data(load_checkpoint(path), path)
            done = (path / RESULT_FILE).exists()
            progress.note(f"Run {number}/{len(points)}: {title}{' (done already)' * done}")
            if done:
                results.append(Result.load(path))
            elif has_checkpoint(path):
                # Starting over would spend the budget of its finished rounds a second time.
                runtime = {k: v for k, v in planned.settings().items() if k.startswith("runtime.")}
                results.append(resume(path, runtime, simulator=simulator, quiet=True))
            else:
                from fedpriv.simulations.experiments import simulate_experiment

                results.append(simulate_experiment(planned, path, "", simulator, progress))
    comparison = Comparison(results, metric)
    comparison.save(folder / PAGE)
    return comparison


def parse_grid(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Read KEY=A,B,C. Each value is TOML, or else text."""
    grid: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not (key and text) or key in grid:
            raise FedprivError(f"--vary {assignment}: give each key once, as in seed=0,1,2.")
        values = parse_overrides([f"{key}=[{text}]"])[key]
        if not isinstance(values, list):
            values = [parse_overrides([f"{key}={part}"])[key] for part in text.split(",")]
        grid[key] = values
    return grid


class _ProgressOfMany(Progress):
    """Says what it has to say about the data once, and not in every run."""

    def __init__(self, *, quiet: bool) -> None:
        super().__init__(quiet=quiet)
        self._said: set[str] = set()

    def note(self, text: str) -> None:
        if text not in self._said or text.startswith("round "):
            self._said.add(text)
            super().note(text)


def _points(
    source: ExperimentSource, vary: Mapping[str, Sequence[Any]], fixed: Overrides
) -> dict[str, tuple[Experiment, dict[str, Any]]]:
    """Each different experiment, checked before any runs, by a digest of its settings."""
    for key, values in vary.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise FedprivError(f"Give {key} a list of values to try.")
        if key in fixed or key.startswith("runtime."):
            raise FedprivError(f"{key} cannot vary: it is set for all runs, or changes only speed.")
    if (count := math.prod(map(len, vary.values()))) > MAX_RUNS:
        raise FedprivError(f"That is {count:,} runs, and the limit is {MAX_RUNS:,}.")
    points = {}
    idle_everywhere = {*fixed, *vary}
    for combination in itertools.product(*vary.values()):
        wanted = {**fixed, **dict(zip(vary, combination, strict=True))}
        experiment = _without_idle(source, wanted)
        idle_everywhere -= wanted.keys()
        settings = {k: v for k, v in experiment.settings().items() if not k.startswith("runtime.")}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        points[digest] = experiment, {key: wanted[key] for key in vary if key in wanted}
    if idle_everywhere:
        raise FedprivError(f"{min(idle_everywhere)} would have no effect in any run. Remove it.")
    return points


def _without_idle(source: ExperimentSource, wanted: dict[str, Any]) -> Experiment:
    """Drop from `wanted` what this point does not use, such as ε where there is no privacy."""
    while True:
        try:
            return load_experiment(source, wanted)
        except FedprivError as error:
            if not (idle := [key for key in wanted if f"{key} would have no effect" in str(error)]):
                raise
            del wanted[idle[0]]


def _check_metric(metric: str | None, experiments: Sequence[Experiment]) -> None:
    known = dict.fromkeys(name for each in experiments for name in ALWAYS_GIVEN[each.model.task])
    # What a further metric calls its values shows only once it has run.
    if metric and metric not in known and not any(e.evaluation.metrics for e in experiments):
        raise FedprivError(
            f"These runs will have no {metric!r}. Choose from {', '.join(known)}, or add it to "
            "evaluation.metrics."
        )


def _cost(experiments: Sequence[Experiment]) -> str:
    real = [experiment.privacy for experiment in experiments if not experiment.data.is_study]
    if len(real) < 2 or not any(privacy.is_private for privacy in real):
        return ""
    total = ""
    if all(p.unit == real[0].unit and p.noise_multiplier is None for p in real):
        total = f" to ε = {shown_epsilon(sum(p.epsilon or DEFAULT_EPSILON for p in real))}"
    return f"The costs of {len(real)} runs on the same private rows add up{total}."


def _file_name(varied: Mapping[str, Any]) -> str:
    parts = (f"{key.rpartition('.')[2]}-{setting(v).split('/')[-1]}" for key, v in varied.items())
    return re.sub(r"[^\w.-]+", "-", "_".join(parts), flags=re.ASCII)[:80] or "run"
