"""`fedpriv run`, `resume`, `plan` and `init`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedpriv.cli.options import AsJson, Assignments, ExperimentName, Out
from fedpriv.errors import FedprivError

app = typer.Typer()


def _experiment_at_hand() -> str:
    return "experiment.toml" if Path("experiment.toml").is_file() else "demo"


@app.command()
def run(
    experiment: Annotated[
        str,
        typer.Argument(
            default_factory=_experiment_at_hand,
            show_default="experiment.toml if it is here, or else demo",
            help="An experiment file, or a recipe's name.",
        ),
    ],
    assignments: Assignments = None,
    out: Out = None,
) -> None:
    """Simulate an experiment, and write its model, result and report."""
    from fedpriv import api
    from fedpriv.experiment.files import parse_overrides

    api.run(experiment, parse_overrides(assignments or []), out=out)


@app.command()
def resume(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a stopped run.")],
    assignments: Assignments = None,
) -> None:
    """Go on with a simulation from its last finished round."""
    from fedpriv import api
    from fedpriv.experiment.files import parse_overrides

    api.resume(folder, parse_overrides(assignments or []))


@app.command()
def plan(
    experiment: ExperimentName,
    assignments: Assignments = None,
    rows: Annotated[
        str | None,
        typer.Option(
            metavar="N,N,...",
            help="Plan without the data: each client's rows (or persons), or one total.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the noise, ε and what they mean, with no training."""
    from fedpriv import api
    from fedpriv.experiment.files import parse_overrides
    from fedpriv.runs.progress import Progress

    try:
        counts = None if rows is None else [int(count) for count in rows.split(",")]
    except ValueError:
        raise FedprivError(f"--rows takes numbers, such as 1200,800,3000, not {rows!r}.") from None
    with Progress() as progress:
        progress.status("Working out the plan")
        outlook = api.plan(experiment, parse_overrides(assignments or []), rows=counts)
    print(json.dumps(outlook.to_json(), indent=2, ensure_ascii=False) if as_json else outlook)


@app.command()
def init(
    recipe: Annotated[str, typer.Argument(help="The recipe to start from.")] = "demo",
    flower: Annotated[
        bool, typer.Option("--flower", help="Also write a pyproject.toml for `flwr run`.")
    ] = False,
    folder: Annotated[Path, typer.Option("--out", metavar="DIR", help="Where to write.")] = Path(),
) -> None:
    """Write a commented experiment.toml to start from."""
    from fedpriv.experiment.starter import write_starter

    print(write_starter(recipe, folder, flower=flower))
