"""`fedpriv report` and `fedpriv sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedpriv.cli.options import Assignments, ExperimentName
from fedpriv.errors import FedprivError

if TYPE_CHECKING:
    from fedpriv.runs.comparison import Comparison

app = typer.Typer()

Metric = Annotated[str | None, typer.Option(help="The score to plot against ε.")]


@app.command()
def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders of them.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="The page to write: comparison.html for several runs.")
    ] = None,
    metric: Metric = None,
) -> None:
    """Write one run's report again, or compare several runs."""
    from fedpriv.runs.comparison import Comparison, find_results
    from fedpriv.runs.folder import write_whole
    from fedpriv.runs.pages import PAGE_MARK, refuse_to_replace
    from fedpriv.runs.report import report_page, write_report

    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        raise FedprivError("--out names a page, so it must end in .html.")
    results = find_results(runs)
    if len(results) > 1 or metric is not None:
        comparison = Comparison(results, metric)
        _print_comparison(comparison, *comparison.save(out or Path("comparison.html")))
    elif out is not None:
        refuse_to_replace(out, PAGE_MARK)
        write_whole(out, report_page(results[0]))
        typer.echo(f"Wrote {out}")
    else:
        typer.echo(f"Wrote {write_report(results[0])}")


@app.command()
def sweep(
    experiment: ExperimentName,
    vary: Annotated[
        list[str], typer.Option(metavar="KEY=A,B,C", help="Values to try. Repeat for a grid.")
    ],
    assignments: Assignments = None,
    out: Annotated[Path | None, typer.Option(help="The folder of the runs and their page.")] = None,
    metric: Metric = None,
) -> None:
    """Run a grid of settings, and compare the runs. Finished ones are skipped."""
    from fedpriv import sweeps
    from fedpriv.experiment.files import parse_overrides

    grid, fixed = sweeps.parse_grid(vary), parse_overrides(assignments or [])
    comparison = sweeps.sweep(experiment, grid, fixed, out=out, metric=metric)
    page = comparison.results[0].folder.parent / sweeps.PAGE
    _print_comparison(comparison, page, page.with_suffix(".csv"))


def _print_comparison(comparison: "Comparison", page: Path, sheet: Path) -> None:
    from rich.console import Console
    from rich.table import Table

    from fedpriv.privacy.statement import shown_epsilon
    from fedpriv.runs.pages import number, title_of

    table = Table("Runs", "ε", title_of(comparison.metric), "Seeds", box=None, pad_edge=False)
    for group in comparison.groups:
        score = " ± ".join(filter(None, map(number, group.score(comparison.metric))))
        epsilon = "none" if group.epsilon is None else shown_epsilon(group.epsilon)
        table.add_row(group.curve, epsilon, score, str(len(group.results)))
    Console(markup=False, emoji=False, highlight=False).print(table)
    if comparison.cost:
        typer.echo(comparison.cost)
    typer.echo(f"Wrote {page} and {sheet.name}")
