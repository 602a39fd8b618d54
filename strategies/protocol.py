"""What fedpriv's messages say, beside Flower's usual arrays, config and metrics."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal, TypeVar

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from fedpriv.errors import FedprivError
from fedpriv.experiment.facts import Facts, Size
from fedpriv.experiment.settings import Count, Experiment, Positive, Section
from fedpriv.experiment.validation import describe_faults
from fedpriv.privacy.plan import Plan, make_plan

# The keys of a message's records. All but RECORD are Flower's conventions.
ARRAYS, CONFIG, METRICS, RECORD = "arrays", "config", "metrics", "fedpriv"
WEIGHT, ROUND, PROXIMAL_MU = "num-examples", "server-round", "proximal-mu"
VALUES = "values"  # The one array of a reply that is not shaped like the model.
USED_UP = "attempt is used up"  # In a site's refusal, it tells a resumed run to go on to the next.

MESSAGE_TYPES = {
    "statistics": MessageType.QUERY,
    "train": MessageType.TRAIN,
    "scores": MessageType.EVALUATE,
}

Parsed = TypeVar("Parsed", bound=Section)


class Introduction(Section):
    """A client's answer to the opening query: a query that carries no request."""

    name: Annotated[str, Field(min_length=1, max_length=200)]
    train_units: Count
    test_units: Size
    labels: list[str]


class Job(Section):
    """All that a client needs to work the plan out for itself."""

    format: Literal[1] = 1
    run: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    experiment: Experiment
    facts: Facts
    names: list[str] = Field(default_factory=list)
    """In the order of the clients' numbers. Simulated clients go by their numbers alone."""


class Statistics(Section):
    mean: list[float]
    noise_std: Annotated[float, Field(ge=0)]

    @property
    def values(self) -> NDArray[np.float64]:
        return np.array(self.mean)


class Request(Section):
    stage: Literal["statistics", "train", "scores"]
    attempt: Count
    """The round. Statistics are attempt 1, and scores carry the round that they follow."""
    clip_norm: Positive | None = None
    members: list[Size] = Field(default_factory=list)
    """Under masks, the numbers of the clients whose messages are summed."""
    statistics: Statistics | None = None


@dataclass(frozen=True)
class Instruction:
    job: Job
    plan: Plan
    request: Request


def request_record(job_json: str, request: Request) -> ConfigRecord:
    return ConfigRecord(
        {"job": job_json, "request": request.model_dump_json(exclude_defaults=True)}
    )


def read_instruction(content: RecordDict) -> Instruction:
    """Parse a message, and refuse what its own plan does not allow."""
    job, plan = _job_and_plan(_text(content, "job"))
    request = _parsed(Request, _text(content, "request"))
    members, clients = request.members, job.facts.clients
    noised_scores = request.stage == "scores" and not plan.shows_exact_values
    if (
        request.attempt > plan.rounds
        or (request.stage == "statistics" and (not plan.has_statistics or request.attempt != 1))
        or (noised_scores and (plan.scores is None or request.attempt != plan.rounds))
    ):
        raise FedprivError(f"The plan has no attempt {request.attempt} at {request.stage}.")
    if plan.experiment.privacy.trust == "distributed" and not (
        plan.fewest_members <= len(members) == len(set(members)) and max(members) < clients
    ):
        raise FedprivError(f"A masked sum needs {plan.fewest_members} different members or more.")
    return Instruction(job, plan, request)


def request_digest(content: RecordDict) -> bytes:
    """Covers all that members must agree on, so masks cancel only if they were told the same."""
    pieces = [_text(content, "job").encode(), _text(content, "request").encode()]
    for record in content.array_records.values():
        pieces += [piece for name, array in record.items() for piece in (name.encode(), array.data)]
    return hashlib.sha256(b"".join(hashlib.sha256(piece).digest() for piece in pieces)).digest()


def is_opening(message: Message) -> bool:
    return message.metadata.message_type == MessageType.QUERY and RECORD not in message.content


def introduction_content(introduction: Introduction) -> RecordDict:
    return RecordDict({RECORD: ConfigRecord({"introduction": introduction.model_dump_json()})})


def read_introduction(content: RecordDict) -> Introduction:
    return _parsed(Introduction, _text(content, "introduction"))


@lru_cache(maxsize=4)
def _job_and_plan(job_json: str) -> tuple[Job, Plan]:
    job = _parsed(Job, job_json)
    try:
        return job, make_plan(job.experiment, job.facts)
    except (ValueError, ArithmeticError) as error:
        raise FedprivError(f"The job gives no plan: {error}.") from error


def _text(content: RecordDict, key: str) -> str:
    text = content.config_records.get(RECORD, ConfigRecord()).get(key)
    if not isinstance(text, str):
        raise FedprivError(f"The message carries no {key}, so it is not from a fedpriv run.")
    return text


def _parsed(schema: type[Parsed], text: str) -> Parsed:
    try:
        return schema.model_validate_json(text)
    except ValidationError as error:
        raise FedprivError(f"A message is malformed: {describe_faults(schema, error)}") from error
