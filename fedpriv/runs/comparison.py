"""Several runs side by side: score against ε, with seeds grouped."""

import base64
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.data.writing import Cell, table_bytes
from fedpriv.errors import FedprivError
from fedpriv.privacy.statement import shown_epsilon
from fedpriv.runs.folder import RESULT_FILE, write_whole
from fedpriv.runs.pages import PAGE_MARK, refuse_to_replace, render, setting, title_of
from fedpriv.runs.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedpriv.runs.charts import Chart

_MAIN_METRICS = ("accuracy", "auc", "perplexity", "loss")
_BUDGET = ("privacy.epsilon", "privacy.noise_multiplier")
_NAMED_ALREADY = ("privacy.unit", "privacy.trust", "data.public")


@dataclass(frozen=True)
class Group:
    """Runs that differ in nothing but the seed."""

    curve: str
    results: tuple[Result, ...]

    @property
    def epsilon(self) -> float | None:
        spent = (result.privacy.get("epsilon") for result in self.results)
        return max((epsilon for epsilon in spent if epsilon is not None), default=None)

    def score(self, metric: str) -> tuple[float | None, float | None]:
        """The mean, and the standard deviation where there are several runs."""
        values = [float(r.metrics[metric]) for r in self.results if metric in r.metrics]
        mean = statistics.fmean(values) if values else None
        return mean, statistics.stdev(values) if len(values) > 1 else None

    def noised_interval(self, metric: str) -> tuple[float, float] | None:
        """A lone run has no spread to show how far noise may have moved its score."""
        scores = self.results[0].details.get("scores", {})
        if len(self.results) > 1 or not scores.get("noised") or metric not in scores["intervals"]:
            return None
        low, high = scores["intervals"][metric]
        return low, high

    def setting(self, key: str) -> str:
        return " / ".join(_values(self.results, key))


