"""A site's model and rows, kept warm between rounds and runs. Only the guard calls it."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from flwr.app import Message, RecordDict

from fedpriv.clients.pool import ClientPool, rehearse
from fedpriv.data.federation import FederatedData, split_site
from fedpriv.data.rows import Rows
from fedpriv.data.tokenising import stand_in_rows
from fedpriv.deployment.ledger import Charge, Refusal
from fedpriv.deployment.models import weights_digest
from fedpriv.deployment.site import Export, Site
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Experiment, Model, Runtime, chosen
from fedpriv.flower.client import Responder, use_statistics
from fedpriv.privacy.plan import Plan
from fedpriv.privacy.statement import privacy_fields, shown_epsilon, statement
from fedpriv.runs.card import write_model_card
from fedpriv.runs.folder import MODEL_FOLDER, staged
from fedpriv.runs.result import Result
from fedpriv.strategies.collecting import reported_metrics
from fedpriv.strategies.layout import named_as
from fedpriv.strategies.protocol import Instruction
from fedpriv.training.adapted_head import AdaptedHead
from fedpriv.training.pretrained import public_name
from fedpriv.training.task import Parameters, Task
from fedpriv.training.tasks import load_task

T = TypeVar("T")


def load_with_rows_apart(
    model: Model, labels: Sequence[str], *, seed: int, runtime: Runtime
) -> Task:
    """A task in which no row's arithmetic depends on another row, to the last bit.

    Kernels round by the shape of a batch. A server can choose weights that blow rounding errors
    up, and one row would then move all the gradients and scores beside it.
    """
    alone = runtime.model_copy(update={"microbatch_size": 1})
    task = load_task(model, labels, seed=seed, runtime=alone)
    head = task.head if isinstance(task, AdaptedHead) else task
    if model.has_head:
        # Its features still come row by row. The rest is one product, which can be exact.
        head.most_rows, head.engine.exact = runtime.microbatch_size, True
    return task


class Workshop:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._warm: dict[str, tuple[object, Any]] = {}

    def split(self, export: Export, experiment: Experiment) -> FederatedData:
        """Columns and classes are the site's own. A job sets only the seed and the hold-out."""
        data = self._site.settings.data.model_copy(update={"holdout": experiment.data.holdout})
        seed, hold_out = experiment.seed, not experiment.scored_at_server
        return self._kept(
            "split",
            (export.digest, data, seed, hold_out),
            lambda: split_site(export.corpus, data, seed=seed, hold_out=hold_out),
        )

    def try_out(self, plan: Plan) -> str:
        """Loads the model and trains it on made-up rows. Returns the digest of its weights."""
        name = chosen(self._model(plan).name)
        rehearse(self._task(plan), plan, stand_in_rows(name, plan.facts.labels))
        return self._kept("weights", name, lambda: weights_digest(name))

    def check_arrays(self, plan: Plan, content: RecordDict) -> Parameters:
        """The model that a message carries, which must be finite and shaped like the site's."""
        own = self._task(plan).initial_parameters()
        try:
            (record,) = content.array_records.values()
            sent = named_as(own, record)
        except (ValueError, FedprivError):
            raise Refusal("arrays", "The message does not hold the model's arrays.") from None
        for name, array in sent.items():
            fits = array.shape == own[name].shape and array.dtype.kind == "f"
            if not (fits and np.abs(array).max(initial=0) <= np.finfo(np.float32).max):
                raise Refusal("arrays", f"{name} has another shape or type, or is not finite.")
        return sent

    def reply(self, export: Export, instruction: Instruction, message: Message) -> Message:
        job, plan = instruction.job, instruction.plan
        task, data = self._task(plan), self.split(export, plan.experiment)
        name, length = chosen(self._model(plan).name), plan.experiment.data.max_length

        def pool() -> ClientPool:
            # Whichever client number a job gives this site, the rows are the same.
            count = len(job.names)
            rows = data.tokenised(name, length)
            return ClientPool(task, rows, [data.train[0]] * count, [data.test[0]] * count)

        warm = self._kept("pool", (task, data, length, job.names), pool)
        responder = Responder(warm, lambda job, _: self._site.keyring(job.names))
        return responder.reply(message, job.names.index(self._site.name))

    def keep(self, instruction: Instruction, content: RecordDict, charge: Charge) -> Path | None:
        """Saves the final model, once, with a statement that the site words for itself."""
        plan, folder = instruction.plan, self._site.folder / "runs" / charge.run[:8]
        if folder.exists():
            return None
        task, own = self._task(plan), self._site.settings.data
        use_statistics(task, instruction.request.statistics)
        lines = statement(plan)
        if plan.epsilon is not None:
            lines.append(
                f"{self._site.name} charged ε = {shown_epsilon(charge.epsilon)} to its ledger. It "
                "has checked what it sent, but not what the server or other sites did with it."
            )
        settings = plan.experiment.settings() | {"model.name": public_name(charge.model)}
        settings |= {"data.text": own.text, "data.label": own.label}
        settings |= {"data.columns": own.columns} if own.columns else {}
        metrics = {k: v for k, v in reported_metrics(content).items() if re.fullmatch(r"\w+", k)}
        folder.parent.mkdir(exist_ok=True)
        with staged(folder) as draft:
            (draft / MODEL_FOLDER).mkdir(parents=True)
            task.export(self.check_arrays(plan, content), draft / MODEL_FOLDER)
            result = Result(draft, metrics, privacy_fields(plan), [], lines, settings)
            result.save()
            write_model_card(result)
            (draft / "statement.txt").write_text("\n\n".join(lines) + "\n", "utf-8")
        return folder

    def _model(self, plan: Plan) -> Model:
        asked = plan.experiment.model
        return asked.model_copy(update={"name": self._site.policy.listed_model(chosen(asked.name))})

    def _task(self, plan: Plan) -> Task:
        model, labels, seed = self._model(plan), plan.facts.labels, plan.experiment.seed
        runtime, length = self._site.settings.runtime, plan.experiment.data.max_length
        load = load_with_rows_apart if plan.experiment.privacy.uses_dpsgd else load_task
        task = self._kept(
            "task", (model, seed, load), lambda: load(model, labels, seed=seed, runtime=runtime)
        )

        def try_longest_row() -> None:
            # Or else a length that the model cannot take would fail only if some row is that long.
            tokens = stand_in_rows(chosen(model.name), labels, length).tokens
            row = Rows.of([np.resize(tokens, length).tolist()], [0] if labels else None)
            task.predict(task.initial_parameters(), task.prepare(row))

        self._kept("length", (task, length), try_longest_row)
        return task

    def _kept(self, slot: str, key: object, make: Callable[[], T]) -> T:
        if slot not in self._warm or self._warm[slot][0] != key:
            self._warm.pop(slot, None)
            self._warm[slot] = key, make()
        value: T = self._warm[slot][1]
        return value
