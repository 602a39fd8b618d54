"""The order of a job at one party, once the link is up. All that the peer is told is sent here,
in `intersection` or in `regression.evaluate`; the rest is ciphertexts and masked shares."""

import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat

from fedpriv.deployment.certificates import fingerprint
from fedpriv.deployment.federation import printable
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Count
from fedpriv.vertical import regression
from fedpriv.vertical.engine import Engine, Session
from fedpriv.vertical.features import MOST_FEATURES, Preparation, fit_features
from fedpriv.vertical.fixed_point import ONE, decode
from fedpriv.vertical.intersection import shared_rows
from fedpriv.vertical.link import Link, Token
from fedpriv.vertical.messages import News, Request, Scored, Status, Step, Trained
from fedpriv.vertical.schedule import Indices, Schedule, split
from fedpriv.vertical.shares import About, Share

# Raise it with any change that an older party would misunderstand.
VERSION = 1
FEWEST_TRAINING_ROWS = 10

Tell = Callable[[News], None]
# What `Preparation.describe` gives: an offset, and for each column numbers or numbers by category.
_Part = dict[str, FiniteFloat | dict[str, dict[str, FiniteFloat | dict[str, FiniteFloat]]]]


def agree(link: Link, request: Request) -> None:
    """Stop unless both parties are here for the same thing."""
    settings = request.job.settings()
    command = "predict" if request.share else "train"
    own = {"version": VERSION, "command": command, "job": settings}
    theirs, peer = link.exchange("hello", own), link.peer_name
    if theirs.get("version") != VERSION or not isinstance(theirs.get("job"), dict):
        raise FedprivError(f"{peer} runs another version of fedpriv. Install the same at both.")
    if theirs.get("command") != command:
        wanted = "train" if request.share else "predict"
        raise FedprivError(f"{peer} wants to {wanted}, and this party to {command}.")
    differences = [
        f"{key} is {settings.get(key)!r} here and {theirs['job'].get(key)!r} there"
        for key in settings | theirs["job"]
        if settings.get(key) != theirs["job"].get(key)
    ]
    if differences:
        raise FedprivError(f"{peer} holds another job: {printable('; '.join(differences), 2000)}.")
    if request.share and (other := link.exchange("run", run := request.share.about.run)) != run:
        raise FedprivError(
            f"The shares come from different runs: {run} here, and {printable(other)} at {peer}. "
            "Name the folders of one run, whose reports show the same number."
        )


def train(session: Session, request: Request, scratch: Path, tell: Tell) -> Trained:
    job, holding, rank, link = request.job, request.holding, session.rank, session.link
    started = time.monotonic()
    train_rows, test_rows = split(job, _match(session, request, scratch, tell))
    _check_rows(request, train_rows, test_rows)
    if job.test_fraction is None and not len(test_rows):
        tell("With so few rows none is held out: an AUC and a loss would tell about single ones.")
    own = job.parties[rank]
    preparation = Preparation(
        features=fit_features(holding.columns, train_rows, own.standardize, tell),
        intercept=holding.labels is not None,
        decimal=holding.decimal,
    )

    def both(name: str, value: Any, kind: Any) -> list[Any]:
        return [value, link.exchange(name, value, kind)][:: -1 if rank else 1]

    matrix = preparation.matrix(holding.columns, np.concatenate([train_rows, test_rows]))
    if not matrix.size:
        raise FedprivError(f"{own.name} has no column with numbers or repeated categories.")
    widths = both("width", matrix.shape[1], Annotated[int, Field(ge=1, le=MOST_FEATURES + 1)])
    row_counts = both("rows", len(holding.ids), Count)
    run = fingerprint("".join(both("run", secrets.token_hex(16), Token)).encode())[:19]
    training, testing = (
        regression.Columns(part, widths, None if holding.labels is None else holding.labels[rows])
        for part, rows in zip(
            np.split(matrix, [len(train_rows)]), (train_rows, test_rows), strict=True
        )
    )

    schedule = Schedule.of(job.training, len(train_rows))
    history: list[dict[str, Any]] = []

    def on_step(done: int, total: int) -> None:
        tell(Step(done, total))
        if done % len(schedule.batches) == 0:
            seconds = round(time.monotonic() - started, 2)
            history.append({"round": len(history) + 1, "seconds": seconds})

    trained_rows = schedule.epochs * len(train_rows)
    engine = regression.engine_for(session, widths, trained=trained_rows, tested=len(test_rows))
    tell(Status(f"Training on {len(train_rows):,} rows"))
    weights = regression.fit(engine, training, job.training, on_step)
    metrics = {}
    if len(test_rows):
        tell(Status(f"Scoring {len(test_rows):,} held-out rows"))
        metrics = regression.evaluate(engine, testing, weights, job.label_holder)
    about = About(
        run=run,
        party=own.name,
        rank=rank,
        label_holder=job.label_holder,
        positive=holding.positive,
        preparation=preparation,
    )
    share = Share(about, weights)
    opened, seconds = _open(engine, request, share), time.monotonic() - started
    return Trained(
        share, metrics, opened, train_rows, test_rows, row_counts, history, seconds, link.traffic
    )


def predict(session: Session, request: Request, share: Share, scratch: Path, tell: Tell) -> Scored:
    rows = _match(session, request, scratch, tell)
    widths = [len(part) for part in share.weights]
    own = share.about.preparation.matrix(request.holding.columns, rows)
    engine = regression.engine_for(session, widths, scored=len(rows))
    tell(Status("Predicting"))
    odds = regression.log_odds(engine, regression.Columns(own, widths), share.weights)
    opened = engine.open(odds, to=share.about.label_holder)
    return Scored(rows, None if opened is None else (1 + np.tanh(decode(opened) / ONE / 2)) / 2)


def _match(session: Session, request: Request, scratch: Path, tell: Tell) -> Indices:
    tell(Status("Matching ids"))
    rows = shared_rows(session, request.holding.ids, scratch)
    tell(f"{len(rows):,} of {len(request.holding.ids):,} ids are shared.")
    return rows


def _check_rows(request: Request, train_rows: Indices, test_rows: Indices) -> None:
    if len(train_rows) < FEWEST_TRAINING_ROWS:
        raise FedprivError(
            f"Only {len(train_rows)} shared rows are left for training, and it takes at least "
            f"{FEWEST_TRAINING_ROWS}. Check that both tables write their ids alike."
        )
    labels = request.holding.labels
    for kind, rows in (("training", train_rows), ("held-out", test_rows)):
        if labels is not None and len(set(labels[rows])) == 1:
            raise FedprivError(
                f"The label has one value in all {len(rows):,} {kind} rows that the parties "
                "share. Use more rows, or change `test_fraction` or `seed`."
            )


def _open(engine: Engine, request: Request, share: Share) -> dict[str, Any]:
    if request.job.open == "nothing":
        return {}
    opened = {}
    for rank, part in enumerate(share.weights):
        if (weights := engine.open(part, to=rank)) is not None:
            opened[share.about.party] = share.about.preparation.describe(decode(weights))
    if request.job.open == "model":
        opened = engine.link.exchange("model", opened, dict[str, _Part]) | opened
    return {party.name: opened[party.name] for party in request.job.parties if party.name in opened}
