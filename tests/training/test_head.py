import json

import numpy as np
import pytest
import torch
from transformers import AutoModel

from fedpriv.data.rows import NO_LABEL, Rows
from fedpriv.data.tokenising import tokenise
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Model
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.randomness import Randomness
from fedpriv.training import head_features
from fedpriv.training.head import BIAS_INPUT, HeadTask
from fedpriv.training.loop import Member, clipped_gradient
from fedpriv.training.tasks import load_exported, load_task
from tests.tiny_models import random_rows, save_tiny

LABELS = ("weather", "sport", "money")
TEXTS = ["Rain tomorrow.", "A late goal won the cup", "Prices rose again, by 3%", "é"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("bert"), "bert", num_hidden_layers=4)


def head_on(folder, labels=LABELS):
    return load_task(Model(name=str(folder), tune="head"), labels, seed=0)


def trained(task):
    """Random weights, with the statistics of rows whose classes are uneven."""
    rows = random_rows(60, classes=2)
    task.use_statistics(task.statistics(task.prepare(rows)).mean(axis=0), 0.001)
    shape = task.initial_parameters()["weight"].shape
    return {"weight": np.random.default_rng(0).normal(0, 3, shape).astype(np.float32)}


def probabilities(task, parameters):
    rows = tokenise(task.frozen.tokenizer, TEXTS, 40)[0]
    return task.predict(parameters, task.prepare(rows)).probabilities


def test_features_are_the_weighted_upper_layers_of_the_stock_model(bert):
    rows, model = random_rows(5), AutoModel.from_pretrained(bert)
    features = head_on(bert).frozen.features([rows])[0]
    for row, tokens in enumerate(np.split(rows.tokens, rows.offsets[1:-1])):
        with torch.no_grad():
            layers = model(torch.tensor(tokens)[None], output_hidden_states=True).hidden_states
        expected = (layers[2] / 4 + layers[3] / 4 + layers[4] / 2)[0].mean(0)
        np.testing.assert_allclose(features[row], expected, atol=1e-4)


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "albert", "gpt2"])
def test_export_predicts_the_same_in_sentence_transformers_and_in_fedpriv(architecture, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    task = head_on(save_tiny(tmp_path / "base", architecture))
    parameters = trained(task)
    expected = probabilities(task, parameters)
    assert np.ptp(expected, axis=0).max() > 0.1
    task.export(parameters, tmp_path / "model")

    logits = library.SentenceTransformer(str(tmp_path / "model")).encode(TEXTS)
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), expected, atol=1e-3)
    loaded = load_exported(tmp_path / "model")
    assert loaded.labels == LABELS
    np.testing.assert_allclose(probabilities(loaded.task, loaded.parameters), expected, atol=1e-4)
    for file in (tmp_path / "model").rglob("*.json"):
        assert str(tmp_path) not in file.read_text()


def test_a_damaged_or_newer_export_is_named(bert, tmp_path):
    task = head_on(bert)
    task.export(task.initial_parameters(), tmp_path)
    (tmp_path / "centre" / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(FedprivError, match="damaged"):
        load_exported(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"fedpriv_head_format": 2}))
    with pytest.raises(FedprivError, match="newer"):
        load_exported(tmp_path)


def test_the_clipped_gradient_is_the_closed_form(bert):
    task = head_on(bert)
    parameters, rows = trained(task), random_rows(20, classes=3, seed=1)
    prepared = task.prepare(rows)
    member = Member(prepared, Randomness.seeded(0), DPSGD(Mechanism(1.0, 20), 0.5))

    inputs = head_features.unit_length(prepared.inputs - task.centre.numpy())
    inputs = np.column_stack([inputs, np.full(20, BIAS_INPUT)])
    odds = np.exp(inputs @ parameters["weight"].T + task.offsets.numpy())
    errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(3)[rows.labels]
    gradients = (errors[:, :, None] * inputs[:, None]).reshape(20, -1)
    factors = np.minimum(1, 0.5 / np.linalg.norm(gradients, axis=1))
    total = clipped_gradient(task, parameters, member).total
    np.testing.assert_allclose(total, factors @ gradients, atol=1e-4)


def test_statistics_have_length_one_and_are_zero_for_unusable_rows(bert):
    task = head_on(bert)
    rows = Rows.of([[5, 6], [], [7, 8], [10**6], [9], [6, 5]], [0, 1, NO_LABEL, 1, 3, 2])
    prepared = task.prepare(rows)
    norms = np.linalg.norm(task.statistics(prepared), axis=1)
    np.testing.assert_allclose(norms, [1, 0, 0, 0, 0, 1], atol=1e-6)
    assert prepared.targets.tolist() == [1, 0, 0, 0, 0, 1]


def test_exact_statistics_give_the_centre_and_the_class_shares(bert):
    task, rows = head_on(bert), random_rows(200, classes=3)
    prepared = task.prepare(rows)
    task.use_statistics(task.statistics(prepared).mean(axis=0), 0.0)
    counts = np.bincount(rows.labels)
    np.testing.assert_allclose(task.centre, prepared.inputs.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(task.offsets, np.log(counts / counts.max()), atol=1e-5)


def test_statistics_that_are_mostly_noise_are_mostly_ignored(bert):
    task = head_on(bert)
    noise = np.random.default_rng(0).normal(0, 5, task.statistics_size)
    task.use_statistics(noise * 0.5, 5.0)
    assert not task.centre.any()
    assert not task.offsets.any()
    with pytest.raises(FedprivError, match="do not fit"):
        task.use_statistics(noise * np.nan, 5.0)


def test_only_label_names_that_are_words_move_the_start(bert):
    assert not head_on(bert, ["0", "1"]).initial_parameters()["weight"].any()
    task = head_on(bert)
    names = task.prepare(tokenise(task.frozen.tokenizer, LABELS, 40)[0])
    predicted = task.predict(task.initial_parameters(), names).probabilities.argmax(axis=1)
    assert predicted.tolist() == [0, 1, 2]


def test_features_are_computed_once_until_the_weights_change(tmp_path, monkeypatch):
    rows = random_rows(8, seed=3)
    first = head_on(save_tiny(tmp_path, "bert")).prepare(rows).inputs
    with monkeypatch.context() as patch:
        patch.setattr(head_features.Encoder, "pooled_features", None)
        again = head_on(tmp_path).prepare(rows.take(np.arange(8)[::-1])).inputs
    np.testing.assert_array_equal(again, first[::-1])
    other = head_on(save_tiny(tmp_path, "bert", seed=1)).prepare(rows).inputs
    assert np.abs(other - first).max() > 0.01


def test_remembered_features_stay_within_their_limit(bert, monkeypatch):
    task = head_on(bert)
    monkeypatch.setattr(head_features, "REMEMBERED_BYTES", 30_000)
    for seed in range(4):
        assert task.prepare(random_rows(20 + 10 * seed, seed=seed)).targets.all()
        assert len(task.frozen.known) < 30


def test_clients_with_no_rows_are_prepared(bert):
    prepared = head_on(bert).prepare_all([Rows.of([]), random_rows(3), Rows.of([])])
    assert [len(part) for part in prepared] == [0, 3, 0]


def test_one_label_is_refused(bert):
    with pytest.raises(FedprivError, match="two labels"):
        HeadTask(Model(name=str(bert), tune="head"), ["only"])
