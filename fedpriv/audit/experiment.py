"""Audit an experiment: attack its training, and hold the result against the ε that it claims."""

import math
from dataclasses import dataclass

import numpy as np

from fedpriv.audit.bound import best_guesses
from fedpriv.data.federation import load_federation
from fedpriv.data.tokenising import load_tokenizer
from fedpriv.errors import FedprivError
from fedpriv.experiment.defaults import with_defaults
from fedpriv.experiment.files import ExperimentSource, Overrides, load_experiment
from fedpriv.experiment.settings import Experiment, chosen
from fedpriv.privacy.plan import Plan, make_plan
from fedpriv.runs.progress import Progress

USUAL_CANARIES, FEWEST_CANARIES, MOST_CANARIES = 2000, 10, 1_000_000
# Unless the canaries are counted out, no more runs are made than this.
MOST_RUNS = {"head": 25, "head+lora": 1, "lora": 1, "full": 1}

# What makes a study into a run on secret rows, with noise keyed by the operating system.
AS_IF_SECRET = {
    "data.public": False,
    "data.public_test": None,
    "federation.partition": None,
    "federation.alpha": None,
    "federation.column": None,
    "evaluation.on": "clients",
    "evaluation.metrics": None,
    "evaluation.every": None,
}


@dataclass(frozen=True)
class Audit:
    unit: str
    trust: str
    claimed_epsilon: float
    delta: float
    lower_bound: float
    """The true ε is at least this, with `confidence`."""
    confidence: float
    ceiling: float
    """The bound that so many canaries would give if the attack made no mistake."""
    canaries: int
    runs: int
    guesses: int
    right_guesses: int

    @property
    def passed(self) -> bool:
        return self.lower_bound <= self.claimed_epsilon

    def __str__(self) -> str:
        if not self.passed:
            verdict = "FAILED: training leaks more than it claims. Do not use it on private data."
        elif self.ceiling <= self.claimed_epsilon:
            verdict = "Inconclusive: too few canaries to contradict this claim. Ask for more."
        else:
            verdict = "Passed: the attack found no more than is claimed. That is no proof."
        return (
            f"Claimed:  ε = {self.claimed_epsilon:.2f} at δ = {self.delta:g}, for each {self.unit}"
            f" under {self.trust} trust\n"
            f"Measured: ε ≥ {self.lower_bound:.2f} with {100 * self.confidence:g}% confidence "
            f"(a flawless attack would show {self.ceiling:.2f})\n"
            f"{self.right_guesses:,} of {self.guesses:,} guesses were right, on "
            f"{self.canaries:,} canaries in {self.runs} run{'s' * (self.runs > 1)}.\n{verdict}"
        )


def audit(
    experiment: ExperimentSource,
    overrides: Overrides | None = None,
    *,
    canaries: int | None = None,
    confidence: float = 0.95,
    quiet: bool = False,
) -> Audit:
    """The data gives only its counts and classes: canaries and blanks take its rows' places."""
    if not 0.5 <= confidence < 1:
        raise FedprivError(f"The confidence must be at least 0.5 and below 1, not {confidence}.")
    if canaries is not None and not FEWEST_CANARIES <= canaries <= MOST_CANARIES:
        raise FedprivError(
            f"An audit takes {FEWEST_CANARIES} to {MOST_CANARIES:,} canaries, not {canaries:,}."
        )
    loaded = load_experiment(experiment, overrides)
    if not loaded.privacy.is_private:
        raise FedprivError('With privacy.unit = "none" no ε is claimed, so none can be audited.')
    with Progress(quiet=quiet) as progress:
        progress.status("Reading the data")
        plan, units = _plan_and_units(loaded)
        return _attack(plan, units, canaries, confidence, progress)


def _plan_and_units(experiment: Experiment) -> tuple[Plan, list[int]]:
    data = load_federation(experiment)
    facts = data.facts
    complete = make_plan(with_defaults(experiment, facts), facts).experiment
    plan = make_plan(load_experiment(complete, AS_IF_SECRET), facts)
    return plan, [1] * facts.clients if experiment.privacy.unit == "client" else data.train_units


def _attack(
    plan: Plan, units: list[int], canaries: int | None, confidence: float, progress: Progress
) -> Audit:
    """Runs have their own canaries and their own noise, so their guesses can be pooled."""
    # These load torch, which a fault in the settings or the data need not wait for.
    from fedpriv.audit.canaries import make_canaries, place_canaries, score_canaries
    from fedpriv.training.tasks import load_task

    experiment, labels = plan.experiment, plan.facts.labels
    progress.status("Loading the model")
    task = load_task(experiment.model, labels, seed=experiment.seed, runtime=experiment.runtime)
    tokenizer = load_tokenizer(chosen(experiment.model.name))
    vocabulary = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.all_special_ids)
    generator = np.random.default_rng(experiment.seed)
    wanted = canaries or USUAL_CANARIES
    most_runs = math.inf if canaries else MOST_RUNS[chosen(experiment.model.tune)]
    scores, included, runs = np.zeros(0), np.zeros(0, np.bool_), 0
    while len(scores) < wanted and runs < most_runs:
        runs += 1
        progress.status(f"Run {runs}: {len(scores):,} of {wanted:,} canaries scored")
        clients = place_canaries(plan, units, wanted - len(scores), task.engine.size, generator)
        planted = make_canaries(clients, vocabulary, len(labels), generator)
        scores = np.append(scores, score_canaries(plan, task, units, planted))
        included = np.append(included, planted.included)

    privacy, delta = experiment.privacy, chosen(experiment.privacy.delta)
    best = best_guesses(scores, included, delta, confidence)
    return Audit(
        unit=privacy.unit,
        trust=chosen(privacy.trust),
        claimed_epsilon=chosen(plan.epsilon),
        delta=delta,
        lower_bound=best.epsilon,
        confidence=confidence,
        ceiling=best_guesses(included.astype(float), included, delta, confidence).epsilon,
        canaries=len(scores),
        runs=runs,
        guesses=best.made,
        right_guesses=best.right,
    )
