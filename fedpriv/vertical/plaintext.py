"""What only a simulation can do: join the parties' tables and shares, and compare."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedpriv.experiment.settings import chosen
from fedpriv.vertical.fixed_point import Floats, decode
from fedpriv.vertical.holding import Holding
from fedpriv.vertical.job import Job
from fedpriv.vertical.messages import Trained
from fedpriv.vertical.schedule import Schedule, class_weights

_ROC_POINTS = 300


def compare(job: Job, holdings: Sequence[Holding], outcomes: Sequence[Trained]) -> dict[str, Any]:
    """ROC curves and a table of scores, for a Result's details."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score, roc_curve

    train, test, training = outcomes[0].train, outcomes[0].test, job.training
    if not len(test):
        return {}
    labels = chosen(holdings[job.label_holder].labels)
    parts = [
        outcome.share.about.preparation.matrix(holding.columns, np.arange(len(labels)))
        for holding, outcome in zip(holdings, outcomes, strict=True)
    ]
    joined, row_weights = np.hstack(parts), class_weights(labels[train], training.class_weight)
    weights = decode(np.add(*(np.concatenate(outcome.share.weights) for outcome in outcomes)))
    odds = {"Secure": joined[test] @ weights}
    gaps = {}

    def scikit_learn(columns: Floats) -> Any:
        # Heavier rows are a lighter penalty, whose parameter differs between versions.
        heavier = row_weights / max(training.l2, 1e-8)
        model = LogisticRegression(max_iter=1000).fit(columns[train], labels[train], heavier)
        return model.decision_function(columns[test])

    if training.optimizer == "sgd":
        schedule = Schedule.of(training, len(train))
        plain = _same_steps(joined[train], labels[train], row_weights, schedule)
        odds["Plaintext, same steps"] = joined[test] @ plain
        gaps["weight_difference"] = float(np.abs(weights - plain).max())
    else:
        odds["Plaintext, scikit-learn"] = scikit_learn(joined)
        odds["Plaintext, label holder alone"] = scikit_learn(parts[job.label_holder])

    curves, rows = {}, []
    for name, scores in odds.items():
        false_rate, true_rate, _ = roc_curve(labels[test], scores)
        kept = np.unique(np.linspace(0, len(true_rate) - 1, _ROC_POINTS).round().astype(int))
        curves[name] = {"fpr": false_rate[kept].tolist(), "tpr": true_rate[kept].tolist()}
        loss = np.logaddexp(0, np.where(labels[test], -scores, scores)).mean()
        metrics = {"auc": roc_auc_score(labels[test], scores), "loss": loss}
        if name == "Secure":
            metrics = outcomes[0].metrics
        rows.append(
            {"Model": name, "AUC": float(metrics["auc"]), "Log loss": float(metrics["loss"])}
        )
    return {"roc": curves, "tables": {"Against plaintext": rows}, **gaps}


def _same_steps(columns: Floats, labels: Floats, row_weights: Floats, schedule: Schedule) -> Floats:
    """Plain gradient steps with the exact sigmoid. The last column is the intercept's."""
    weights = np.zeros(columns.shape[1])
    for rate, batch in zip(schedule.rates, schedule.batches * schedule.epochs, strict=True):
        scores = (1 + np.tanh(columns[batch] @ weights / 2)) / 2
        errors = row_weights[batch] * (scores - labels[batch])
        penalty = schedule.l2 * np.append(weights[:-1], 0)
        weights -= rate * (errors @ columns[batch] / len(errors) + penalty)
    return weights
