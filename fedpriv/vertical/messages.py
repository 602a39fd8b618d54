"""What passes between a party's command and its own child process. None of it is for the peer."""

from dataclasses import dataclass
from typing import Any

from fedpriv.vertical.fixed_point import Floats
from fedpriv.vertical.holding import Holding
from fedpriv.vertical.job import Job
from fedpriv.vertical.link import Credentials
from fedpriv.vertical.schedule import Indices
from fedpriv.vertical.shares import Share


@dataclass(frozen=True)
class Request:
    job: Job
    rank: int
    holding: Holding
    credentials: Credentials
    endpoint: int | tuple[str, int]
    """The first party's listening descriptor, or the address that the second calls."""
    share: Share | None = None
    """The model to predict with. Without one, the request is to train."""


@dataclass(frozen=True)
class Step:
    done: int
    total: int


@dataclass(frozen=True)
class Status:
    text: str


# A plain string is a note.
News = Step | Status | str


@dataclass(frozen=True)
class Trained:
    share: Share
    metrics: dict[str, float]
    opened: dict[str, Any]
    """The opened weights, by the name of the party whose columns they belong to."""
    train: Indices
    test: Indices
    row_counts: list[int]
    history: list[dict[str, Any]]
    seconds: float
    traffic: int


@dataclass(frozen=True)
class Scored:
    rows: Indices
    scores: Floats | None
    """None at the party that does not hold the labels."""
