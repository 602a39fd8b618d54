"""A plan's guarantee, as data and in plain words."""

import math
from decimal import ROUND_CEILING, Context
from typing import Any

from fedpriv.privacy.plan import Plan

WHAT_IS_HIDDEN = {
    "record": "all that any one row says",
    "person": "all the rows that any one person has at a client",
    "client": "all the data of any one client",
}
NOT_COVERED = {
    "record": "a person who has several rows or is at several clients",
    "person": "a person who is at several clients",
    "client": "a person who is at several clients",
}


def privacy_fields(plan: Plan) -> dict[str, Any]:
    """The `privacy` field of `result.json` and of `fedpriv plan --json`."""
    privacy, study = plan.experiment.privacy, plan.experiment.data.is_study
    fields = {
        "unit": privacy.unit,
        "trust": privacy.trust,
        "epsilon": plan.epsilon,
        "delta": privacy.delta,
        "study": study,
        "protected": privacy.is_private and not study,
    }
    if not plan.training:
        return fields
    worst = plan.training[max(plan.training, key=plan.client_epsilon)]
    return fields | {
        "noise_multiplier": worst.mechanism.noise_multiplier,
        "count_noise_multiplier": worst.mechanism.count_multiplier,
        "sample_rate": worst.mechanism.sample_rate,
        "steps": worst.steps * plan.rounds,
        "clip_norm": privacy.clip_norm,
        "statistics_noise_multiplier": plan.statistics and plan.statistics.noise_multiplier,
        "scores_noise_multiplier": plan.scores and plan.scores.noise_multiplier,
    }


def shown_epsilon(epsilon: float) -> str:
    """Three digits, rounded up: a printed ε is never below the true one."""
    return f"{float(Context(3, ROUND_CEILING).create_decimal(f'{epsilon:.12g}')):g}"


def statement(plan: Plan, *, own_code: bool = False) -> list[str]:
    privacy, epsilon = plan.experiment.privacy, plan.epsilon
    if epsilon is None:
        return _no_guarantee(plan, own_code)
    budget = f"ε = {shown_epsilon(epsilon)}, δ = {privacy.delta:.3g}"
    opening = f"The model and the scores are differentially private, with {budget}."
    if plan.experiment.data.is_study:
        opening = (
            "This is a study on public data, and its model is NOT protected: the noise follows "
            f"from the seed, and the scores are exact. A real run would have {budget}, and the "
            "guarantee below."
        )
    # The best guess between two equally likely data sets, from the definition of (ε, δ).
    guess = 1 - (1 - (privacy.delta or 0)) / (1 + math.exp(min(epsilon, 50)))
    meaning = f"is right at most {math.ceil(1000 * guess) / 10:g}% of the time"
    limits = ["other runs on the same data, whose ε add up", NOT_COVERED[privacy.unit]]
    limits += ["response times, which the server can watch"]
    sizes = "" if privacy.unit == "client" else f"their sizes and where each {privacy.unit} is, "
    if own_code:
        limits += ["client code that passes anything from one client to another, or sends it out"]
    return [
        opening,
        f"Protected: {WHAT_IS_HIDDEN[privacy.unit]}. Somebody who knows all the other data, and "
        f"must guess at even odds whether this was used, {meaning}.",
        f"From whom: {_adversary(plan)}",
        f"Treated as public: the clients, {sizes}the names of columns and labels, the settings, "
        "and any public test rows.",
        f"Not covered: {'; '.join(limits)}.",
    ]


def _adversary(plan: Plan) -> str:
    privacy = plan.experiment.privacy
    if privacy.trust == "local":
        return "everyone outside the client, the server too. Each client adds its own noise."
    if privacy.trust == "distributed":
        return (
            f"everyone outside the client, even the server together with {privacy.colluders} of "
            "the other clients. The clients share the noise, and the server sees only their sum."
        )
    sampled = privacy.unit == "client" and plan.clients_per_round < plan.facts.clients
    return "everyone but the server, which sees each client's update before it adds the noise." + (
        " It must also stay secret which clients were asked in which round." * sampled
    )


def _no_guarantee(plan: Plan, own_code: bool) -> list[str]:
    lines = ["This run is NOT private: no noise was added, and the model may reveal its data."]
    if own_code:
        lines = ["fedpriv added no noise and claims no ε: the model may reveal its data."]
    if plan.experiment.privacy.trust == "distributed":
        lines.append("The clients masked their updates, so the server saw only their sums.")
    return lines
