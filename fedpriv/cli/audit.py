"""`fedpriv audit`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from fedpriv.cli.options import AsJson, Assignments, ExperimentName

app = typer.Typer()


@app.command()
def audit(
    experiment: ExperimentName,
    assignments: Assignments = None,
    canaries: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="How many to plant. More can show a larger ε, and cost runs."
        ),
    ] = None,
    confidence: Annotated[float, typer.Option(help="Of the lower bound on ε.")] = 0.95,
    as_json: AsJson = False,
) -> None:
    """Attack an experiment's training with canaries. It fails if more than its ε leaks."""
    from fedpriv.audit.experiment import audit as run_audit
    from fedpriv.experiment.files import parse_overrides

    overrides = parse_overrides(assignments or [])
    found = run_audit(experiment, overrides, canaries=canaries, confidence=confidence)
    print(json.dumps(asdict(found) | {"passed": found.passed}, indent=2) if as_json else found)
    if not found.passed:
        raise typer.Exit(1)
