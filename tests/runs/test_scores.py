import json

import numpy as np
import pytest
import sklearn.metrics as sk
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedpriv.errors import FedprivError
from fedpriv.runs.metrics import OFFLINE, named_metrics
from fedpriv.runs.scores import LOSS_CAP, public_scores, score_sums, scores_from, sums_size

LABELS = ["a", "b", "c"]
FEW, MANY = (0.6, 0.3, 0.1), (0.025,) * 40


def names(shares):
    return [f"class {number}" for number in range(len(shares))]


def predictions(rows, seed=0, shares=FEW):
    random = np.random.default_rng(seed)
    truth = random.choice(len(shares), rows, p=shares)
    odds = np.exp(random.normal(size=(rows, len(shares))) + 2 * np.eye(len(shares))[truth])
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    return probabilities, -np.log(probabilities[np.arange(rows), truth]), np.ones(rows), truth


@pytest.mark.parametrize("shares", [FEW, MANY])
def test_exact_scores_equal_scikit_learns(shares):
    probabilities, loss, targets, truth = predictions(900, shares=shares)
    scores = public_scores(
        probabilities, loss, targets, truth, names(shares), "classification", OFFLINE
    )
    predicted = probabilities.argmax(axis=1)
    assert scores.metrics == pytest.approx(
        {
            "accuracy": sk.accuracy_score(truth, predicted),
            "majority_baseline": np.bincount(truth).max() / 900,
            "macro_f1": sk.f1_score(truth, predicted, average="macro"),
            "loss": sk.log_loss(truth, probabilities),
            "f1": sk.f1_score(truth, predicted, average="macro"),
            "precision": sk.precision_score(truth, predicted, average="macro"),
            "recall": sk.recall_score(truth, predicted, average="macro"),
            "matthews_correlation": sk.matthews_corrcoef(truth, predicted),
            "roc_auc": sk.roc_auc_score(truth, probabilities, multi_class="ovr"),
            "brier_score": sk.brier_score_loss(truth, probabilities),
        }
    )
    precision, recall, _, _ = sk.precision_recall_fscore_support(truth, predicted)
    assert [c["precision"] for c in scores.classes] == pytest.approx(precision)
    assert [c["recall"] for c in scores.classes] == pytest.approx(recall)
    matrix = sk.confusion_matrix(truth, predicted).tolist()
    assert scores.confusion == (matrix if shares == FEW else None)
    assert json.loads(json.dumps(scores.to_json(), allow_nan=False))["noised"] is False


def test_without_noise_the_interval_is_wilsons():
    from scipy.stats import binomtest

    probabilities, loss, targets, truth = predictions(80)
    scores = public_scores(probabilities, loss, targets, truth, LABELS, "classification")
    right = int((probabilities.argmax(axis=1) == truth).sum())
    wilson = binomtest(right, 80).proportion_ci(method="wilson")
    assert scores.intervals["accuracy"] == pytest.approx((wilson.low, wilson.high), abs=1e-3)


def test_clients_of_33_and_64_rows_count_by_rows():
    parts = [predictions(33, seed=1), predictions(64, seed=2), predictions(0)]
    sums = sum(score_sums(*part, np.arange(len(part[1])), 3, False) for part in parts)
    whole = public_scores(*map(np.concatenate, zip(*parts, strict=True)), LABELS, "classification")
    assert sums.shape == (sums_size(3),)
    assert scores_from(sums, LABELS, "classification").metrics == pytest.approx(whole.metrics)


ANY_FLOAT = st.floats(width=32) | st.floats(0, 20, width=32)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.none() | arrays(np.float32, st.sampled_from([(6, 3), (6, 20)]), elements=ANY_FLOAT),
    arrays(np.float32, 6, elements=ANY_FLOAT),
    arrays(np.int64, 6, elements=st.integers(0, 500)),
    arrays(np.int64, 6, elements=st.integers(-1, 3)),
    arrays(np.int64, 6, elements=st.integers(0, 2)),
)
def test_blanking_a_unit_moves_private_sums_by_at_most_one(chances, loss, targets, labels, units):
    classes = 0 if chances is None else chances.shape[1]
    whole = score_sums(chances, loss, targets, labels, units, classes, True)
    blanked = score_sums(chances, loss, targets * (units != 0), labels, units, classes, True)
    assert np.linalg.norm(whole - blanked) <= 1 + 1e-12


def test_a_person_with_many_rows_counts_once():
    probabilities = np.eye(2)[[0] * 9 + [0]]
    truth, people = np.array([0] * 9 + [1]), np.array([0] * 9 + [1])
    sums = score_sums(probabilities, np.ones(10), np.ones(10), truth, people, 2, True)
    assert scores_from(sums, "ab", "classification").metrics["accuracy"] == pytest.approx(0.5)


