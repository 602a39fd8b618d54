"""What `fedpriv plan` shows: the plan, and whether its signal can be heard over its noise."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedpriv.data.federation import load_federation
from fedpriv.data.placement import CLIENTS, HOLDOUT
from fedpriv.errors import FedprivError
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import shared_settings
from fedpriv.experiment.model_size import estimate_size
from fedpriv.experiment.settings import Experiment
from fedpriv.privacy.plan import Plan, plan_with_defaults
from fedpriv.privacy.statement import privacy_fields, shown_epsilon, statement

HOPELESS, WEAK = 1.0, 4.0  # Signal-to-noise ratios.
KINDS_SHOWN = 12


@dataclass(frozen=True, repr=False)
class Outlook:
    plan: Plan
    trainable: int | None
    """Roughly, from the model's config. None if that cannot be had."""
    notes: Sequence[str] = ()
    """About the files, for their holder's eyes only."""

    @property
    def privacy(self) -> dict[str, Any]:
        return privacy_fields(self.plan)

    @property
    def signal_to_noise(self) -> float | None:
        """Over the whole run: all contributions pulling one way, against the noise's length."""
        plan = self.plan
        if not (plan.training and self.trainable):
            return None
        privacy, signal, variance = plan.experiment.privacy, 0.0, 0.0
        central_draw = privacy.unit == "client" and privacy.trust == "central"
        asked = 1.0 if central_draw else plan.clients_per_round / plan.facts.clients
        for units, schedule in plan.training.items():
            steps = schedule.steps * plan.rounds
            clients = asked * (1 if privacy.unit == "client" else plan.facts.sizes[units])
            signal += clients * steps * schedule.mechanism.expected_size
            noise = steps * schedule.mechanism.noise_multiplier**2
            variance = variance + clients * noise if privacy.trust == "local" else noise
        if privacy.trust == "distributed":
            variance /= 1 - (privacy.colluders or 0) / plan.clients_per_round
        return signal / math.sqrt(variance * self.trainable)

    @property
    def verdict(self) -> str | None:
        ratio = self.signal_to_noise
        if ratio is None:
            return None
        return "hopeless" if ratio < HOPELESS else "weak" if ratio < WEAK else "promising"

    @property
    def advice(self) -> list[str]:
        if self.verdict in (None, "promising"):
            return []
        experiment, clients = self.plan.experiment, self.plan.facts.clients
        privacy, more = experiment.privacy, WEAK / (self.signal_to_noise or WEAK)
        units = {"record": "rows", "person": "persons", "client": "clients"}[privacy.unit]
        advice = [f"about {math.ceil(more):,} times as many {units}", "a larger privacy.epsilon"]
        if privacy.trust == "local" and clients > 2:
            gain = f"up to {math.sqrt(clients):.1f} times less noise"
            advice.insert(0, f'privacy.trust = "distributed", for {gain}')
        smaller = "head" if experiment.model.task == "classification" else "lora"
        if experiment.model.tune != smaller:
            advice.insert(0, f'model.tune = "{smaller}", which has fewer weights to noise')
        if privacy.unit == "client":
            advice.append('privacy.unit = "person" or "record", if that is protection enough')
        return advice

    def clients(self) -> list[dict[str, Any]]:
        """One entry for each size of client."""
        plan = self.plan
        return [
            {
                "units": units,
                "clients": count,
                "sample_rate": (schedule := plan.schedule(units)).mechanism.sample_rate,
                "steps": schedule.steps * plan.rounds,
                "noise_multiplier": schedule.mechanism.noise_multiplier,
                "epsilon": plan.client_epsilon(units),
            }
            for units, count in (plan.facts.sizes.items() if plan.training else ())
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": 1,
            "privacy": self.privacy,
            "clients": self.clients(),
            "signal_to_noise": self.signal_to_noise,
            "verdict": self.verdict,
            "advice": self.advice,
            "statement": statement(self.plan),
            "settings": shared_settings(self.plan.experiment),
        }

    def __repr__(self) -> str:
        sections = [
            self.notes,
            self._work(),
            self._table(),
            self._prospects(),
            statement(self.plan),
        ]
        return "\n\n".join(
            "\n".join(textwrap.fill(line, 100) for line in lines) for lines in sections if lines
        )

    def _work(self) -> list[str]:
        plan, experiment = self.plan, self.plan.experiment
        settings = experiment.settings().items()
        training = [f"{k[9:]} {v}" for k, v in settings if k.startswith("training.") and v]
        lines = [
            f"Model       {experiment.model.name} ({experiment.model.tune})",
            f"Federation  clients {plan.facts.clients:,}, per round {plan.clients_per_round:,}, "
            f"rounds {plan.rounds}, strategy {experiment.federation.strategy}",
            f"Training    {', '.join(training)}",
        ]
        if plan.training:
            privacy = experiment.privacy
            lines.append(f"Bound       clip_norm {privacy.clip_norm:g}, {privacy.clipping}")
        for name, release in {"Statistics": plan.statistics, "Scores": plan.scores}.items():
            if release is not None:
                lines.append(f"{name:<12}once, noise multiplier {release.noise_multiplier:.4g}")
        return lines

    def _table(self) -> list[str]:
        kinds = self.clients()
        lines = [
            f"{k['clients']:>7,}  {k['units']:>9,}  {k['sample_rate']:>11.4g}  {k['steps']:>7,}  "
            f"{k['noise_multiplier']:>16.4g}  {shown_epsilon(k['epsilon'])}"
            for k in kinds
        ]
        if len(lines) > KINDS_SHOWN:
            lines[KINDS_SHOWN // 2 : -KINDS_SHOWN // 2] = ["    ... --json lists every size"]
        header = "Clients      Units  Sample rate    Steps  Noise multiplier  ε"
        return [header, *lines] if lines else []

    def _prospects(self) -> list[str]:
        if self.verdict is None:
            name = self.plan.experiment.model.name
            unknown = f"No config was found for {name}: check the name. The signal is unknown."
            return [unknown] if self.plan.training else []
        meaning = {
            "hopeless": "the noise will drown what the data can teach",
            "weak": "expect a model well below one trained without privacy",
            "promising": "the data should be heard over the noise",
        }[self.verdict]
        lines = [f"Signal to noise: {self.signal_to_noise:.3g}. This is {self.verdict}: {meaning}."]
        return lines + ([f"What would help: {'; '.join(self.advice)}."] if self.advice else [])


def outlook_for(experiment: Experiment, rows: int | Sequence[int] | None = None) -> Outlook:
    if rows is not None:
        counts = np.ravel(rows).tolist()
        return outlook_of(plan_with_defaults(experiment, _facts_from_counts(experiment, counts)))
    data = load_federation(experiment)
    return outlook_of(plan_with_defaults(experiment, data.facts), data.notes)


def outlook_of(plan: Plan, notes: Sequence[str] = ()) -> Outlook:
    model, classes = plan.experiment.model, len(plan.facts.labels)
    size = estimate_size(model, classes or 2 * (model.task == "classification"))
    return Outlook(plan, size.trainable if size else None, notes)


def _facts_from_counts(experiment: Experiment, rows: Sequence[int]) -> Facts:
    """One number is a total that the clients share evenly."""
    if len(rows) == 1:
        clients = experiment.federation.clients or CLIENTS
        each, larger = divmod(rows[0], clients)
        rows = [each + (client < larger) for client in range(clients)]
    if not (rows and all(1 <= count <= 10**9 for count in rows) and sum(rows) <= 10**9):
        raise FedprivError("Every client needs a row, and all together may have a billion.")
    share = 0.0 if experiment.scored_at_server else experiment.data.holdout or HOLDOUT
    held = [min(int(count * share + 0.5), count - 1) for count in rows]
    train = [count - out for count, out in zip(rows, held, strict=True)]
    return Facts.of(train, held, experiment.data.labels or ())
