"""Whether a run's data is still what it began with."""

from pathlib import Path

from fedpriv.data.sources import file_times
from fedpriv.errors import FedprivError
from fedpriv.runs.checkpoint import Checkpoint


def refuse_changed_data(state: Checkpoint, run: Path) -> None:
    """Rows are held out by position, so after a mere re-sorting, trained rows would be scored too.

    A digest of the rows would let a reader of the run folder test guesses about them, so only the
    files' times can tell.
    """
    for file, written in file_times(state.experiment.data).items():
        if (before := state.file_times.get(file)) != written:
            undo = f" If it has the same rows in the same order, `touch -d {before}` on it says so."
            raise FedprivError(
                f"{file} has changed since the run in {run}. To train on the new rows, which "
                f"spends the budget again, start anew in another folder with --out."
                + (undo if before else "")
            )
