import copy

import numpy as np
import pytest
import torch

from fedpriv.data.rows import Rows
from fedpriv.experiment.settings import Training
from fedpriv.privacy.mechanism import AdaptiveBound
from fedpriv.privacy.randomness import Randomness
from fedpriv.training import loop
from fedpriv.training.loop import Member, clipped_gradient, train_cohort
from fedpriv.training.task import flatten
from tests.tiny_models import random_rows
from tests.training.reference import (
    assert_close,
    clip_and_add,
    private_member,
    row_loss,
    tiny_task,
    unit_gradients,
)

ADAMW = Training(
    batch_size=3, local_epochs=2, optimizer="adamw", learning_rate=1e-3, weight_decay=0.01
)
SGD = Training(batch_size=3, local_epochs=2, optimizer="sgd", learning_rate=0.05, momentum=0.5)


def trained(task, members, settings, **options):
    """(update, loss, clip norm) for each member, in the members' order."""
    results = {}
    for piece in train_cohort(task, task.initial_parameters(), members, settings, **options):
        rows = zip(piece.updates, piece.losses, piece.clip_norms, strict=True)
        results.update(zip(piece.members, rows, strict=True))
    return [results[position] for position in range(len(members))]


def plain_member(task, rows, seed=0):
    return Member(task.prepare(rows), Randomness.seeded(seed))


def torch_loop(task, rows, settings, mu=0.0):
    """Padded batches through the stock model, its own loss, and torch's own optimizer."""
    model, randomness = copy.deepcopy(task.module).eval(), Randomness.seeded(0)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    start = [parameter.detach().clone() for parameter in trainable]
    if settings.optimizer == "adamw":
        optimizer = torch.optim.AdamW(trainable, settings.learning_rate, weight_decay=0.01)
    else:
        optimizer = torch.optim.SGD(trainable, settings.learning_rate, momentum=settings.momentum)
    texts = [torch.from_numpy(ids).long() for ids in np.split(rows.tokens, rows.offsets[1:-1])]
    for _ in range(settings.local_epochs):
        for batch in torch.from_numpy(randomness.permutation(len(rows))).split(settings.batch_size):
            ids = torch.nn.utils.rnn.pad_sequence([texts[i] for i in batch], batch_first=True)
            labels = torch.from_numpy(rows.labels)[batch]
            if task.settings.task == "causal-lm":
                labels = ids.masked_fill(ids == 0, -100)
            loss = model(input_ids=ids, attention_mask=ids != 0, labels=labels).loss
            distance = sum((p - s).square().sum() for p, s in zip(trainable, start, strict=True))
            optimizer.zero_grad()
            (loss + mu / 2 * distance).backward()
            optimizer.step()
    return torch.cat([(p.detach() - s).flatten() for p, s in zip(trainable, start, strict=True)])


@pytest.mark.parametrize(
    ("architecture", "kind", "tune", "settings", "mu"),
    [
        ("albert", "classification", "full", ADAMW, 0.0),
        ("bert", "classification", "lora", ADAMW, 0.0),
        ("bert", "classification", "full", SGD, 2.0),
        ("gpt2", "causal-lm", "full", SGD, 0.0),
        ("gpt2", "causal-lm", "lora", SGD, 2.0),
    ],
)
def test_without_privacy_the_weights_are_those_of_a_torch_loop(
    tmp_path, architecture, kind, tune, settings, mu
):
    task = tiny_task(tmp_path, architecture, kind, tune, runtime={"microbatch_size": 2})
    rows = random_rows(7)
    [(update, _, _)] = trained(task, [plain_member(task, rows)], settings, proximal_mu=mu)
    # Transformers works out a language model's loss in float32.
    assert_close(update, torch_loop(task, rows, settings, mu), 1e-5 if "lm" in kind else 1e-7)


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(
    ("architecture", "kind", "tune", "dropout"),
    [
        ("bert", "classification", "lora", True),
        ("albert", "classification", "full", True),
        ("gpt2", "causal-lm", "lora", True),
        ("gpt2", "causal-lm", "full", True),
        ("electra", "classification", "full", False),
        ("opt", "causal-lm", "full", False),
    ],
)
def test_a_cohort_gives_the_updates_of_clients_run_one_by_one(
    tmp_path, architecture, kind, tune, dropout, private
):
    task = tiny_task(tmp_path, architecture, kind, tune, dropout=dropout)
    tables = [random_rows(n, seed=i, longest=6 + 9 * i) for i, n in enumerate([1, 7, 2, 4, 1])]

    def member(i):
        if not private:
            return plain_member(task, tables[i], i)
        options = {"rate": 0.6, "noise": 0.01, "steps": 1 + i % 3, "adaptive": AdaptiveBound()}
        return private_member(task, tables[i], 0.5 + i, seed=i, **options)

    settings = ADAMW if tune == "lora" else SGD
    together = trained(task, [member(i) for i in range(5)], settings, proximal_mu=0.1)
    for i, (update, loss, clip_norm) in enumerate(together):
        [alone] = trained(task, [member(i)], settings, proximal_mu=0.1)
        assert_close(update, alone[0], 1e-7)
        assert loss == pytest.approx(alone[1], nan_ok=True)
        assert clip_norm == pytest.approx(alone[2])


