"""`fedpriv vertical`: two parties, different columns, one logistic regression."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedpriv.cli.options import Columns, Out, split_names

if TYPE_CHECKING:
    from fedpriv.runs.result import Result

app = typer.Typer(
    no_args_is_help=True,
    help="Logistic regression by two parties with different columns. It runs under secure "
    "computation, and needs Python 3.11 and fedpriv's vertical extra.",
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file that both hold.")]
OwnTable = Annotated[Path, typer.Argument(metavar="TABLE", help="This party's table.")]
PartyName = Annotated[
    str, typer.Option("--as", metavar="NAME", help="This party's name in the job.")
]
KeyFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The private key, if it is not beside the certificate."),
]
Address = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Where to listen or connect, in place of the job's."),
]


@app.command()
def simulate(
    table: Annotated[str, typer.Argument(help="A file, breast-cancer or breast-cancer-raw.")],
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The label. The second party holds it.")
    ] = None,
    first: Annotated[
        str | None,
        typer.Option(metavar="A,B,C", help="The first party's columns. The second has the rest."),
    ] = None,
    id_column: Annotated[
        str | None,
        typer.Option("--id", metavar="COLUMN", help="If left out, the column id, or row numbers."),
    ] = None,
    columns: Columns = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A job setting, such as open=model."),
    ] = None,
    out: Out = None,
) -> None:
    """Run both parties on this machine from one table, and compare with plaintext."""
    from fedpriv import vertical
    from fedpriv.experiment.files import parse_overrides

    given = {"columns": split_names(columns)} | parse_overrides(settings or [])
    _show(
        vertical.simulate(
            table, label=label, first=split_names(first), id=id_column, out=out, settings=given
        )
    )


@app.command()
def keys(
    name: Annotated[str, typer.Argument(help="This party's name in the job.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write them.")] = Path(),
) -> None:
    """Make this party's private key, and the certificate to send to the other party."""
    from fedpriv.vertical import make_keys

    certificate = make_keys(name, out)
    typer.echo(f"Keep {certificate.with_suffix('.key')}. Send {certificate} to the other party.")
    fingerprint([certificate])


@app.command()
def fingerprint(
    certificates: Annotated[list[Path], typer.Argument(metavar="CERTIFICATE...")],
) -> None:
    """Print certificates' fingerprints, for the parties to compare by another route."""
    from fedpriv.deployment import certificates as module

    for path in certificates:
        typer.echo(f"{path}: {module.fingerprint(module.load_certificate(path))}")


@app.command()
def train(
    job: JobFile,
    table: OwnTable,
    party: PartyName,
    out: Out = None,
    key: KeyFile = None,
    address: Address = None,
) -> None:
    """Train as one party, while the other runs the same command on its own table."""
    from fedpriv import vertical

    _show(vertical.train(job, table, party=party, out=out, key=key, address=address))


@app.command()
def predict(
    job: JobFile,
    table: OwnTable,
    party: PartyName,
    run: Annotated[Path, typer.Option(metavar="DIR", help="This party's run folder.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The label holder's scores. scores.csv if left out."),
    ] = None,
    key: KeyFile = None,
    address: Address = None,
) -> None:
    """Score new rows together with the other party. Only the label holder gets the scores."""
    from fedpriv import vertical
    from fedpriv.vertical.job import load_job

    agreed = load_job(job)
    holder = agreed.parties[agreed.label_holder].name
    if out is None and party == holder:
        out = Path("scores.csv")
    scores = vertical.predict(job, table, party=party, run=run, out=out, key=key, address=address)
    if scores is None:
        typer.echo(f"The scores went to {holder}.")
    else:
        typer.echo(f"Scores for the {len(scores):,} shared ids are in {out}.")


def _show(result: "Result") -> None:
    rows = result.details["tables"].get("Against plaintext")
    if rows is None and result.metrics:
        rows = [
            {"Model": "Held out", "AUC": result.metrics["auc"], "Log loss": result.metrics["loss"]}
        ]
    for row in rows or []:
        typer.echo(f"{row['Model']}: AUC {row['AUC']:.5f}, log loss {row['Log loss']:.5f}")
    if (difference := result.details.get("weight_difference")) is not None:
        typer.echo(f"The weights differ by at most {difference:.1e}.")
    typer.echo(f"Run folder: {result.folder}")