class Comparison:
    """It shows itself in a notebook. `.plot()` draws it, and `.save()` writes a page and a CSV."""

    def __init__(self, runs: Iterable[str | os.PathLike[str]], metric: str | None = None) -> None:
        """`runs` are results, run folders, or folders of those."""
        results = find_results(runs)
        self.results = list({result.folder.resolve(): result for result in results}.values())
        self.metrics = list(dict.fromkeys(key for r in self.results for key in r.metrics))
        self.metric = metric or next(
            (key for key in (*_MAIN_METRICS, *self.metrics) if key in self.metrics), "accuracy"
        )
        if self.metric not in self.metrics:
            known = ", ".join(self.metrics) or "no scores"
            raise FedprivError(f"These runs have no {self.metric!r} to compare. They have {known}.")
        self.differing = _differing(self.results)
        self.groups = self._grouped()

    @property
    def cost(self) -> str:
        """What the runs cost together, in words. Studies cost nothing."""
        real = [result.privacy for result in self.results if not result.privacy.get("study")]
        private = [privacy for privacy in real if privacy.get("epsilon") is not None]
        if len(real) < 2 or not private:
            return ""
        opening = "Each ε is for one run. If these runs share private rows,"
        if len(private) < len(real):
            return f"{opening} no ε covers them together, since some have no privacy."
        if len({privacy["unit"] for privacy in private}) > 1:
            return f"{opening} their costs add up, and they protect different units."
        epsilon, delta = (sum(privacy[key] for privacy in private) for key in ("epsilon", "delta"))
        return f"{opening} together they cost ε = {shown_epsilon(epsilon)}, δ = {delta:.3g}."

    def table(self) -> list[dict[str, Cell]]:
        """One row for each group of seeds."""
        rows = []
        for group in self.groups:
            privacy = group.results[0].privacy
            row: dict[str, Cell] = {key: privacy.get(key) for key in ("unit", "trust")}
            row |= {"epsilon": group.epsilon, "delta": privacy.get("delta")}
            row |= {"study": setting(bool(privacy.get("study"))), "runs": len(group.results)}
            for metric in self.metrics:
                row[metric], row[f"{metric}_sd"] = group.score(metric)
            row |= {key: group.setting(key) for key in self.differing}
            rows.append(row | {"folders": " ".join(r.folder.name for r in group.results)})
        return rows

    def plot(self) -> "Figure":
        from fedpriv.runs.charts import figure

        return figure([self._chart()])

    def save(self, page: str | os.PathLike[str]) -> tuple[Path, Path]:
        """Write the page, and the table beside it as CSV."""
        page = Path(page)
        rows, sheet = self.table(), page.with_suffix(".csv")
        refuse_to_replace(page, PAGE_MARK)
        refuse_to_replace(sheet, b'"unit","trust","epsilon"')
        table = table_bytes(".csv", list(rows[0]), [list(row.values()) for row in rows])
        link = f"data:text/csv;base64,{base64.b64encode(table).decode()}"
        write_whole(page, render("comparison.html", runs=self, chart=self._chart(), csv=link))
        write_whole(sheet, table)
        return page, sheet

    def _repr_html_(self) -> str:
        return render("notebook.html", runs=self)

    def _grouped(self) -> list[Group]:
        groups: dict[tuple[str, str], list[Result]] = {}
        for result in self.results:
            # Defaults follow from ε and the data, so only what the user chose tells curves apart.
            given = result.settings.keys() & (result.given or result.settings)
            chosen = [
                f"{key} = {setting(result.settings[key])}"
                for key in self.differing
                if key in given and key not in (*_BUDGET, *_NAMED_ALREADY)
            ]
            budget = [result.settings[key] if key in given else None for key in _BUDGET]
            curve = ", ".join([_kind(result.privacy), *chosen])
            groups.setdefault((curve, str(budget)), []).append(result)
        found = [Group(curve, tuple(results)) for (curve, _), results in groups.items()]
        return sorted(found, key=lambda g: (g.epsilon is None, g.curve, g.epsilon or 0))

    def _chart(self) -> "Chart":
        from fedpriv.runs.charts import Chart, Curve

        members: dict[str, list[Group]] = {}
        for group in self.groups:
            if group.score(self.metric)[0] is not None:
                members.setdefault(group.curve, []).append(group)
        curves = []
        for name, groups in members.items():
            scores = [group.score(self.metric) for group in groups]
            means, spreads = ([value or 0.0 for value in own] for own in zip(*scores, strict=True))
            x = [group.epsilon for group in groups if group.epsilon is not None]
            intervals = (group.noised_interval(self.metric) for group in groups)
            bands = [(at, *ends) for at, ends in zip(x, intervals, strict=False) if ends]
            curves.append(Curve(name, x, means, spreads if any(spreads) else None, bands))
        return Chart(
            f"{title_of(self.metric)} against ε", "ε (smaller is more private)", curves, True
        )


def find_results(runs: Iterable[str | os.PathLike[str]]) -> list[Result]:
    """The run in each folder or, where there is none, the runs directly under it."""
    results = []
    for run in [runs] if isinstance(runs, str | os.PathLike) else runs:
        if isinstance(run, Result):
            results.append(run)
            continue
        folder = Path(run).expanduser()
        inner = [] if (folder / RESULT_FILE).exists() else sorted(folder.glob(f"*/{RESULT_FILE}"))
        results += [Result.load(path.parent) for path in inner] or [Result.load(folder)]
    return results


def _differing(results: Sequence[Result]) -> list[str]:
    """A run with no privacy lacks many settings of a private one, which is no difference."""
    kinds: dict[str, list[set[str]]] = {}
    for result in results:
        kinds.setdefault(_kind(result.privacy), []).append(set(result.settings))
    lacked = {key for own in kinds.values() for key in set.union(*own) - set.intersection(*own)}
    return [
        key
        for key in dict.fromkeys(key for result in results for key in result.settings)
        if (key in lacked or len(_values(results, key)) > 1)
        and key.partition(".")[0] not in ("seed", "runtime")
    ]


def _kind(privacy: dict[str, Any]) -> str:
    if privacy.get("epsilon") is None:
        others = {"distributed": "no privacy, masked", "two-party": "two-party computation"}
        return others.get(privacy.get("trust") or "", "no privacy")
    return f"{privacy['unit']}, {privacy['trust']}" + (" (study)" if privacy.get("study") else "")


def _values(results: Sequence[Result], key: str) -> list[str]:
    return list(dict.fromkeys(setting(r.settings[key]) for r in results if key in r.settings))
