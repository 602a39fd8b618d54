"""The `fedpriv` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from fedpriv.cli import audit, experiments, models, reports, server, site, vertical
from fedpriv.errors import FedprivError

app = typer.Typer(
    help="Private federated fine-tuning of Hugging Face models.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback's local variables could be private rows.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (experiments, models, reports, audit):
    app.add_typer(commands.app)
app.add_typer(server.app, name="server")
app.add_typer(site.app, name="site")
app.add_typer(vertical.app, name="vertical")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("fedpriv"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="fedpriv")
    except FedprivError as error:
        sys.exit(f"Error: {error}")
