"""The job file that both parties hold. `None` means that fedpriv chooses, or that it is unused."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Name, Names, Section
from fedpriv.experiment.validation import read_toml, validated

PARTY_NAME = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$"


class Party(Section):
    name: Annotated[str, Field(pattern=PARTY_NAME)]
    """a name of letters, digits, - and _."""
    certificate: Name | None = None
    """The party's certificate, relative to the job file. NAME.pem if left out."""
    id: Name = "id"
    """The column that identifies a row."""
    label: Name | None = None
    """The label column, at the one party that holds it."""
    positive: Name | None = None
    """The label whose probability is the score. The later one in sorted order if left out."""
    features: list[Name] | None = None
    """The columns to train on. All but the id and the label if left out."""
    categorical: list[Name] = Field(default_factory=list)
    """Columns to read as categories even though they hold numbers."""
    standardize: bool = True
    """Whether to bring numbers to mean 0 and deviation 1."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a table whose numbers can be read both ways."""
    columns: Names | None = None
    """Column names, for a file with no header."""
    encoding: Name = "utf-8"
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    sheet: Name | None = None

    @model_validator(mode="after")
    def _positive_needs_a_label(self) -> Self:
        if self.positive is not None and self.label is None:
            raise ValueError("`positive` belongs with the party that has a `label`.")
        return self


class Training(Section):
    optimizer: Literal["whitened", "sgd"] = "whitened"
    """Nesterov steps on columns that each party has decorrelated, or plain gradient steps."""
    epochs: Annotated[int, Field(ge=1, le=1000)] | None = None
    batch_size: Annotated[int, Field(ge=16, le=16_384)] = 2048
    """The most rows in a batch. Batches are made equal in size."""
    learning_rate: Annotated[float, Field(ge=1e-4, le=10)] | None = None
    l2: Annotated[float, Field(ge=0, le=1e4)] = 1.0
    """The penalty on the summed loss is l2 / 2 times the squared weights: scikit-learn's 1 / C."""
    class_weight: Literal["balanced"] | Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    """How much more a positive row counts than a negative one."""


class Job(Section):
    address: Name
    """HOST:PORT, where the first party listens and the second connects."""
    first: Party
    second: Party
    training: Training = Training()
    open: Literal["nothing", "own", "model"] = "nothing"
    """Which weights a party sees: none, those of its own columns, or all."""
    test_fraction: Annotated[float, Field(ge=0, le=0.9)] | None = None
    """The share of rows held out. If left out a fifth, up to 20,000, and none if under 20."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    """Chooses the held-out rows and the batches. No key or mask depends on it."""
    timeout: Annotated[float, Field(ge=1, le=86_400)] = 120.0
    """Seconds to wait for a peer that is absent or silent."""

    @field_validator("address")
    @classmethod
    def _host_and_port(cls, address: str) -> str:
        try:
            host_and_port(address)
        except FedprivError as error:
            raise ValueError(str(error)) from None
        return address

    @model_validator(mode="after")
    def _two_parties_one_label(self) -> Self:
        if self.first.name.lower() == self.second.name.lower():
            raise ValueError("first.name and second.name must differ.")
        if (self.first.label is None) == (self.second.label is None):
            raise ValueError("Set exactly one of first.label and second.label.")
        return self

    @property
    def parties(self) -> tuple[Party, Party]:
        """A party's position here is its rank."""
        return self.first, self.second

    @property
    def label_holder(self) -> int:
        return int(self.first.label is None)

    def rank_of(self, name: str) -> int:
        names = [party.name for party in self.parties]
        if name not in names:
            raise FedprivError(f"The job's parties are {' and '.join(names)}, not {name!r}.")
        return names.index(name)

    def shared(self) -> dict[str, Any]:
        """What the parties must agree on. Paths may differ between their machines."""
        own_paths = {"first": {"certificate"}, "second": {"certificate"}}
        return self.model_dump(exclude=own_paths, exclude_none=True)

    def settings(self) -> dict[str, Any]:
        """The same by dotted key."""
        settings: dict[str, Any] = {}
        for name, value in self.shared().items():
            inner = value.items() if isinstance(value, dict) else [("", value)]
            settings |= {f"{name}.{key}".rstrip("."): item for key, item in inner}
        return settings


def load_job(path: str | os.PathLike[str]) -> Job:
    """Read a job file, and make its certificates' paths absolute."""
    path = Path(path).expanduser().absolute()
    job = validated(Job, read_toml(path))
    anchored = {}
    for side, party in zip(("first", "second"), job.parties, strict=True):
        certificate = path.parent / os.path.expanduser(party.certificate or f"{party.name}.pem")
        anchored[side] = party.model_copy(update={"certificate": str(certificate)})
    return job.model_copy(update=anchored)


def job_from(settings: Mapping[str, Any]) -> Job:
    """A job from dotted keys. None leaves a setting out."""
    values: dict[str, Any] = {}
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if value is None:
            continue
        if dot and isinstance(values.setdefault(section, {}), dict):
            values[section][name] = value
        else:
            values[key] = value
    return validated(Job, values)


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise FedprivError(f"{address!r} should be HOST:PORT, such as bank.example.org:7411.")
