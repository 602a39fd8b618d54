"""Made-up results, with awkward names, for the tests of pages."""

import numpy as np

from fedpriv.runs.result import Result
from fedpriv.runs.scores import public_scores

LABELS = ["<b>bold</b>", "=1+1", "$x_$ & [a](b)", "long_" * 20]


def example_result(folder, *, accuracy=None, epsilon=3.0, study=True, chosen=None, defaults=None):
    random = np.random.default_rng(0)
    truth = random.integers(0, 4, 400)
    odds = np.exp(random.normal(size=(400, 4)) + 2 * np.eye(4)[truth])
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    scores = public_scores(
        probabilities, np.ones(400), np.ones(400), truth, LABELS, "classification"
    )
    given = {"seed": 0, "data.source": "</title><script>alert(1)</script>.csv"}
    given |= {"privacy.epsilon": epsilon} if epsilon else {"privacy.unit": "none"}
    given |= chosen or {}
    privacy = {"unit": given.get("privacy.unit", "record"), "epsilon": epsilon, "delta": 1e-5}
    history = [
        {"round": n, "epsilon": epsilon and epsilon * (n / 20) ** 0.5, "clip_norm": 1 + 1 / n}
        | ({"accuracy": 0.8 - 0.5 / n, "loss": 1 / n, "train_loss": 0.9 / n} if study else {})
        for n in range(1, 21)
    ]
    partition = {"kind": "dirichlet", "clients": 3, "rows": 130, "labels": LABELS}
    partition |= {
        "shown": ["<i>", "b", "c"],
        "counts": [[50, 0, 5, 5], [1, 9, 0, 0], [0, 0, 30, 30]],
    }
    folder.mkdir(parents=True)
    result = Result(
        folder,
        metrics=scores.metrics | ({"accuracy": accuracy} if accuracy else {}),
        privacy=privacy | {"trust": given.get("privacy.trust", "local"), "study": study},
        history=history,
        statement=["Each row of <u>tickets</u> is protected."],
        settings={"model.name": "tiny", "model.tune": "lora", **given, **(defaults or {})},
        details={"scores": scores.to_json() | {"noised": not study}}
        | ({"partition": partition} if study else {}),
        given=list(given),
    )
    result.save()
    return Result.load(folder)


def example_grid(folder, **options):
    """Two trusts, two budgets and two seeds, and one run with no privacy."""
    results = [example_result(folder / "plain", accuracy=0.9, epsilon=None, **options)]
    for trust, gain in (("local", 0.0), ("central", 0.05)):
        for epsilon in (1.0, 8.0):
            for seed in (0, 1):
                results.append(
                    example_result(
                        folder / f"{trust}-{epsilon}-{seed}",
                        accuracy=0.7 + gain + epsilon / 100 + seed / 50,
                        epsilon=epsilon,
                        chosen={"seed": seed, "privacy.trust": trust},
                        defaults={"training.learning_rate": epsilon + seed},
                        **options,
                    )
                )
    return results
