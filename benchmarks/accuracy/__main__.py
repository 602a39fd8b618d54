"""Accuracy under the defaults: `python -m benchmarks.accuracy PART... [--out DIR]`.

The data comes from $FEDPRIV_DATA. Scores are kept in DIR, so a stopped part goes on from there.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import fedpriv
from benchmarks.accuracy.cases import (
    ADAPTER,
    ALL_ROWS,
    ELSEWHERE,
    MAIN,
    RARE_CLASS,
    SHAKESPEARE,
    Case,
)
from fedpriv.data.federation import load_federation
from fedpriv.experiment.files import experiment_from, load_experiment
from fedpriv.privacy.plan import plan_with_defaults
from fedpriv.training.tasks import load_task

SEEDS = range(3)
CURVE = (0.25, 0.5, 1.0, 3.0, 8.0)
RECIPES = ("ag-news", "imdb", "ag-news-dp-fedavg", "ag-news-lora")
NO_PRIVACY = {"privacy.unit": "none"}
SCORED_ONCE = {"evaluation.every": 1000}


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, folder / "scores.json"
        folder.mkdir(parents=True, exist_ok=True)
        self.known = json.loads(self.file.read_text()) if self.file.exists() else {}

    def once(self, key: object, work: Callable[[], Any]) -> Any:
        name = json.dumps(key, sort_keys=True)
        if name not in self.known:
            self.known[name] = work()
            self.file.write_text(json.dumps(self.known))
        return self.known[name]

    def run(self, settings: dict[str, Any]) -> dict[str, Any]:
        def work() -> dict[str, Any]:
            with tempfile.TemporaryDirectory() as folder:
                result = fedpriv.run(experiment_from(settings), out=Path(folder, "run"), quiet=True)
            return result.metrics | {"rate": result.settings["training.learning_rate"]}

        return dict(self.once(settings, work))

    def mean(
        self, case: Case, more: dict[str, Any], metric: str = "accuracy", seeds: range = SEEDS
    ) -> float:
        settings = case.settings(self.folder) | more
        return float(np.mean([self.run(settings | {"seed": seed})[metric] for seed in seeds]))


def budget(epsilon: float, trust: str = "local") -> dict[str, Any]:
    return {"privacy.epsilon": epsilon, "privacy.delta": 1e-5, "privacy.trust": trust}


def show(cells: Iterable[object]) -> None:
    texts = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def main_table(bench: Bench) -> None:
    show(["Data, frozen model", "ε = 1", "ε = 3", "No privacy"])
    for name, case in MAIN.items():
        show([name, *(bench.mean(case, more) for more in (budget(1.0), budget(3.0), NO_PRIVACY))])


def opacus(bench: Bench) -> None:
    from benchmarks.accuracy.opacus_fedavg import Rival

    def tuned(rival: Callable[[], Rival], epsilon: float) -> float:
        return rival().tuned(epsilon, SEEDS)

    show(["Tuned FedAvg + Opacus", "ε = 1", "ε = 3"])
    for name, case in MAIN.items():
        rival = cache(partial(Rival, case.settings(bench.folder)))
        show([name, *(bench.once([name, e], partial(tuned, rival, e)) for e in (1.0, 3.0))])


def elsewhere(bench: Bench) -> None:
    show(["At ε = 3", "Defaults", "A third of the rate", "Three times the rate", "No privacy"])
    for name, case in ELSEWHERE.items():
        rate = bench.mean(case, budget(3.0), "rate")
        others = [budget(3.0) | {"training.learning_rate": rate * k} for k in (1 / 3, 3)]
        show([name, *(bench.mean(case, more) for more in (budget(3.0), *others, NO_PRIVACY))])


def rare_class(bench: Bench) -> None:
    without = {"privacy.statistics_share": 0.0}
    columns = (budget(1.0), budget(1.0) | without, budget(3.0), budget(3.0) | without, NO_PRIVACY)
    show(["Macro-F1", "ε = 1", "without statistics", "ε = 3", "without statistics", "No privacy"])
    for name, case in RARE_CLASS.items():
        show([name, *(bench.mean(case, more, "macro_f1") for more in columns)])


def all_rows(bench: Bench) -> None:
    from benchmarks.accuracy.best_head import best_head

    show(["All AG News rows", "Accuracy"])
    central = budget(8.0, "central")
    runs = {
        "The defaults, ε = 8": central | SCORED_ONCE,
        "Head, ε = 8": central | {"model.tune": "head"},
        "Head, no privacy": NO_PRIVACY,
    }
    for name, more in runs.items():
        show([name, bench.mean(ALL_ROWS, more, seeds=SEEDS[:1])])
    settings = ALL_ROWS.settings(bench.folder)
    show(["Best head, no privacy", bench.once("best head", partial(best_head, settings))])


def adapter(bench: Bench) -> None:
    tunes, central = ("head", "head+lora"), budget(8.0, "central") | SCORED_ONCE
    show(["All rows, ε = 8", *tunes])
    for name, case in ADAPTER.items():
        runs = (central | {"model.tune": tune} for tune in tunes)
        show([name, *(bench.mean(case, more, seeds=SEEDS[:1]) for more in runs)])


def recipe(name: str, bench: Bench) -> None:
    settings = load_experiment(name, {"runtime.workers": 0}).settings()
    show([name, bench.run(settings)["accuracy"]])


def shakespeare(bench: Bench) -> None:
    settings = SHAKESPEARE | {"data.source": str(Path(os.environ["FEDPRIV_DATA"], "shakespeare"))}
    data = load_federation(experiment_from(settings))
    model = plan_with_defaults(experiment_from(settings), data.facts).experiment.model
    rows = data.tokenised(model.name, settings["data.max_length"]).take(data.public_test)
    task = load_task(model, (), seed=0)
    untrained = task.predict(task.initial_parameters(), task.prepare(rows))
    show(["Perplexity before", float(np.exp(untrained.loss.sum() / untrained.targets.sum()))])
    show(["Perplexity after", bench.run(settings)["perplexity"]])


def plot(bench: Bench) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    names = ("AG News, e5-small-v2", "IMDB, e5-small-v2")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), names, strict=True):
        case = MAIN[name]
        axes.axhline(bench.mean(case, NO_PRIVACY), color="grey", linestyle=":", label="no privacy")
        for trust, style in (("central", "s--"), ("local", "o-")):
            scores = [bench.mean(case, budget(epsilon, trust)) for epsilon in CURVE]
            axes.plot(CURVE, scores, style, label=f"{trust} trust")
            show([name, trust, *scores])
        axes.set(title=name, xscale="log", xlabel="ε")
        axes.set_xticks(CURVE, [f"{epsilon:g}" for epsilon in CURVE])
        axes.minorticks_off()
    figure.axes[0].set(ylabel="Accuracy")
    figure.axes[0].legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(bench.folder / "accuracy.svg", metadata={"Date": None})


PARTS = {
    "table": main_table,
    "opacus": opacus,
    "elsewhere": elsewhere,
    "rare-class": rare_class,
    "all-rows": all_rows,
    "adapter": adapter,
    "shakespeare": shakespeare,
    "plot": plot,
} | {name: partial(recipe, name) for name in RECIPES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    arguments = parser.parse_args()
    bench = Bench(arguments.out.absolute())
    for part in arguments.parts:
        PARTS[part](bench)


if __name__ == "__main__":
    main()
