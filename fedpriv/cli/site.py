"""`fedpriv site`: a data holder's side of a deployment."""

import logging
import os
import re
import signal
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedpriv.cli.options import Columns, Delimiter, Encoding, Label, Sheet, Text, split_names
from fedpriv.errors import FedprivError

if TYPE_CHECKING:
    from fedpriv.deployment.site import Site

app = typer.Typer(help="Take part in runs with your own rows and budget.", no_args_is_help=True)

# The settings that `init` takes as options of the same names.
_SETTING = re.compile(
    r"(?<![\w/])(?:data|policy)\.(text|labels?|person|columns|encoding|delimiter|sheet|unit|trust|"
    r"epsilon|total_epsilon)\b"
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The site's folder.")]


@app.command()
def init(
    folder: Folder,
    data: Annotated[Path, typer.Option(metavar="FILE", help="The rows. They stay where they are.")],
    labels: Annotated[
        str | None,
        typer.Option(metavar="A,B,C", help="The classes, in the experiment's order."),
    ] = None,
    language_model: Annotated[
        bool, typer.Option("--language-model", help="In place of --labels: train on text alone.")
    ] = False,
    name: Annotated[str | None, typer.Option(help="Default: the folder's name.")] = None,
    text: Text = None,
    label: Label = None,
    person: Annotated[str | None, typer.Option(help="Protect people, by this column.")] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help="A Hub id or folder to allow. Default: fedpriv's default model."),
    ] = None,
    unit: Annotated[str | None, typer.Option(help="record, person, client or none.")] = None,
    trust: Annotated[
        list[str] | None, typer.Option(help="local (default), distributed or central. Repeatable.")
    ] = None,
    epsilon: Annotated[float | None, typer.Option(help="The most that a run may cost (3).")] = None,
    total_epsilon: Annotated[
        float | None, typer.Option(help="The budget of all runs. Default: that of one.")
    ] = None,
    ledger: Annotated[
        str | None, typer.Option(help="The name that the budget belongs to. Default: the site's.")
    ] = None,
    ledger_folder: Annotated[
        Path | None, typer.Option(help="Share the budget with other sites on this machine.")
    ] = None,
    columns: Columns = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
) -> None:
    """Make the site's folder. It gets keys, a strict policy, a ledger and an application."""
    from fedpriv.deployment.site import SETTINGS_FILE, Site
    from fedpriv.experiment.defaults import ENCODER, LANGUAGE_MODEL

    if (labels is None) != language_model:
        raise FedprivError("Give either --labels A,B,C or, for text alone, --language-model.")
    name = name or folder.resolve().name
    models = model or [LANGUAGE_MODEL if language_model else ENCODER]
    reading = _given(
        columns=split_names(columns), encoding=encoding, delimiter=delimiter, sheet=sheet
    )
    values = {
        "name": name,
        "data": _given(source=os.path.abspath(data), text=text, label=label, person=person)
        | _given(labels=split_names(labels), **reading),
        "policy": _given(
            models=[os.path.abspath(m) if os.path.isdir(m) else m for m in models],
            unit=unit or (person and "person"),
            trust=trust,
            epsilon=epsilon,
            total_epsilon=epsilon if total_epsilon is None else total_epsilon,
        ),
        "ledger": _given(
            name=ledger or name, folder=ledger_folder and os.path.abspath(ledger_folder)
        ),
    }
    print(f"Checking {data}", file=sys.stderr)
    try:
        site = Site.create(folder, values)
    except FedprivError as error:
        worded = _SETTING.sub(lambda key: f"--{key[1].replace('_', '-')}", str(error))
        raise FedprivError(worded) from None
    _describe(site)
    print(f"\nTo change the policy, edit {folder / SETTINGS_FILE}.")
    print(f"Next: send {site.application_path} to the coordinator. It holds no secret.")


@app.command()
def check(folder: Folder) -> None:
    """Check the rows, the policy, the ledger and the models. It fetches models that are missing."""
    site = _opened(folder)
    print(f"Checking {site.data_path}", file=sys.stderr)
    _describe(site)
    from fedpriv.experiment.model_size import find_config

    for model in site.policy.models:
        find_config(model)
    print("Loading the models", file=sys.stderr)
    from fedpriv.deployment.models import fetch_model

    for model in site.policy.models:
        fetch_model(model)
    print("The rows, the keys, the ledger and the models are in order.")


@app.command()
def join(
    folder: Folder,
    file: Annotated[Path, typer.Argument(help="The coordinator's federation.json.")],
    fingerprint: Annotated[
        str | None,
        typer.Option(help="The file's fingerprint, as the other sites read it out. Pins keys."),
    ] = None,
) -> None:
    """Check the site, and join the coordinator's federation."""
    from fedpriv.deployment.federation import Federation

    site, federation = _opened(folder), Federation.read(file)
    check(folder)
    site.join(federation, fingerprint)
    print(f"\nJoined {federation.address}, with: {', '.join(federation.members)}.")
    print(f"The federation's fingerprint: {federation.fingerprint}")
    if "distributed" in site.policy.trust and site.pins() != federation.members:
        print(
            "Not every member's key is pinned, so masked runs with them are refused. Compare the "
            "fingerprint with each site above, not through the coordinator, and then join again "
            "with --fingerprint."
        )
    print(f"Next: fedpriv site run {folder}")


@app.command()
def run(folder: Folder) -> None:
    """Answer the coordinator as the policy allows, until stopped."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.umask(0o077)
    from filelock import FileLock, Timeout

    from fedpriv.deployment.site import LOG_FILE

    site = _opened(folder)
    federation, key = site.federation(), site.node_key()
    site.mask_key()
    site.ledger.entries()
    try:
        lock = FileLock(folder / ".lock", blocking=False).acquire()
    except Timeout:
        raise FedprivError(f"{site.name} is running already.") from None
    log = _logging_to(folder / LOG_FILE)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with lock:
        log.info("%s is starting. Stop it with Ctrl-C.", site.name)
        from fedpriv.deployment.guard import Guard
        from fedpriv.deployment.link import Link

        try:
            Link(federation, key).serve(Guard(site).answer)
        except FedprivError as error:
            log.debug("Stopped: %s", error)
            site.note("stopped", str(error))
            raise


@app.command()
def record(folder: Folder) -> None:
    """Print the site's runs, refusals and budget."""
    from fedpriv.deployment.record import site_record

    print(site_record(_opened(folder)))


def _opened(folder: Path) -> "Site":
    from fedpriv.deployment.site import Site

    return Site(folder)


def _describe(site: "Site") -> None:
    from fedpriv.deployment.record import policy_lines

    corpus = site.checked_rows
    print(f"Site:      {site.name}, fingerprint {site.application().fingerprint}")
    print(f"Rows:      {len(corpus.texts):,} in {site.data_path}")
    notes = (f"Note: {note}".replace("privacy.unit", "policy.unit") for note in corpus.notes)
    print(*policy_lines(site), *notes, sep="\n", flush=True)


def _logging_to(path: Path) -> logging.Logger:
    log, terminal = logging.getLogger("fedpriv.deployment"), logging.StreamHandler()
    terminal.setLevel(logging.INFO)
    log.setLevel(logging.DEBUG)
    for handler in (terminal, RotatingFileHandler(path, "a", 2**24, 3, "utf-8")):
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        log.addHandler(handler)
    return log


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
