"""The run folder of a vertical job."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedpriv.runs import folder as folders
from fedpriv.runs.result import Result
from fedpriv.vertical.job import Job
from fedpriv.vertical.messages import Trained
from fedpriv.vertical.schedule import Schedule

JOB_FILE = "job.toml"
WEIGHTS_FILE = "weights.json"

_OPENED = {
    "nothing": "No weight was opened: each party has a share of the model, and needs the other.",
    "own": "Each party was shown the weights of its own columns, and none of the other's.",
    "model": "Both parties were shown the whole model, with its column and category names.",
}


@contextlib.contextmanager
def run_folder(out: str | os.PathLike[str] | None) -> Iterator[Path]:
    """A folder that is known to be ours before the work starts, and is gone if the work fails."""
    existed = out is not None and Path(out).expanduser().exists()
    folder = folders.create_folder(out, "vertical")
    with folders.claimed(folder):
        try:
            yield folder
        finally:
            (folder / folders.LOCK_FILE).unlink(missing_ok=True)
            if not existed and not any(folder.iterdir()):
                folder.rmdir()


def save_run(
    folder: Path,
    job: Job,
    outcomes: Sequence[Trained],
    comparison: Mapping[str, Any] | None = None,
) -> Result:
    """Write the outcome of one party, or of both in a simulation."""
    from fedpriv.runs.report import write_report

    with folders.staged(folder / folders.MODEL_FOLDER) as model:
        model.mkdir()
        for outcome in outcomes:
            outcome.share.save(model)
        if opened := {name: part for o in outcomes for name, part in o.opened.items()}:
            (model / WEIGHTS_FILE).touch(0o600)
            text = json.dumps({"format": 1, "parties": opened}, indent=2, ensure_ascii=False)
            (model / WEIGHTS_FILE).write_text(text + "\n", encoding="utf-8")

    trained = outcomes[0]
    schedule = Schedule.of(job.training, len(trained.train))
    choices = {"epochs": schedule.epochs, "learning_rate": schedule.rates[0]}
    filled = job.model_copy(update={"training": job.training.model_copy(update=choices)})
    folders.write_whole(folder / JOB_FILE, tomli_w.dumps(filled.shared()))
    details = dict(comparison or {})
    details["tables"] = details.get("tables", {}) | _tables(job, outcomes, len(schedule.rates))
    result = Result(
        folder=folder,
        metrics=trained.metrics,
        privacy={"unit": "none", "trust": "two-party", "epsilon": None, "delta": None},
        history=trained.history,
        statement=_statement(job, trained, simulated=len(outcomes) > 1),
        settings=filled.settings(),
        details=details | {"run": trained.share.about.run},
    )
    result.save()
    write_report(result)
    return result


def _tables(job: Job, outcomes: Sequence[Trained], steps: int) -> dict[str, list[dict[str, Any]]]:
    trained = outcomes[0]
    positive = next((o.share.about.positive for o in outcomes if o.share.about.positive), None)
    parties = [
        {
            "Party": party.name,
            "Rows": rows,
            "Weights": len(weights),
            "Label": (f"{party.label} = {positive}" if positive else party.label)
            if party.label
            else "",
        }
        for party, rows, weights in zip(
            job.parties, trained.row_counts, trained.share.weights, strict=True
        )
    ]
    work = {
        "Run": trained.share.about.run,
        "Training rows": len(trained.train),
        "Held-out rows": len(trained.test),
        "Steps": steps,
        "Seconds": round(trained.seconds),
        "Traffic (MB)": round(trained.traffic / 1e6),
    }
    return {"Parties": parties, "Work": [work]}


def _statement(job: Job, trained: Trained, *, simulated: bool) -> list[str]:
    scores = ", and the AUC and log loss on held-out rows" if trained.metrics else ""
    statement = [
        f"{job.first.name} and {job.second.name} trained on secret shares. Neither saw the "
        "other's columns or labels, provided that both followed the protocol.",
        f"Each learned the other's number of rows and of features, which ids they share{scores}.",
        _OPENED[job.open],
        "This is not differential privacy: opened weights and scores depend on the rows, and can "
        "reveal something about them.",
    ]
    if simulated:
        statement.append(
            "This run is a simulation. Its folder holds both shares, and its ROC curve and "
            "plaintext comparison come from putting them and the two tables together."
        )
    return statement
