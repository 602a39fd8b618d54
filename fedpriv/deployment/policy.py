"""What a site's operator allows, as site.toml states it, and the rules that a job is held to."""

import math
import re
from pathlib import PurePath
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedpriv.deployment.federation import SiteName
from fedpriv.deployment.ledger import Budget, Refusal
from fedpriv.experiment.settings import Data, Name, Names, Positive, Runtime, Section

# All that a server ever learns of a refusal is one of these keys.
RULES = {
    "version": "it runs another version of fedpriv",
    "request": "it cannot read the request",
    "study": "it never takes part in a study on public data",
    "unit": "its policy protects another privacy.unit",
    "trust": "its policy does not allow this privacy.trust",
    "epsilon": "its policy allows a smaller ε in a run",
    "delta": "its policy allows a smaller δ in a run",
    "budget": "what is left of its budget does not cover the run",
    "model": "its policy does not list this model",
    "weights": "its copy of the model has other weights than the coordinator's",
    "labels": "it has other data.labels, or has them in another order",
    "counts": "the job misstates how many units it holds",
    "members": "its policy asks for more members",
    "colluders": "its policy asks for a larger privacy.colluders",
    "keys": "it has not pinned the keys of all members (`fedpriv site join --fingerprint`)",
    "plan": "the request is not in the plan that the site works out from the job",
    "arrays": "the model in the request has other shapes, or is not finite",
    "attempt": "the attempt is used up",
    "stranger": "it took no part in this run",
    "job-changed": "the run was begun with other settings",
    "data-changed": "the run was begun on another export of its rows",
}

# How a file is read is the site's business. The rest of [data] comes with each job.
OWN_DATA_SETTINGS = frozenset(
    {"source", "text", "label", "labels", "person", "columns", "encoding", "delimiter", "sheet"}
)

Probability = Annotated[float, Field(gt=0, lt=1)]


class Policy(Section):
    models: Names
    """The models that may run here: Hub ids, or absolute paths of folders on this machine."""
    unit: Literal["record", "person", "client", "none"] = "record"
    """What a job must protect. With "none", jobs with no guarantee at all are accepted."""
    trust: Annotated[list[Literal["local", "distributed", "central"]], Field(min_length=1)] = Field(
        default=["local"]
    )
    """Who may add the noise. "central" sends the server updates with no noise on them."""
    epsilon: Positive = 3.0
    """The largest ε of one run."""
    delta: Probability = 1e-5
    """The largest δ of one run."""
    total_epsilon: Positive = 3.0
    """The largest sum of all runs' ε."""
    total_delta: Probability = 1e-4
    """The largest sum of all runs' δ."""
    fewest_members: Annotated[int, Field(ge=1)] = 3
    """Where sites share the noise or trust the server: the smallest sum that this site joins."""
    colluders: Annotated[int, Field(ge=0)] = 1
    """Under distributed trust: how many other sites may side with the server, with ε intact."""

    @field_validator("models")
    @classmethod
    def _no_relative_folder(cls, models: list[str]) -> list[str]:
        for model in models:
            if not (PurePath(model).is_absolute() or re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model)):
                raise ValueError(f"{model!r} is neither a Hub id nor a folder's absolute path.")
        return models

    @model_validator(mode="after")
    def _admits_some_job(self) -> Self:
        if self.unit == "client" and self.trust == ["local"]:
            raise ValueError('unit = "client" needs "distributed" or "central" in trust.')
        return self

    @property
    def budget(self) -> Budget:
        if self.unit == "none":
            return Budget(math.inf, math.inf)
        return Budget(self.total_epsilon, self.total_delta)

    def listed_model(self, asked: str) -> str:
        """The entry that a job's model stands for. What the server wrote is never opened."""
        if asked in self.models:
            return asked
        # A folder travels under its last part, on either side.
        for entry in self.models:
            path = PurePath(entry)
            if path.name == (asked.rpartition("/")[2] if path.is_absolute() else asked):
                return entry
        raise Refusal("model", f"The model {asked!r} is not in policy.models.")

    def check_promise(self, unit: str, trust: str | None) -> None:
        if unit != self.unit:
            raise Refusal("unit", f'The job protects "{unit}"; the policy asks for "{self.unit}".')
        # With no noise, only masks can be asked for: a policy without "local" insists on them.
        if (trust or "local") not in self.trust:
            raise Refusal("trust", f'The job\'s trust is "{trust}"; policy.trust is {self.trust}.')

    def check_cost(self, cost: Budget) -> None:
        if self.unit == "none":
            return
        if not cost.epsilon <= self.epsilon:
            raise Refusal("epsilon", f"The run has ε = {cost.epsilon:.6g}, over {self.epsilon:g}.")
        if not cost.delta <= self.delta:
            raise Refusal("delta", f"The run has δ = {cost.delta:.3g}, over {self.delta:g}.")

    def check_members(self, members: int) -> None:
        if members < self.fewest_members:
            raise Refusal("members", f"{members} members are fewer than {self.fewest_members}.")

    def check_colluders(self, colluders: int) -> None:
        if colluders < self.colluders:
            raise Refusal(
                "colluders", f"The job withstands {colluders} colluders, not {self.colluders}."
            )


class LedgerSettings(Section):
    name: SiteName
    """a short name, which owns the budget. Keep it for every export about the same people."""
    folder: Name = "ledgers"
    """Sites that name the same folder and name share one budget."""


class SiteSettings(Section):
    format: Literal[1] = 1
    name: SiteName
    """up to 63 of a-z, 0-9, - and _, starting with a letter or digit."""
    data: Data
    policy: Policy
    ledger: LedgerSettings
    runtime: Runtime = Runtime()

    @field_validator("data")
    @classmethod
    def _only_how_to_read(cls, data: Data) -> Data:
        if foreign := sorted(data.model_fields_set - OWN_DATA_SETTINGS):
            raise ValueError(f"{', '.join(foreign)} is not a setting of a site. Remove it.")
        return data

    @model_validator(mode="after")
    def _person_goes_with_its_unit(self) -> Self:
        if (self.policy.unit == "person") != (self.data.person is not None):
            raise ValueError('data.person and policy.unit = "person" go together. Set both.')
        return self
