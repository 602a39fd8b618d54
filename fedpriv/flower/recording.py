"""What a run writes down about its rounds and its end."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedpriv.errors import FedprivError
from fedpriv.experiment.files import shared_settings
from fedpriv.privacy.aggregation import CLIP_NORM, NOISE_VARIANCE
from fedpriv.privacy.plan import Plan
from fedpriv.privacy.statement import privacy_fields, statement
from fedpriv.runs.progress import Progress
from fedpriv.runs.result import Result
from fedpriv.strategies.dispatcher import Dispatcher
from fedpriv.strategies.rounds import Round

_KEPT_APART = ("round", "epsilon", CLIP_NORM, NOISE_VARIANCE)


def history_entry(done: Round, dispatcher: Dispatcher, progress: Progress) -> dict[str, Any]:
    """Only what may be shown: clients' own numbers are left out of a private run."""
    plan = dispatcher.plan
    entry: dict[str, Any] = {"round": done.number, "epsilon": plan.epsilon_after(done.number)}
    if dispatcher.clip_norm is not None:
        entry["clip_norm"] = dispatcher.clip_norm
    if plan.shows_exact_values:
        for name, value in (done.train_metrics or {}).items():
            if name not in _KEPT_APART:
                entry[name if name.startswith("train") else f"train_{name}"] = value
        entry |= {k: v for k, v in (done.evaluate_metrics or {}).items() if k not in _KEPT_APART}
    if dispatcher.skipped:
        entry["skipped"] = True
    if failures := dispatcher.failures:
        entry["failed_clients"] = len(failures)
        node, reason = next(iter(failures.items()))
        if dispatcher.job and dispatcher.job.names:
            name = dispatcher.job.names[dispatcher.nodes.index(node)]
            reason = reason if reason.startswith(name) else f"{name}: {reason}"
        progress.note(f"Round {done.number}: {len(failures)} of the clients failed: {reason:.300}")
    return entry


def refuse_untrained(history: Sequence[Mapping[str, Any]]) -> None:
    if all(entry.get("skipped") for entry in history):
        raise FedprivError(
            "No round was completed, so the model is untrained. See the notes above."
        )


def finish(
    folder: Path,
    plan: Plan,
    history: list[dict[str, Any]],
    metrics: dict[str, float],
    *,
    details: Mapping[str, Any] | None = None,
    given: Sequence[str] = (),
    own_code: bool = False,
) -> Result:
    """Write the report, and then `result.json`, which marks the run as finished."""
    from fedpriv.runs.report import write_report  # matplotlib takes a second to import

    result = Result(
        folder,
        metrics,
        privacy_fields(plan),
        history,
        statement=statement(plan, own_code=own_code),
        settings=shared_settings(plan.experiment),
        details=dict(details or {}),
        given=list(given),
    )
    write_report(result)
    result.save()
    return result
