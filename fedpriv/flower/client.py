"""Answers the server for fedpriv's clients. The plan's client-side steps are applied here."""

from collections.abc import Callable, Sequence
from typing import cast

from flwr.app import Message, MetricRecord, RecordDict

from fedpriv.clients.huggingface import DPSGDClient, HuggingFaceClient, Pieces
from fedpriv.clients.pool import ClientPool
from fedpriv.clients.summaries import Summarising
from fedpriv.errors import FedprivError
from fedpriv.flower.numpy_client import fit_reply
from fedpriv.privacy.aggregation import CLIP_NORM, Parts, Vector, plan_aggregation
from fedpriv.privacy.masking import Keyring
from fedpriv.strategies.collecting import Collected, Collector
from fedpriv.strategies.layout import named_as, to_record
from fedpriv.strategies.protocol import (
    ARRAYS,
    METRICS,
    ROUND,
    VALUES,
    WEIGHT,
    Instruction,
    Job,
    Statistics,
    read_instruction,
    request_digest,
)
from fedpriv.training.task import Parameters, Task


def simulated_keyring(job: Job, client: int) -> Keyring:
    """One machine plays everybody in a simulation, so its mask keys need be no secret."""
    return Keyring.simulated(job.run.encode(), client)


def use_statistics(task: Task, statistics: Statistics | None) -> None:
    """Called for each request: a site's task outlives a run, and the next one may have none."""
    if isinstance(task, Summarising):
        mean = None if statistics is None else statistics.values
        task.use_statistics(mean, statistics.noise_std if statistics else 0.0)


class Responder:
    def __init__(
        self, pool: ClientPool, keyring: Callable[[Job, int], Keyring] = simulated_keyring
    ) -> None:
        self._pool, self._keyring = pool, keyring

    def reply(self, message: Message, index: int = 0) -> Message:
        """Answer as the pool's client `index`. A failure is raised; its text may be private."""
        instruction, parameters = self._read(message.content)
        plan, request = instruction.plan, instruction.request
        (client,) = self._pool.clients(plan, [index])
        masked = plan.experiment.privacy.trust == "distributed"
        if request.stage == "train" and not (masked or plan.sends_gradients):
            bound = {CLIP_NORM: request.clip_norm} if request.clip_norm else {}
            return fit_reply(client, message, parameters, {ROUND: request.attempt, **bound})
        ((_, parts),) = _computed([client], instruction, parameters)
        values, metrics = parts.vectors[0], {k: float(v[0]) for k, v in parts.metrics.items()}
        if masked:
            values, metrics = self._masked(client, parts, instruction, message.content), {}
        whole_client = plan.experiment.privacy.unit == "client" and not plan.shows_exact_values
        weight = 1.0 if whole_client else float(parts.weights[0])
        report = MetricRecord({**metrics, WEIGHT: weight})
        content = RecordDict({ARRAYS: to_record({VALUES: values}), METRICS: report})
        return Message(content, reply_to=message)

    def fold(
        self, messages: Sequence[Message], indices: Sequence[int], collector: Collector
    ) -> Collected:
        """Do for the server what it would do with the replies, for a whole cohort side by side."""
        instruction, parameters = self._read(messages[0].content)
        clients, collected = self._pool.clients(instruction.plan, indices), collector.empty()
        for positions, parts in _computed(clients, instruction, parameters):
            nodes = [messages[position].metadata.dst_node_id for position in positions]
            collected.add(collector.collect_parts(nodes, parts))
        return collected

    def _read(self, content: RecordDict) -> tuple[Instruction, Parameters]:
        instruction, task = read_instruction(content), self._pool.task
        if len(content.array_records) != 1:
            raise FedprivError("A message must hold exactly one ArrayRecord, the model.")
        sent = named_as(task.engine.parameters, next(iter(content.array_records.values())))
        use_statistics(task, instruction.request.statistics)
        return instruction, sent

    def _masked(
        self, client: HuggingFaceClient, parts: Parts, instruction: Instruction, content: RecordDict
    ) -> Vector:
        plan, request = instruction.plan, instruction.request
        aggregation = plan_aggregation(
            plan, request.stage, parts.vectors.shape[1], request.clip_norm, len(request.members)
        )
        randomness = client.randomness(f"{request.stage} share", request.attempt)
        encoded = aggregation.encode(aggregation.contribute(parts), randomness)
        colluders = plan.experiment.privacy.colluders or 0
        keyring = self._keyring(instruction.job, client.number)
        return keyring.mask(encoded, request.members, request_digest(content), colluders=colluders)


def _computed(
    clients: Sequence[HuggingFaceClient], instruction: Instruction, parameters: Parameters
) -> Pieces:
    request = instruction.request
    if request.stage != "train":
        return (
            ([position], client.summary(request.stage, parameters, request.attempt))
            for position, client in enumerate(clients)
        )
    if instruction.plan.sends_gradients:
        private = cast(Sequence[DPSGDClient], clients)
        return DPSGDClient.step_cohort(private, parameters, request.attempt, request.clip_norm)
    return clients[0].fit_cohort(clients, parameters, request.attempt, request.clip_norm)
