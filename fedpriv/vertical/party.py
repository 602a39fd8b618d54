"""One party's side of a real job: train with the other party, or predict with it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedpriv.data.tables import Table
from fedpriv.data.writing import SUFFIXES, table_bytes
from fedpriv.errors import FedprivError
from fedpriv.runs.folder import check_unused, write_whole
from fedpriv.runs.progress import Progress
from fedpriv.runs.result import Result
from fedpriv.vertical.holding import Holding, for_prediction, for_training, read_party_table
from fedpriv.vertical.job import Job, host_and_port, load_job
from fedpriv.vertical.keys import credentials_of
from fedpriv.vertical.link import Credentials, listen
from fedpriv.vertical.messages import Request, Scored
from fedpriv.vertical.processes import require_spu, run_parties
from fedpriv.vertical.results import run_folder, save_run
from fedpriv.vertical.shares import Share

AnyPath = str | os.PathLike[str]


def train(
    job: AnyPath,
    table: AnyPath,
    *,
    party: str,
    out: AnyPath | None = None,
    key: AnyPath | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Result:
    """Train as the party of this name, while the other does the same with its own table.

    `address` replaces the job's for this party: where to listen, or where to connect.
    """
    require_spu()
    check_unused(out)
    agreed = load_job(job)
    rank = agreed.rank_of(party)
    own, credentials = agreed.parties[rank], credentials_of(agreed, rank, key)
    wanted = [own.id, *filter(None, [own.label]), *(own.features or [])]
    rows = read_party_table(Path(table), own, wanted)
    holding = for_training(rows, own)
    with run_folder(out) as folder:
        with _progress(rows, quiet) as progress:
            if holding.positive is not None:
                progress.note(
                    f"A score is the probability that {own.label} is {holding.positive!r}."
                )
            trained = _run(agreed, rank, holding, credentials, address, progress)
        return save_run(folder, agreed, [trained])


def predict(
    job: AnyPath,
    table: AnyPath,
    *,
    party: str,
    run: AnyPath,
    out: AnyPath | None = None,
    key: AnyPath | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> dict[str, float] | None:
    """Score the rows that both tables hold, with this party's share from the folder `run`.

    The label holder gets each shared id's score, in its table's order, and `out` names a file
    for them. The other party gets None.
    """
    require_spu()
    agreed = load_job(job)
    rank = agreed.rank_of(party)
    own, credentials = agreed.parties[rank], credentials_of(agreed, rank, key)
    share = Share.load(run, party)
    about = share.about
    if (about.party, about.rank, about.label_holder) != (party, rank, agreed.label_holder):
        raise FedprivError(f"In the job that trained {run}, the parties had other roles.")
    target = None if out is None else _checked_output(Path(out).expanduser(), agreed, rank)
    wanted = [own.id, *(feature.column for feature in about.preparation.features)]
    rows = read_party_table(Path(table), own, wanted)
    holding = for_prediction(rows, own, about.preparation)
    with _progress(rows, quiet) as progress:
        for column in about.preparation.unfamiliar(holding.columns):
            progress.note(f"No value of {column!r} was seen in training. Are they written alike?")
        scored: Scored = _run(agreed, rank, holding, credentials, address, progress, share)
    if scored.scores is None:
        return None
    ids = rows.column(own.id)
    by_row = dict(zip(scored.rows.tolist(), scored.scores.round(6).tolist(), strict=True))
    if target:
        # Every row is listed, so that the file lines up with the table.
        lines = [(name, by_row.get(row)) for row, name in enumerate(ids)]
        names = [own.id, "score"]
        write_whole(target, table_bytes(target.suffix.lower(), names, lines), private=True)
    return {ids[row]: by_row[row] for row in sorted(by_row)}


def _checked_output(path: Path, job: Job, rank: int) -> Path:
    if rank != job.label_holder:
        holder = job.parties[job.label_holder].name
        raise FedprivError(f"The scores go to {holder} alone, so this party has no use for --out.")
    if path.suffix.lower() not in SUFFIXES:
        raise FedprivError(f"{path} should end in one of {', '.join(SUFFIXES)}.")
    if path.exists():
        raise FedprivError(f"{path} already exists. Name another file with --out.")
    if not os.access(path.parent, os.W_OK):
        raise FedprivError(f"Cannot write in the folder {path.parent}. Check that it exists.")
    return path


@contextlib.contextmanager
def _progress(table: Table, quiet: bool) -> Iterator[Progress]:
    with Progress(quiet=quiet) as progress:
        for note in table.notes:
            progress.note(note)
        yield progress


def _run(
    job: Job,
    rank: int,
    holding: Holding,
    credentials: Credentials,
    address: str | None,
    progress: Progress,
    share: Share | None = None,
) -> Any:
    address = address or job.address
    endpoint: int | tuple[str, int]
    with contextlib.ExitStack() as listening:
        endpoint = place = host_and_port(address)
        if rank == 0:
            endpoint = listening.enter_context(listen(*place)).fileno()
        progress.status(f"Waiting up to {job.timeout:g} s for {credentials.peer_name} at {address}")
        return run_parties([Request(job, rank, holding, credentials, endpoint, share)], progress)[0]
