"""Stands between the server and a site's rows: every request passes the policy and the ledger."""

import hashlib
import logging
import math
from importlib.metadata import version

from flwr.app import Error, Message, RecordDict
from pydantic import ValidationError

from fedpriv.deployment.federation import faults, printable
from fedpriv.deployment.ledger import Budget, Charge, LedgerError, Refusal
from fedpriv.deployment.messages import (
    EXPERIMENT,
    FAILED,
    FINAL,
    OFFER,
    OPEN,
    REFUSED,
    VERSION,
    WEIGHTS,
)
from fedpriv.deployment.site import Site
from fedpriv.deployment.workshop import Workshop
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Experiment, chosen
from fedpriv.flower.internals import to_bytes
from fedpriv.strategies.protocol import (
    RECORD,
    Instruction,
    Introduction,
    Job,
    introduction_content,
    read_instruction,
)

log = logging.getLogger(__name__)

MOST_SITES = 1000
_LONGEST_TEXT = 2**20
_ACCEPTED, _FAILURE = to_bytes(RecordDict()), to_bytes(Error(FAILED, "failed"))


class Guard:
    def __init__(self, site: Site) -> None:
        self._site, self._policy = site, site.policy
        self._export = site.read_export(strict=False)
        self._workshop = Workshop(site)
        self._run = self._last_refusal = ""

    def answer(self, message: Message) -> bytes:
        """The body of the reply. Of a fault, only the name of a rule ever leaves."""
        self._run = ""
        try:
            if not message.has_content():
                raise Refusal("request", "The message has no content.")
            kind = message.metadata.message_type
            # Another version may plan or encode otherwise, which masks would hide.
            if kind in (OPEN, OFFER) and _text(message.content, VERSION) != version("fedpriv"):
                raise Refusal("version", "The server runs another version of fedpriv.")
            if kind == OPEN:
                return self._introduce(message.content)
            instruction = self._vetted(message.content)
            if kind == OFFER:
                return self._consider(instruction, message.content)
            if kind == FINAL:
                return self._keep(instruction, message.content)
            return self._release(instruction, message)
        except Refusal as refusal:
            detail = f"{refusal.rule}: {printable(str(refusal))}"
            log.warning("Refused a request on the rule %s", detail)
            if self._last_refusal != self._run + detail:
                self._site.note("refused", detail, self._run)
            self._last_refusal = self._run + detail
            return to_bytes(Error(REFUSED, refusal.rule))
        except LedgerError:
            raise
        except Exception as error:
            return self._failed(error)

    def _introduce(self, content: RecordDict) -> bytes:
        try:
            experiment = Experiment.model_validate_json(_text(content, EXPERIMENT))
        except ValidationError as error:
            raise Refusal("request", f"The settings cannot be read: {faults(error)}") from None
        self._check_settings(experiment)
        self._export = self._site.read_export(strict=False)
        for note in self._export.corpus.notes:
            log.warning("%s", note)
        units, held_out = self._counts(experiment)
        labels = list(self._export.corpus.classes)
        introduction = Introduction(
            name=self._site.name, train_units=units, test_units=held_out, labels=labels
        )
        return to_bytes(introduction_content(introduction))

    def _counts(self, experiment: Experiment) -> tuple[int, int]:
        """Of the units that train and that score. A site that is the unit hides its size."""
        if self._policy.unit == "client":
            return 1, int(not experiment.scored_at_server)
        data = self._workshop.split(self._export, experiment)
        return data.train_units[0], data.test_units[0]

    def _consider(self, instruction: Instruction, content: RecordDict) -> bytes:
        """Costs nothing and may be asked without end, so no private row takes part."""
        charge = self._charge(instruction)
        self._site.ledger.check(charge, self._policy.budget)
        if self._workshop.try_out(instruction.plan) != _text(content, WEIGHTS):
            raise Refusal("weights", f"The server has another revision of {charge.model}.")
        log.info("Accepted a job: %s, ε = %.4g.", charge.model, charge.epsilon)
        return _ACCEPTED

    def _release(self, instruction: Instruction, message: Message) -> bytes:
        charge, request = self._charge(instruction), instruction.request
        self._workshop.check_arrays(instruction.plan, message.content)

        def compute() -> bytes:
            # A failure uses the attempt up too, or the server could probe the rows for free.
            try:
                return to_bytes(self._workshop.reply(self._export, instruction, message).content)
            except Exception as error:
                return self._failed(error)

        reply = self._site.ledger.answer(
            charge,
            self._policy.budget,
            stage=request.stage,
            attempt=request.attempt,
            request=hashlib.sha256(to_bytes(message.content)).hexdigest(),
            compute=compute,
        )
        what = f"round {request.attempt}/{instruction.plan.rounds}"
        log.info("Run %s: %s.", charge.run[:8], what if request.stage == "train" else request.stage)
        return reply

    def _keep(self, instruction: Instruction, content: RecordDict) -> bytes:
        job = instruction.job
        charges = [entry.charge for entry in self._site.ledger.entries()]
        charge = next((c for c in charges if (c.run, c.job) == (job.run, _digest(job))), None)
        if charge is None:
            raise Refusal("stranger", "A model came from a run that this site was not in.")
        self._workshop.check_arrays(instruction.plan, content)
        if folder := self._workshop.keep(instruction, content, charge):
            log.info("Run %s has finished. Its model is in %s.", job.run[:8], folder)
            self._site.note("finished", f"the model is in {folder}", job.run)
        return _ACCEPTED

    def _vetted(self, content: RecordDict) -> Instruction:
        """The checks that need no plan come first, since making one takes time."""
        try:
            job = Job.model_validate_json(_text(content, "job"))
        except ValidationError as error:
            raise Refusal("request", f"The job cannot be read: {faults(error)}") from None
        self._run, names = job.run, job.names
        self._check_settings(job.experiment)
        if tuple(job.facts.labels) != self._export.corpus.classes:
            raise Refusal("labels", f"The job's classes are {job.facts.labels}.")
        if not (
            self._site.name in names
            and len(set(names)) == len(names) == job.facts.clients <= MOST_SITES
        ):
            raise Refusal("members", "The job must name this site, and each client once.")
        if job.experiment.training.learning_rate is None:
            raise Refusal("request", "The job has no training.learning_rate.")
        _text(content, "request")
        try:
            return read_instruction(content)
        except FedprivError as error:
            raise Refusal("plan", str(error)) from None

    def _check_settings(self, experiment: Experiment) -> None:
        if experiment.data.is_study:
            raise Refusal("study", "The job is a study, whose noise anybody could take out.")
        privacy, labels = experiment.privacy, self._site.settings.data.labels
        self._policy.check_promise(privacy.unit, privacy.trust)
        self._policy.listed_model(experiment.model.name or "")
        classifies = experiment.model.task == "classification"
        if experiment.data.labels != labels or classifies != bool(labels):
            raise Refusal("labels", f"The job's classes are {experiment.data.labels}.")

    def _charge(self, instruction: Instruction) -> Charge:
        """What the run costs this site, from its own plan and its own count of its units."""
        job, plan, policy = instruction.job, instruction.plan, self._policy
        privacy, members = plan.experiment.privacy, instruction.request.members
        units, held_out = self._counts(plan.experiment)
        if units not in plan.facts.sizes or held_out > plan.facts.test_units:
            raise Refusal("counts", f"This site trains on {units} units and scores {held_out}.")
        cost = Budget(math.inf, 0.0)
        if privacy.is_private:
            cost = Budget(plan.client_epsilon(units, credit_sampling=False), chosen(privacy.delta))
        policy.check_cost(cost)
        if privacy.trust == "central":
            policy.check_members(job.facts.clients)
        if privacy.trust == "distributed":
            policy.check_members(len(members))
            if job.names.index(self._site.name) not in members:
                raise Refusal("members", "This site is not among the attempt's members.")
            if privacy.is_private:
                policy.check_colluders(chosen(privacy.colluders))
            self._site.keyring(job.names)
        return Charge(
            run=job.run,
            job=_digest(job),
            export=self._export.digest,
            model=policy.listed_model(chosen(plan.experiment.model.name)),
            unit=privacy.unit,
            trust=privacy.trust or "local",
            **cost._asdict(),
        )

    def _failed(self, error: Exception) -> bytes:
        log.error("Failed: %s", error, exc_info=not isinstance(error, FedprivError))
        self._site.note("failed", "the details are in the site's log", self._run)
        return _FAILURE


def _text(content: RecordDict, key: str) -> str:
    text = content.config_records[RECORD].get(key) if RECORD in content.config_records else None
    if not isinstance(text, str) or len(text) > _LONGEST_TEXT:
        raise Refusal("request", f"The message has no {key} of at most 1 MiB.")
    return text


def _digest(job: Job) -> str:
    return hashlib.sha256(job.model_dump_json().encode()).hexdigest()
