"""The head with an adapter on the embeddings, against plain autograd and the head itself."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AutoModel

from fedpriv.data.rows import NO_LABEL, Rows
from fedpriv.data.tokenising import tokenise
from fedpriv.experiment.settings import Model
from fedpriv.training.adapted_head import ADAPTER, BUCKETS, COMMON, HEAD
from fedpriv.training.head import BIAS_INPUT
from fedpriv.training.loop import clipped_gradient
from fedpriv.training.task import flatten
from fedpriv.training.tasks import load_exported, load_task
from tests.tiny_models import SPECIAL_TOKENS, random_rows, save_tiny
from tests.training.reference import assert_close, clip_and_add, private_member

LABELS = ("weather", "sport", "money")
TEXTS = ["Rain tomorrow.", "A late goal won the cup", "Prices rose again, by 3%", "é"]


def adapted(folder, architecture="bert", seed=0):
    model = Model(name=str(save_tiny(folder, architecture)), tune="head+lora", lora_rank=4)
    task = load_task(model, LABELS, seed=seed)
    task.use_statistics(task.statistics(task.prepare(random_rows(40))).mean(axis=0), 0.001)
    return task


def moved(task):
    generator = np.random.default_rng(0)
    shapes = {name: array.shape for name, array in task.initial_parameters().items()}
    return {
        name: generator.normal(0, 2, shape).astype(np.float32) for name, shape in shapes.items()
    }


def plain_gradient(task, stock, parameters, tokens, label):
    """Of one row, with the adapter merged into a stock model's embeddings."""
    head, a = (torch.tensor(parameters[name], requires_grad=True) for name in (HEAD, ADAPTER))
    table = stock.get_input_embeddings().weight + (a * task.adapter.paces) @ task.adapter.directions
    name = next(n for n, p in stock.named_parameters() if p is stock.get_input_embeddings().weight)
    inputs = {"input_ids": torch.tensor(tokens)[None].long(), "output_hidden_states": True}
    layers = torch.func.functional_call(stock, {name: table}, (), inputs).hidden_states
    weights = task.head.frozen.layer_weights or [1.0]
    features = sum(w * x[0].mean(0) for w, x in zip(weights, layers[-len(weights) :], strict=True))
    for centre in (torch.tensor(task.head.public_centre), task.head.centre):
        features = functional.normalize(features - centre, dim=0)
    logits = head @ functional.pad(features, (0, 1), value=BIAS_INPUT) + task.head.offsets
    loss = functional.cross_entropy(logits, torch.tensor(label))
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, (head, a))])


@pytest.mark.parametrize("architecture", ["bert", "albert", "modernbert", "gpt2", "mpnet"])
def test_the_clipped_sum_is_that_of_a_loop_over_rows(tmp_path, architecture):
    task, stock = adapted(tmp_path, architecture), AutoModel.from_pretrained(tmp_path)
    texts = [[1, 5, 5, 9, 5, 2], [1, 9, 2], [7], [1, *range(20, 32), 2], [1, 9, 9, 2]]
    labels, parameters = [0, 1, 2, 1, 0], moved(task)
    gradients = [
        plain_gradient(task, stock, parameters, *r) for r in zip(texts, labels, strict=True)
    ]
    bound = float(np.median([gradient.norm() for gradient in gradients]))
    member = private_member(task, Rows.of(texts, labels), bound)
    total = clipped_gradient(task, parameters, member).total
    assert_close(total, clip_and_add(gradients, bound), 1e-3)
    assert_close(total[task.head.engine.size :], clip_and_add(gradients, bound)[3 * 17 :], 1e-3)