def test_a_cohort_is_cut_into_pieces_that_give_the_same_updates(tmp_path, monkeypatch):
    task = tiny_task(tmp_path, "bert", dropout=True)

    def members():
        return [plain_member(task, random_rows(1 + i, seed=i), i) for i in range(5)]

    whole = trained(task, members(), SGD)
    monkeypatch.setattr(loop, "PIECE_VALUES", 2 * task.engine.size)
    pieces = train_cohort(task, task.initial_parameters(), members(), SGD)
    assert [len(piece.members) for piece in pieces] == [2, 2, 1]
    assert_close([r[0] for r in trained(task, members(), SGD)], [r[0] for r in whole])


def test_a_client_that_diverges_or_has_no_rows_harms_no_other(tmp_path):
    task = tiny_task(tmp_path, "bert", dropout=True)
    task.model.get_input_embeddings().weight.data[100] = np.nan
    tables = [Rows.of([[5, 6, 7]], [0]), Rows.of([[5, 100]], [1]), Rows.of([[]], [0]), Rows.of([])]
    results = trained(task, [plain_member(task, rows) for rows in tables], SGD)
    assert_close(results[0][0], trained(task, [plain_member(task, tables[0])], SGD)[0][0])
    assert np.isnan(results[1][0]).any()
    for update, loss, _ in results[2:]:
        assert not update.any()
        assert np.isnan(loss)


def test_a_private_step_divides_the_drawn_rows_sum_by_the_expected_size(tmp_path):
    task, rows = tiny_task(tmp_path, "bert"), random_rows(20)
    member = private_member(task, rows, 0.01, rate=0.33, noise=1e-7)
    drawn = member.dpsgd.draw(Randomness.seeded(0))
    [(update, loss, _)] = trained(task, [member], Training(optimizer="sgd", learning_rate=2.0))
    total = clip_and_add(unit_gradients(task.module, rows)[drawn], 0.01)
    assert_close(update, -2.0 * total / 6.6, 1e-5)
    assert loss == pytest.approx(np.mean([row_loss(task.module, rows, i).item() for i in drawn]))


def test_an_empty_draw_is_a_step_of_pure_noise_on_every_coordinate(tmp_path):
    task, rows = tiny_task(tmp_path, "bert", tune="full"), random_rows(10)
    member = private_member(task, rows, 0.5, rate=1e-9, noise=3.0, steps=4)
    [(update, loss, _)] = trained(task, [member], Training(optimizer="sgd", learning_rate=1e-8))
    assert np.isnan(loss)
    assert update.std() == pytest.approx(0.5 * 3.0 * 2, rel=0.03)
    assert np.count_nonzero(update) >= len(update) - 2


@pytest.mark.parametrize("first", [0.1, 10])
def test_an_adaptive_bound_moves_toward_the_quantile(tmp_path, first):
    task, rows = tiny_task(tmp_path, "gpt2", "causal-lm"), random_rows(40)
    median = float(unit_gradients(task.module, rows).norm(dim=1).median())
    adaptive = AdaptiveBound(learning_rate=0.5)
    member = private_member(task, rows, first * median, steps=14, adaptive=adaptive)
    [(_, _, bound)] = trained(task, [member], Training(optimizer="sgd", learning_rate=1e-6))
    assert bound == pytest.approx(median, rel=0.3)


@pytest.mark.parametrize("architecture", ["bert", "electra"])
def test_dropout_follows_the_members_key_and_leaves_the_global_generator_alone(
    tmp_path, architecture
):
    task, rows = tiny_task(tmp_path, architecture, dropout=True), random_rows(4)
    parameters, totals = task.initial_parameters(), []
    for seed in (0, 0, 1):
        torch.rand(1)
        state = torch.get_rng_state()
        member = private_member(task, rows, 1.0, seed=seed)
        totals.append(clipped_gradient(task, parameters, member).total)
        assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(totals[0], totals[1])
    assert not torch.allclose(totals[0], totals[2])
    scores = [task.predict(parameters, task.prepare(rows)).loss for _ in range(2)]
    assert np.array_equal(*scores)


@pytest.mark.parametrize(
    ("architecture", "setting"),
    [
        ("bert", "attention_probs_dropout_prob"),
        ("gpt2", "attn_pdrop"),
        ("modernbert", "attention_dropout"),
        ("mistral", "attention_dropout"),
    ],
)
def test_attention_with_a_vanishing_dropout_rate_equals_attention_with_none(
    tmp_path, architecture, setting
):
    task = tiny_task(tmp_path, architecture, dropout=True, config={setting: 1e-9})
    for layer in task.module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 1e-9
    rows = random_rows(6, longest=30)
    clipped = clipped_gradient(task, task.initial_parameters(), private_member(task, rows, 0.01))
    assert_close(clipped.total, clip_and_add(unit_gradients(task.module, rows), 0.01), 1e-5)


def test_training_leaves_the_task_and_the_given_parameters_as_they_were(tmp_path):
    task = tiny_task(tmp_path, "bert", tune="full", dropout=True)
    parameters = task.initial_parameters()
    before = flatten(parameters)
    list(train_cohort(task, parameters, [plain_member(task, random_rows(5))], ADAMW))
    assert np.array_equal(flatten(parameters), before)
    assert np.array_equal(flatten(task.initial_parameters()), before)
    assert task.model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(layer) for layer in task.module.modules())
