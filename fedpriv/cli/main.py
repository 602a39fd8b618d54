"""The `fedpriv` command."""

import atexit
import gc
import io
import sys
from typing import Annotated, Any

import typer
from typer.utils import get_params_from_function

from fedpriv.cli import audit, experiments, models, reports, server, site, vertical
from fedpriv.errors import FedprivError

app = typer.Typer(
    help="Private federated fine-tuning of Hugging Face models.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback's local variables could be private rows.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    suggest_commands=False,  # click makes the same suggestion.
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (experiments, models, reports, audit):
    app.add_typer(commands.app)
app.add_typer(server.app, name="server")
app.add_typer(site.app, name="site")
app.add_typer(vertical.app, name="vertical")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("fedpriv"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _with_argument_help(command: Any) -> Any:
    """Under click 8.5, typer's arguments lose their help, or are listed twice."""
    command.format_arguments = lambda *_: None
    declared = get_params_from_function(command.callback) if command.callback else {}
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            parameter.help = declared[parameter.name].default.help
    for inner in getattr(command, "commands", {}).values():
        _with_argument_help(inner)
    return command


def main() -> None:
    # Importing torch makes a million objects that live to the end. Walking through them again and
    # again, and once more on exit, would take a third of a short command's time.
    gc.set_threshold(2000, 10, 100)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Some encodings have no ε.
    typer.core.HAS_RICH = False  # Or plain help would show the escapes of rich's markup.
    try:
        _with_argument_help(typer.main.get_command(app))(prog_name="fedpriv")
    except FedprivError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.strerror is None:  # A library's own, and no refusal by the system.
            raise
        sys.exit(f"Error: {error.strerror}{f': {error.filename}' if error.filename else ''}.")