def test_a_round_of_the_head_alone_is_the_heads_and_reads_no_text_twice(tmp_path, monkeypatch):
    task, rows = adapted(tmp_path), random_rows(20, classes=3, seed=1)
    parameters, member = moved(task), private_member(task, rows, 0.3)
    alone = private_member(task.head, rows, 0.3)
    expected = clipped_gradient(task.head, {"weight": parameters[HEAD]}, alone).total
    task.statistics(member.prepared)
    monkeypatch.setattr(task.head, "prepare_all", None)
    ((_, clipped),) = task.head_gradients(parameters, [member])
    assert len(clipped.total) == task.engine.size
    assert_close(clipped.total[: len(expected)], expected, 1e-6)
    assert not clipped.total[len(expected) :].any()


def test_the_adapter_starts_where_the_head_left_off(tmp_path):
    task, rows = adapted(tmp_path), random_rows(10, classes=3)
    zero, prepared = moved(task), task.prepare(rows)
    zero[ADAPTER] *= 0
    nearly_zero = zero | {ADAPTER: zero[ADAPTER] + 1e-12}
    assert_close(*(task.predict(p, prepared).probabilities for p in (nearly_zero, zero)), 1e-5)


def test_unusable_rows_are_blanks_in_both_kinds_of_round(tmp_path):
    task = adapted(tmp_path)
    rows = Rows.of([[5, 6], [], [7, 8], [10**6], [9]], [0, 1, NO_LABEL, 1, 3])
    members = [private_member(task, r, 0.3) for r in (rows, rows.take(np.array([0])))]
    assert_close(*(clipped_gradient(task, moved(task), m).total for m in members), 1e-6)
    assert_close(*(clipped.total for _, clipped in task.head_gradients(moved(task), members)), 1e-6)


@pytest.mark.parametrize("architecture", ["bert", "albert", "gpt2", "gemma"])
def test_export_predicts_the_same_in_sentence_transformers_and_in_fedpriv(tmp_path, architecture):
    library = pytest.importorskip("sentence_transformers")
    task = adapted(tmp_path / "base", architecture)
    parameters, rows = moved(task), tokenise(task.head.frozen.tokenizer, TEXTS, 40)[0]
    expected = task.predict(parameters, task.prepare(rows)).probabilities
    without = task.predict(parameters | {ADAPTER: 0 * parameters[ADAPTER]}, task.prepare(rows))
    assert np.abs(expected - without.probabilities).max() > 0.05
    task.export(parameters, tmp_path / "model")

    logits = library.SentenceTransformer(str(tmp_path / "model")).encode(TEXTS)
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), expected, atol=1e-3)
    loaded = load_exported(tmp_path / "model")
    again = loaded.task.predict(loaded.parameters, loaded.task.prepare(rows))
    np.testing.assert_allclose(again.probabilities, expected, atol=1e-4)
    assert_close(task.predict(parameters, task.prepare(rows)).probabilities, expected, 1e-6)


def test_a_token_in_every_row_is_slowed_in_proportion_and_special_ones_rest(tmp_path):
    task = adapted(tmp_path)
    rows = Rows.of([[1, 5, 5, 6, 7 + i, 2] for i in range(250)] + [[], [5]], [0] * 251 + [NO_LABEL])
    statistics = task.statistics(task.prepare(rows))
    np.testing.assert_allclose(np.linalg.norm(statistics, axis=1), [1] * 250 + [0, 0], atol=1e-6)
    task.use_statistics(statistics.mean(axis=0))
    paces, limit = task.adapter.paces[:, 0], COMMON * 4 / BUCKETS
    np.testing.assert_allclose(paces[5:7], [limit / 2, limit], rtol=1e-4)
    assert not paces[: len(SPECIAL_TOKENS)].any() and (paces[7:] == 1).all()
    task.use_statistics(None)
    assert (task.adapter.paces[len(SPECIAL_TOKENS) :] == 1).all()


def test_the_fixed_matrix_follows_the_seed_alone(tmp_path):
    first, again, other = (adapted(tmp_path, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.adapter.directions, again.adapter.directions)
    assert not torch.equal(first.adapter.directions, other.adapter.directions)
    assert not flatten(first.initial_parameters())[first.head.engine.size :].any()
