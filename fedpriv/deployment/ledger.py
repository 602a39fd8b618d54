"""The durable record of the budget that one set of rows has spent.

A run is charged in full before its first reply. Runs add up by plain sums, because each may be
chosen after seeing the ones before. Every reply is stored before it leaves.
"""

import datetime
import hashlib
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import Literal, NamedTuple, Self

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field

from fedpriv.errors import FedprivError
from fedpriv.runs.folder import write_whole

NAME_PATTERN = r"^[a-z0-9][a-z0-9_-]{0,62}$"


class Refusal(FedprivError):
    """A request that breaks a rule. The server learns `rule`; the message stays at the site."""

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(message)
        self.rule = rule


class LedgerError(FedprivError):
    """The ledger is lost or damaged, so nothing may be answered."""


class Budget(NamedTuple):
    epsilon: float
    delta: float


class Charge(BaseModel):
    """What one run costs, and the digests that tie its id to one job on one export of the rows."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    run: str
    job: str
    export: str
    model: str
    unit: Literal["none", "record", "person", "client"]
    trust: Literal["local", "distributed", "central"]
    epsilon: float = Field(ge=0)
    delta: float = Field(ge=0, le=1)


class Answer(BaseModel):
    attempt: int
    request: str  # both are digests
    reply: str


class Entry(BaseModel):
    charge: Charge
    charged_at: datetime.datetime
    answers: dict[str, Answer] = {}  # the last of each stage
    replies: int = 0


class _Book(BaseModel):
    format: Literal[1] = 1
    name: str
    entries: dict[str, Entry] = {}


class Ledger:
    """Several processes may share one ledger: each change is made under a lock, on a fresh read.

    Each change also goes to a copy in the folder `apart`, which makes up for whatever a ledger
    that was restored from an older backup lacks.
    """

    def __init__(self, folder: Path, name: str, apart: Path | None = None) -> None:
        if not re.fullmatch(NAME_PATTERN, name):
            raise FedprivError(f"A ledger's name takes a-z, 0-9, - and _ only, not {name!r}.")
        self.name = name
        self.path = folder / f"{name}.ledger"
        self._copies = [apart / f"{name}.ledger-copy"] if apart else []
        self._lock = FileLock(folder / f"{name}.lock")

    @classmethod
    def create(cls, folder: Path, name: str) -> Self:
        """Starts a ledger with nothing spent, or opens the one that has this name already."""
        ledger = cls(folder, name)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ledger._lock:
            # The marker tells a ledger that was lost from one that never was.
            marker = ledger.path.with_suffix(".started")
            if not ledger.path.exists() and not marker.exists():
                ledger._write(_Book(name=name))
                write_whole(marker, b"", private=True)
        ledger.entries()
        return ledger

    def entries(self) -> list[Entry]:
        return list(self._read().entries.values())

    def spent(self, unit: str) -> Budget:
        return _total([entry.charge for entry in self.entries()], unit)

    def check(self, charge: Charge, budget: Budget) -> None:
        """Refuses what `answer` would refuse for its cost, and charges nothing."""
        _admit(self._read(), charge, budget)

    def answer(
        self,
        charge: Charge,
        budget: Budget,
        *,
        stage: str,
        attempt: int,
        request: str,
        compute: Callable[[], bytes],
    ) -> bytes:
        """The one reply that this attempt will ever get. `request` is a digest of all it asks."""
        with self._editing() as book:
            stored = self._stored(_admit(book, charge, budget), stage, attempt, request)
        if stored is not None:
            return stored
        reply = compute()
        with self._editing() as book:
            entry = _admit(book, charge, budget)
            # Another process may have answered meanwhile; what never left is simply dropped.
            if (stored := self._stored(entry, stage, attempt, request)) is not None:
                return stored
            older = entry.answers.get(stage)
            entry.answers[stage] = Answer(attempt=attempt, request=request, reply=_digest(reply))
            entry.replies += 1
            write_whole(self._reply_path(entry, stage, attempt), reply, private=True)
        if older is not None:
            self._reply_path(entry, stage, older.attempt).unlink(missing_ok=True)
        return reply

    def _stored(self, entry: Entry, stage: str, attempt: int, request: str) -> bytes | None:
        last = entry.answers.get(stage)
        if last is None or attempt > last.attempt:
            return None
        path = self._reply_path(entry, stage, attempt)
        if request == last.request and path.exists():
            reply = path.read_bytes()
            if _digest(reply) == last.reply:
                return reply
        raise Refusal("attempt", f"Attempt {attempt} of the {stage} stage is used up.")

    def _reply_path(self, entry: Entry, stage: str, attempt: int) -> Path:
        name = _digest(f"{entry.charge.run} {stage} {attempt}".encode())[:32]
        return self.path.with_suffix(f".{name}.reply")

    @contextmanager
    def _editing(self) -> Iterator[_Book]:
        with self._lock:
            before, book = self._load(self.path), self._read()
            yield book
            if book != before:
                self._write(book)

    def _read(self) -> _Book:
        book = self._load(self.path)
        for copy in self._copies:
            with suppress(LedgerError):  # The next change writes it anew.
                for run, entry in self._load(copy).entries.items():
                    if book.entries.setdefault(run, entry).replies < entry.replies:
                        book.entries[run] = entry
        return book

    def _load(self, path: Path) -> _Book:
        try:
            seal, _, body = path.read_bytes().partition(b"\n")
            if seal != _digest(body).encode():
                raise ValueError("its checksum does not match")
            book = _Book.model_validate_json(body)
            if book.name != self.name:
                raise ValueError(f"it is the ledger of {book.name!r}")
        except (OSError, ValueError) as error:
            raise LedgerError(
                f"The ledger {path} is lost or damaged ({error}). Without it the budget "
                "spent is unknown, so this site answers nothing. Restore its latest copy."
            ) from None
        return book

    def _write(self, book: _Book) -> None:
        body = book.model_dump_json(indent=1).encode()
        for path in (self.path, *self._copies):
            write_whole(path, _digest(body).encode() + b"\n" + body, private=True)


def _admit(book: _Book, charge: Charge, budget: Budget) -> Entry:
    """The run's entry, added to the book if it is new and the budget covers it."""
    if entry := book.entries.get(charge.run):
        if entry.charge.job != charge.job:
            raise Refusal("job-changed", "This run was charged for other settings.")
        if entry.charge.export != charge.export:
            raise Refusal("data-changed", "This run began on another export of the rows.")
        return entry
    charges = [entry.charge for entry in book.entries.values()]
    after = _total([*charges, charge], charge.unit)
    if not (after.epsilon <= budget.epsilon and after.delta <= budget.delta):
        spent = _total(charges, charge.unit)
        raise Refusal(
            "budget",
            f"The run costs ε = {charge.epsilon:.4g}, δ = {charge.delta:.3g}, and "
            f"ε = {spent.epsilon:.4g} of {budget.epsilon:g}, δ = {spent.delta:.3g} of "
            f"{budget.delta:g} is spent.",
        )
    now = datetime.datetime.now(datetime.UTC)
    return book.entries.setdefault(charge.run, Entry(charge=charge, charged_at=now))


def _total(charges: list[Charge], unit: str) -> Budget:
    # In decimals, so that three runs at 0.1 fit a budget of 0.3.
    epsilon = float(sum(Decimal(repr(charge.epsilon)) for charge in charges))
    delta = float(sum(Decimal(repr(charge.delta)) for charge in charges))
    # Not even a larger unit's ε carries over: without one row, a person's update can turn around.
    covered = unit == "none" or all(charge.unit == unit for charge in charges)
    return Budget(epsilon if covered else math.inf, delta)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
