"""Whether a run's data is still what it began with."""

from pathlib import Path

from fedpriv.data.tables import SUFFIXES
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Experiment
from fedpriv.runs.folder import EXPERIMENT_FILE


def refuse_newer_data(experiment: Experiment, run: Path) -> None:
    """Rows are held out by position, so after a mere re-sorting, trained rows would be scored too.

    A run folder holds no digest of private rows, so only the files' times can tell.
    """
    data, begun = experiment.data, run / EXPERIMENT_FILE
    names = filter(None, [None if data.built_in else data.source, data.public_test])
    for source in map(Path, names) if begun.exists() else ():
        for file in source.iterdir() if source.is_dir() else [source]:
            is_table = file.is_file() and (file == source or file.suffix.lower() in SUFFIXES)
            if is_table and file.stat().st_mtime > begun.stat().st_mtime:
                raise FedprivError(
                    f"{file} has changed since the run in {run}. To train on the new rows, which "
                    "spends the budget again, start anew in another folder with --out."
                )
