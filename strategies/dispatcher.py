"""The server's side of a plan: whom to ask, what to ask them, and what may be released."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedpriv.errors import FedprivError
from fedpriv.privacy.aggregation import Released, Stage, plan_aggregation
from fedpriv.privacy.plan import Plan
from fedpriv.privacy.randomness import Randomness
from fedpriv.strategies.collecting import Collected, Collector, gather
from fedpriv.strategies.layout import Layout
from fedpriv.strategies.protocol import (
    ARRAYS,
    CONFIG,
    MESSAGE_TYPES,
    RECORD,
    USED_UP,
    Job,
    Request,
    Statistics,
    request_record,
)

# Under DP-FedAvg, a job counts as broken once this many clients have failed and none succeeded.
FAILURES_OF_A_BROKEN_JOB = 20


@dataclass(frozen=True)
class Attempt:
    stage: Stage
    number: int
    messages: list[Message]
    collector: Collector


@dataclass
class Dispatcher:
    plan: Plan
    nodes: Sequence[int]
    """Node ids, by client number."""
    job: Job | None = None
    """None when the clients run their user's own code, and know nothing of plans."""
    timeout: float | None = 3600.0
    statistics: Statistics | None = None
    clip_norm: float | None = None
    """Where an adaptive bound has moved to."""
    failures: dict[int, str] = field(default_factory=dict)
    """Of the last attempt, as far as they may be shown."""
    skipped: bool = False
    """Whether the last attempt gave nothing."""

    def __post_init__(self) -> None:
        self._job_json = self.job.model_dump_json(exclude_none=True) if self.job else ""
        self.clip_norm = self.plan.bound(self.clip_norm)
        self._last_round = 0
        self._spoilers: set[int] = set()
        self._only_failures: dict[int, str] | None = {}

    @property
    def hides_cohort(self) -> bool:
        privacy = self.plan.experiment.privacy
        return privacy.unit == "client" and privacy.trust == "central"

    def randomness(self, purpose: str, number: int) -> Randomness:
        if self.plan.shows_exact_values:
            return Randomness.seeded(self.plan.experiment.seed, "server", purpose, number)
        return Randomness.secret()

    def record(self, stage: Stage, number: int, members: Sequence[int] = ()) -> ConfigRecord:
        request = Request(
            stage=stage,
            attempt=number,
            clip_norm=self.clip_norm,
            members=list(members),
            statistics=self.statistics,
        )
        return request_record(self._job_json, request)

    def attempt(
        self,
        grid: Grid,
        stage: Stage,
        number: int,
        arrays: ArrayRecord,
        *,
        size: int | None = None,
        config: ConfigRecord | None = None,
    ) -> Attempt:
        """`size` is that of a reply, unless it is the model's."""
        if stage == "train" and self.plan.experiment.privacy.is_private:
            if not self._last_round < number <= self.plan.rounds:
                raise FedprivError(
                    f"The budget covers rounds 1 to {self.plan.rounds}, once each and in order, "
                    f"so round {number} cannot follow round {self._last_round}."
                )
            self._last_round = number
        clients = self._choose(grid, stage, number)
        masked = self.plan.experiment.privacy.trust == "distributed"
        content = RecordDict({ARRAYS: arrays, CONFIG: config or ConfigRecord()})
        if self.job is not None:
            content[RECORD] = self.record(stage, number, clients if masked else ())
        layout = Layout.of(arrays)
        aggregation = plan_aggregation(
            self.plan,
            stage,
            size or layout.size,
            self.clip_norm,
            len(clients),
            own_code=not self.job,
        )
        sends_models = stage == "train" and not self.plan.sends_gradients and not masked
        kind = MESSAGE_TYPES[stage]
        messages = [Message(content, self.nodes[client], kind) for client in clients]
        collector = Collector(aggregation, layout if sends_models else None)
        return Attempt(stage, number, messages, collector)

    def run(self, grid: Grid, attempt: Attempt) -> Released | None:
        messages = attempt.messages
        if attempt.stage == "train":
            messages = self.after_dropout(messages, attempt.number)
        return self.release(attempt, gather(grid, messages, attempt.collector, self.timeout))

    def gather_statistics(self, grid: Grid, arrays: ArrayRecord, size: int) -> None:
        """They go out with every later request. If a masked sum fails, there are none."""
        if released := self.run(grid, self.attempt(grid, "statistics", 1, arrays, size=size)):
            mean, noise_std = released.mean.tolist(), released.variance**0.5
            self.statistics = Statistics(mean=mean, noise_std=noise_std)

    def release(self, attempt: Attempt, collected: Collected) -> Released | None:
        """None if the attempt gave nothing. It is used up all the same."""
        self.check(attempt.stage, attempt.number, collected.answered, collected.failures)
        aggregation = attempt.collector.aggregation
        self._spoilers |= collected.malformed
        released = None
        # Masks cancel only in the sum over every member.
        if aggregation.ring is None or collected.answered == len(attempt.messages):
            randomness = self.randomness(attempt.stage, attempt.number)
            released = aggregation.release(collected.total, randomness)
        self.skipped = released is None
        if released is not None and attempt.stage == "train":
            self.clip_norm = self.plan.bound(released.clip_norm)
        return released

    def after_dropout(self, messages: list[Message], number: int) -> list[Message]:
        rate = self.plan.experiment.federation.dropout
        if not rate:
            return messages
        dropped = self.randomness("dropout", number).bernoulli(len(messages), rate)
        return [message for message, gone in zip(messages, dropped, strict=True) if not gone]

    def check(self, stage: Stage, number: int, answered: int, failures: dict[int, str]) -> None:
        """Stop a job that fails everywhere, so that it cannot pass as a result."""
        self.failures = {} if self.hides_cohort and not self.plan.shows_exact_values else failures
        if self.hides_cohort:
            # A round without answers must look like any other, so judge the whole run so far.
            if answered or self._only_failures is None:
                self._only_failures = None
                return
            self._only_failures = failures = self._only_failures | failures
            enough = min(FAILURES_OF_A_BROKEN_JOB, len(self.nodes))
            if len(failures) < enough and number < self.plan.rounds:
                return
        reasons = [reason for reason in failures.values() if USED_UP not in reason]
        if reasons and len(reasons) == len(failures) and not answered:
            when = f"in round {number}" if stage == "train" else f"when asked for {stage}"
            raise FedprivError(f"Every client failed {when}: {max(reasons, key=reasons.count)}")

    def _choose(self, grid: Grid, stage: Stage, number: int) -> list[int]:
        plan, randomness = self.plan, self.randomness("cohort", number)
        if self.hides_cohort and stage == "train":
            return [int(client) for client in plan.schedule(0).mechanism.draw(randomness)]
        clients = np.arange(len(self.nodes))
        if plan.experiment.privacy.trust == "distributed":
            connected = set(grid.get_node_ids()) - self._spoilers
            clients = clients[[node in connected for node in self.nodes]]
            if len(clients) < plan.fewest_members:
                raise FedprivError(
                    f"A masked sum needs {plan.fewest_members} clients, but only {len(clients)} "
                    "are connected. Resume the run when more are."
                )
        if stage == "train" and plan.clients_per_round < len(clients):
            drawn = np.argpartition(randomness.words(len(clients)), plan.clients_per_round)
            clients = np.sort(clients[drawn[: plan.clients_per_round]])
        return [int(client) for client in clients]
