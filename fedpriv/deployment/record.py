"""A site's record, for somebody who must answer for its data and need not know fedpriv."""

import math
import textwrap

from fedpriv.deployment.ledger import Entry
from fedpriv.deployment.site import Site

_PROTECTS = {
    "record": "each single row",
    "person": "each person, with all their rows here",
    "client": "this site's data as a whole",
    "none": "nothing: runs without differential privacy are accepted",
}
_NOISE = {
    "local": "added here, before anything was sent",
    "distributed": "shared among the sites, under masks",
    "central": "left to the server. UNVERIFIED: this site cannot see whether it was added",
}
_MEANING = (
    "ε (epsilon) bounds how much anything that the server received can depend on one protected "
    "unit, and δ (delta) is the allowance for that bound to fail. Smaller is more private. A run "
    "is charged in full before its first reply, even if it is never finished, and runs add up."
)


def policy_lines(site: Site) -> list[str]:
    policy, spent = site.policy, site.ledger.spent(site.policy.unit)
    lines = [f"Protects:  {_PROTECTS[policy.unit]}", f"Models:    {', '.join(policy.models)}"]
    lines.append(f"Trust:     {', '.join(policy.trust)}")
    if policy.unit == "none":
        return lines
    left = max(policy.total_epsilon - spent.epsilon, 0)
    return [
        *lines,
        f"Each run:  at most ε = {policy.epsilon:g}, δ = {policy.delta:g}",
        f"Budget:    ε = {_up(spent.epsilon)} of {policy.total_epsilon:g} spent "
        f"({math.floor(round(left * 1000, 6)) / 1000:g} left), "
        f"δ = {spent.delta:.3g} of {policy.total_delta:g}, in the ledger {site.ledger.name!r}",
    ]


def site_record(site: Site) -> str:
    entries, events = site.ledger.entries(), site.events()
    finished = {event.run for event in events if event.event == "finished"}
    lines = [
        f"Record of the site {site.name}",
        "",
        *policy_lines(site),
        "",
        textwrap.fill(_MEANING, 88),
    ]
    lines += ["", f"Runs that were answered: {len(entries)}"]
    for entry in entries:
        lines += _run_lines(entry, entry.charge.run in finished)
    refusals = sum(event.event == "refused" for event in events)
    lines += ["", f"Refusals: {refusals}", "", "Events, in UTC"]
    for event in events:
        run = f"run {event.run[:8]}: " if event.run else ""
        lines.append(f"  {event.time:%Y-%m-%d %H:%M:%S}  {event.event:8}  {run}{event.detail}")
    return "\n".join(lines)


def _run_lines(entry: Entry, finished: bool) -> list[str]:
    charge = entry.charge
    cost = f"ε = {_up(charge.epsilon)}, δ = {charge.delta:g} for each {charge.unit}"
    noise = _NOISE[charge.trust]
    if charge.unit == "none":
        cost, noise = "NOT PRIVATE", "none; masks only" if charge.trust == "distributed" else "none"
    outcome = "the final model is kept here" if finished else "no final model came"
    return [
        "",
        f"  Run {charge.run[:8]}, charged {entry.charged_at:%Y-%m-%d %H:%M:%S} UTC",
        f"    Cost:    {cost}",
        f"    Noise:   {noise}",
        f"    Model:   {charge.model}",
        f"    Replies: {entry.replies}; {outcome}",
    ]


def _up(epsilon: float) -> str:
    return f"{math.ceil(round(epsilon * 1000, 6)) / 1000:g}" if epsilon < math.inf else "unbounded"
