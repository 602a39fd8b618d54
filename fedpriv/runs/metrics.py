"""Further metrics for public test rows, by the names that Hugging Face's `evaluate` uses.

Its modules for the common ones call scikit-learn, so those call it directly, which needs no Hub
and saves seconds of imports. `evaluate` loads every other name.
"""

import functools
import math
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.rows import Indices
from fedpriv.errors import FedprivError

# From the probabilities of the rows and their true classes to named values.
Metric = Callable[[NDArray[Any], Indices], dict[str, float]]

ALWAYS_GIVEN = {
    "classification": ("accuracy", "majority_baseline", "macro_f1", "loss"),
    "causal-lm": ("loss", "perplexity"),
}
OFFLINE = ("f1", "precision", "recall", "matthews_correlation", "roc_auc", "brier_score")


@functools.cache
def named_metrics(names: tuple[str, ...], classes: int, task: str) -> tuple[Metric, ...]:
    """Load each metric and try it on made-up rows. Call this before training, to fail early."""
    metrics: list[Metric] = []
    for name in (name for name in names if name not in ALWAYS_GIVEN[task]):
        if task != "classification":
            raise FedprivError(
                f"evaluation.metrics: a language model has only loss and perplexity, not {name!r}."
            )
        try:
            metric = functools.partial(_offline, name) if name in OFFLINE else _loaded(name)
            metric(np.eye(classes), np.arange(classes))
        except Exception as error:  # A metric's own code may raise anything.
            raise FedprivError(
                f"evaluation.metrics: {name!r} cannot be used ({error}). These need no download: "
                f"{', '.join(OFFLINE)}. Any other is the Hub name or the path of an `evaluate` "
                "module that compares predicted and true classes."
            ) from error
        metrics.append(metric)
    return tuple(metrics)


def _offline(name: str, probabilities: NDArray[Any], truth: Indices) -> dict[str, float]:
    import sklearn.metrics as sk

    predicted, classes = probabilities.argmax(axis=1), probabilities.shape[1]
    # Of two classes the second is the positive one. More are averaged, each counting the same.
    targets = [1] if classes == 2 else np.unique(truth)
    with warnings.catch_warnings(action="ignore"):
        if name == "matthews_correlation":
            value = sk.matthews_corrcoef(truth, predicted)
        elif name == "roc_auc":
            value = np.mean([sk.roc_auc_score(truth == k, probabilities[:, k]) for k in targets])
        elif name == "brier_score":
            errors = ((probabilities - np.eye(classes)[truth]) ** 2).mean(axis=0)
            value = errors[1] if classes == 2 else errors.sum()
        else:
            average = "binary" if classes == 2 else "macro"
            value = getattr(sk, f"{name}_score")(truth, predicted, average=average)
    return _numbers({name: value})


def _loaded(name: str) -> Metric:
    import evaluate

    with tempfile.TemporaryDirectory() as cache:
        module = evaluate.load(name, keep_in_memory=True, cache_dir=cache)
    features = module.features[0] if isinstance(module.features, list) else module.features

    def metric(probabilities: NDArray[Any], truth: Indices) -> dict[str, float]:
        inputs = {"references": truth, "predictions": probabilities.argmax(axis=1)}
        if "prediction_scores" in features:
            scores = probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities
            inputs = {"references": truth, "prediction_scores": scores}
        return _numbers(module.compute(**inputs))

    return metric


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in values.items()
        if isinstance(value, int | float | np.number) and math.isfinite(value)
    }