@pytest.mark.parametrize("shares", [FEW, (0.1,) * 10, MANY])
@pytest.mark.parametrize(("rows", "noise"), [(600, 0.0), (300, 4.0), (2000, 15.0), (60, 10.0)])
def test_intervals_hold_the_truth_about_95_times_in_100(rows, noise, shares):
    everyone = predictions(50_000, shares=shares)
    truth = public_scores(*everyone, names(shares), "classification")
    random, held = np.random.default_rng(0), []
    for _ in range(200):
        drawn = random.integers(0, 50_000, rows)
        sums = score_sums(*(part[drawn] for part in everyone), np.arange(rows), len(shares), True)
        sums += random.normal(0, noise, sums.shape)
        scores = scores_from(sums, names(shares), "classification", noise, rows)
        pairs = [(scores.intervals[name], value) for name, value in truth.metrics.items()]
        for name in ("precision", "recall", "f1"):
            pairs.append((scores.classes[2][f"{name}_interval"], truth.classes[2][name]))
        held.append([low <= value <= high for (low, high), value in pairs])
    coverage = np.mean(held, axis=0)
    assert coverage.min() >= 0.9, coverage
    assert rows < 100 or shares != FEW or coverage[0] <= 0.985, (
        "the interval of accuracy is no wider than needed"
    )


def test_with_many_classes_the_estimates_are_not_swamped_by_the_noise_of_empty_cells():
    part = predictions(6000, shares=MANY)
    sums = score_sums(*part, np.arange(6000), 40, True)
    sums += np.random.default_rng(0).normal(0, 4, sums.shape)
    noised = scores_from(sums, names(MANY), "classification", 4, 6000).metrics
    exact = public_scores(*part, names(MANY), "classification").metrics
    assert noised == pytest.approx(exact, abs=0.015, rel=0.02)


def test_scores_that_are_all_noise_never_look_sure():
    for seed in range(100):
        sums = np.random.default_rng(seed).normal(0, 5, sums_size(3))
        scores = scores_from(sums, LABELS, "classification", 5, units=4)
        assert scores.intervals["accuracy"] == (0, 1)


def test_a_model_that_never_predicts_a_rare_class_is_exposed_under_noise():
    truth = (np.arange(2000) % 20 == 0).astype(int)
    ones = np.ones(2000)
    sums = score_sums(np.eye(2)[0 * truth], ones, ones, truth, np.arange(2000), 2, True)
    sums += np.random.default_rng(0).normal(0, 3, sums.shape)
    scores = scores_from(sums, ["common", "rare"], "classification", 3, 2000)
    assert scores.metrics["accuracy"] == pytest.approx(0.95, abs=0.01)
    assert scores.metrics["majority_baseline"] == pytest.approx(0.95, abs=0.01)
    assert scores.metrics["macro_f1"] < 0.55
    assert scores.classes[1]["recall_interval"][1] < 0.15


@pytest.mark.parametrize("asked", [1030, 2000])
def test_blanks_and_clients_that_failed_do_not_drag_accuracy_down(asked):
    part = predictions(1000)
    sums = score_sums(*part, np.arange(1000), 3, True)
    exact = public_scores(*part, LABELS, "classification").metrics
    noised = scores_from(sums, LABELS, "classification", 10.0, units=asked).metrics
    assert noised == pytest.approx(exact, abs=0.002)


def test_perplexity_is_by_token_and_a_private_loss_is_capped():
    loss, targets, none = np.array([4.0, 30.0, 0.0]), np.array([2, 10, 0]), np.full(3, -1)
    exact = public_scores(None, loss, targets, none, (), "causal-lm")
    assert exact.metrics == pytest.approx({"loss": 34 / 12, "perplexity": np.exp(34 / 12)})
    sums = score_sums(None, loss * [1, 1e9, 1], targets, none, np.arange(3), 0, True)
    assert scores_from(sums, (), "causal-lm").metrics["loss"] == pytest.approx((2 + LOSS_CAP) / 2)


def test_scores_of_nothing_or_of_a_diverged_model_are_still_json():
    probabilities, loss, targets, truth = predictions(20)
    diverged = public_scores(probabilities, loss * np.nan, targets, truth, LABELS, "classification")
    assert "loss" not in json.dumps(diverged.to_json(), allow_nan=False)
    assert scores_from(np.zeros(sums_size(3)), LABELS, "classification").metrics == {}


OWN_METRIC = """
import datasets
import evaluate

class Mistakes(evaluate.Metric):
    def _info(self):
        kinds = {"predictions": datasets.Value("int32"), "references": datasets.Value("int32")}
        return evaluate.MetricInfo(description="", citation="", features=datasets.Features(kinds))

    def _compute(self, predictions, references):
        return {"mistakes": sum(p != r for p, r in zip(predictions, references))}
"""


def test_evaluate_supplies_any_other_metric_and_an_unknown_one_fails_early(tmp_path):
    script = tmp_path / "mistakes.py"
    script.write_text(OWN_METRIC)
    for seed in range(2):
        part = predictions(100, seed)
        metrics = public_scores(*part, LABELS, "classification", [str(script)]).metrics
        assert metrics["mistakes"] == pytest.approx(100 * (1 - metrics["accuracy"]))
    with pytest.raises(FedprivError, match=r"evaluation.metrics: .*missing.py' cannot be used"):
        named_metrics((str(tmp_path / "missing.py"),), 3, "classification")
    with pytest.raises(FedprivError, match="only loss and perplexity"):
        named_metrics(("f1",), 0, "causal-lm")
