"""`fedpriv server`: the coordinator's side of a deployment."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedpriv.cli.options import Assignments, ExperimentName, Out
from fedpriv.errors import FedprivError

if TYPE_CHECKING:
    from fedpriv.deployment.coordinator import Coordinator
    from fedpriv.experiment.settings import Experiment

app = typer.Typer(help="Coordinate a run across real sites.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The coordinator's folder.")]
OwnFile = Annotated[Path | None, typer.Option(metavar="PEM", help="Your own: give all three.")]
Patience = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long a site may be silent before it is lost.")
]
Wait = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="How long to wait for sites to connect.")
]


@app.command()
def init(
    folder: Folder,
    host: Annotated[str, typer.Option(help="The name or IP address by which sites reach you.")],
    port: int = 9443,
    listen: Annotated[str, typer.Option(help="The address to listen on. Default: all.")] = "",
    certificate: OwnFile = None,
    key: OwnFile = None,
    authority: OwnFile = None,
) -> None:
    """Make the coordinator's folder and its certificates."""
    from fedpriv.deployment.coordinator import Certificates, Coordinator

    own = Certificates(certificate, key, authority) if certificate and key and authority else None
    if own is None and (certificate or key or authority):
        raise FedprivError("--certificate, --key and --authority go together.")
    coordinator = Coordinator.create(folder, host, port, listen, own)
    print(f"Made {folder}, for {coordinator.federation().address}.")
    print(f"Next: collect each site's application, and run `fedpriv server admit {folder} FILE...`")


@app.command()
def admit(
    folder: Folder,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Sites' applications.")],
) -> None:
    """Admit sites, and write the file that all of them join with."""
    from fedpriv.deployment.federation import Application

    coordinator = _opened(folder)
    coordinator.admit([Application.read(file) for file in files])
    sites(folder)
    print(f"\nSend {coordinator.publish()} to every site, for `fedpriv site join`.")


@app.command()
def remove(folder: Folder, name: Annotated[str, typer.Argument(help="The site's name.")]) -> None:
    """Remove a site. A run that is going on turns it away at once."""
    coordinator = _opened(folder)
    coordinator.remove(name)
    coordinator.publish()
    print(f"Removed {name}. The other sites need not join again.")


@app.command()
def sites(folder: Folder) -> None:
    """List the admitted sites, with the fingerprints that `fedpriv site init` printed."""
    admitted = _opened(folder).sites()
    print(f"Admitted sites: {len(admitted)}")
    for name, application in admitted.items():
        print(f"  {name:{max(map(len, admitted))}}  {application.fingerprint}")


@app.command()
def renew(folder: Folder) -> None:
    """Issue a new server certificate, for the host in server.toml."""
    coordinator = _opened(folder)
    coordinator.renew()
    print(
        f"Renewed. If the host or port has changed, sites join again with {coordinator.publish()}."
    )


@app.command()
def run(
    folder: Folder,
    experiment: ExperimentName,
    assignments: Assignments = None,
    out: Out = None,
    site: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run with this site. Default: all.")
    ] = None,
    wait: Wait = None,
    patience: Patience = 120,
    resume: Annotated[
        bool, typer.Option("--resume", help="If --out holds a run, go on with that one.")
    ] = False,
) -> None:
    """Start the SuperLink, wait for the sites, and run an experiment on their rows."""
    from fedpriv.experiment.files import load_experiment, parse_overrides, run_name
    from fedpriv.runs.checkpoint import has_checkpoint
    from fedpriv.runs.folder import check_unused

    if resume and out is None:
        raise FedprivError("--resume needs --out.")
    if resume and out is not None and has_checkpoint(out):
        return _run(folder, None, out, wait, patience)
    loaded = load_experiment(experiment, parse_overrides(assignments or []))
    check_unused(out)
    return _run(folder, loaded, out, wait, patience, name=run_name(experiment), sites=site or ())


@app.command("resume")
def resume_run(
    folder: Folder,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a stopped run.")],
    wait: Wait = None,
    patience: Patience = 120,
) -> None:
    """Go on from the last finished round, at no further cost to the sites."""
    _run(folder, None, run.absolute(), wait, patience)


def _opened(folder: Path) -> "Coordinator":
    from fedpriv.deployment.coordinator import Coordinator

    return Coordinator(folder)


def _run(
    folder: Path,
    experiment: "Experiment | None",
    out: Path | None,
    wait: float | None,
    patience: float,
    **options: Any,
) -> None:
    if not (patience >= 5 and (wait is None or wait >= 0)):
        raise FedprivError("--patience must be at least 5 seconds, and --wait not negative.")
    coordinator = _opened(folder)
    from fedpriv.runs.progress import Progress

    with Progress() as progress:
        progress.status("Starting the server")
        from fedpriv.deployment.running import run_across_sites

        result = run_across_sites(
            coordinator, experiment, out, progress, wait=wait, patience=patience, **options
        )
    progress.conclude(result)
