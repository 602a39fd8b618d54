"""Every architecture against the stock model, run on one row at a time in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedpriv.data.rows import Rows
from fedpriv.experiment.settings import Runtime
from fedpriv.training import backbone
from fedpriv.training.loop import clipped_gradient, clipped_gradients
from fedpriv.training.tasks import load_task
from tests.tiny_models import DECODERS, random_rows
from tests.training.reference import (
    LABELS,
    assert_close,
    clip_and_add,
    private_member,
    row_loss,
    tiny_task,
    unit_gradients,
)

PACKED = [*backbone.ENCODERS, *backbone.DECODERS]
CLASSIFIERS = [(name, "classification") for name in (*PACKED, "electra", "mpnet", "gpt_neox")]
LANGUAGE_MODELS = [(name, "causal-lm") for name in DECODERS]
# These compute their normalisation or their positions in float32 whatever the model's type.
PARTLY_FLOAT32 = ("llama", "mistral", "qwen2", "qwen3", "modernbert", "gemma")


def assert_exact(task, rows, tolerance=1e-9):
    gradients = unit_gradients(task.module, rows)
    clip_norm = float(gradients.norm(dim=1).quantile(0.45))
    member = private_member(task, rows, clip_norm)
    clipped = clipped_gradient(task, task.initial_parameters(), member)
    assert_close(clipped.total, clip_and_add(gradients, clip_norm), tolerance)
    assert clipped.within == float((gradients.norm(dim=1) <= clip_norm).sum()) - len(gradients) / 2


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize(("architecture", "kind"), CLASSIFIERS + LANGUAGE_MODELS)
def test_clipped_sum_and_losses_equal_a_loop_over_rows(tmp_path, architecture, kind, tune):
    task = tiny_task(tmp_path, architecture, kind, tune)
    tolerance = 1e-5 if architecture in PARTLY_FLOAT32 else 1e-9
    # Short rows get ghost norms, and long ones real gradients.
    assert_exact(task, random_rows(6, longest=4), tolerance)
    rows = random_rows(6, longest=90, units=[0, 1, 2, 0, 3, 0])
    assert_exact(task, rows, tolerance)
    predictions = task.predict(task.initial_parameters(), task.prepare(rows))
    with torch.no_grad():
        expected = [row_loss(task.module, rows, i) for i in range(len(rows))]
    assert_close(predictions.loss / predictions.targets, expected, tolerance)
    assert task.backbone.packs == (architecture in PACKED)
    if task.backbone.packs:
        assert not task.engine.one_by_one


@pytest.mark.parametrize("architecture", PACKED)
def test_changing_a_packed_row_changes_no_other_rows_gradient(tmp_path, architecture):
    kind = "causal-lm" if architecture in DECODERS else "classification"
    task = tiny_task(tmp_path, architecture, kind, "full", dropout=True)
    rows = [random_rows(1, shortest=n, longest=n, seed=n) for n in (9, 8, 5, 7, 30)]

    def gradients(tables):
        members = [private_member(task, table, 1.0, seed=i) for i, table in enumerate(tables)]
        return [c.total for _, c in clipped_gradients(task, task.initial_parameters(), members)]

    before = gradients(rows[:3])
    for other in rows[3:]:
        after = gradients([rows[0], other, rows[2]])
        assert not torch.allclose(before[1], after[1])
        for i in (0, 2):
            assert_close(after[i], before[i], 1e-5 if architecture in PARTLY_FLOAT32 else 1e-12)


@pytest.mark.parametrize("microbatch_size", [1, 2, 5, None])
def test_every_microbatch_size_gives_the_same_sum_for_persons(tmp_path, microbatch_size):
    task = tiny_task(tmp_path, "albert", tune="full", runtime={"microbatch_size": microbatch_size})
    assert_exact(task, random_rows(11, units=[0, 1, 1, 2, 1, 3, 1, 1, 1, 4, 2]))


@pytest.mark.parametrize("architecture", ["roberta", "bert", "gpt2"])
def test_a_padding_token_inside_a_text_is_read_as_the_stock_model_reads_it(tmp_path, architecture):
    task = tiny_task(tmp_path, architecture, tune="full")
    assert_exact(task, Rows.of([[5, 0, 6, 7], [8, 9, 0], [0, 4, 4, 4, 4], [7]], [0, 1, 1, 0]))


@pytest.mark.parametrize("config", [{"inner_group_num": 2}, {"num_hidden_groups": 2}])
def test_albert_may_share_its_layers_in_other_ways(tmp_path, config):
    assert_exact(tiny_task(tmp_path, "albert", tune="full", config=config), random_rows(6))


def test_modernbert_can_pool_by_the_mean(tmp_path):
    task = tiny_task(tmp_path, "modernbert", tune="full", config={"classifier_pooling": "mean"})
    assert_exact(task, random_rows(6), 1e-5)


def test_frozen_a_matrices_do_not_travel(tmp_path):
    task = tiny_task(tmp_path, "bert", lora_freeze_a=True, lora_rank=3)
    shapes = {value.shape for name, value in task.initial_parameters().items() if "lora" in name}
    assert shapes == {(16, 3)}
    assert_exact(task, random_rows(6))


@pytest.mark.parametrize(("kind", "tune"), [("causal-lm", "lora"), ("causal-lm", "full")])
def test_float32_at_a_size_that_takes_the_fast_products_matches_float64(tmp_path, kind, tune):
    config = {"n_embd": 128, "vocab_size": 9000, "initializer_range": 0.02}
    task = tiny_task(tmp_path, "gpt2", kind, tune, double=False, config=config)
    rows = random_rows(6, shortest=60, longest=120)
    clipped = clipped_gradient(task, task.initial_parameters(), private_member(task, rows, 0.01))
    assert clipped.total.dtype == torch.float32
    expected = clip_and_add(unit_gradients(task.module.double(), rows), 0.01)
    assert_close(clipped.total, expected, 2e-5)


@pytest.mark.parametrize(
    ("architecture", "kind"), [("bert", "classification"), ("gpt2", "causal-lm")]
)
@pytest.mark.parametrize("tune", ["lora", "full"])
def test_bfloat16_keeps_the_bound_and_stays_near_float32(tmp_path, architecture, kind, tune):
    runtime = {"precision": "bfloat16"}
    task = tiny_task(tmp_path, architecture, kind, tune, double=False, runtime=runtime)
    rows = random_rows(4, units=[0, 0, 0, 0])
    clipped = clipped_gradient(task, task.initial_parameters(), private_member(task, rows, 0.01))
    assert float(clipped.total.double().norm()) == pytest.approx(0.01, rel=1e-5)
    assert_close(clipped.total, clip_and_add(unit_gradients(task.module, rows), 0.01), 0.1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize(("architecture", "kind"), [CLASSIFIERS[1], LANGUAGE_MODELS[0]])
def test_a_gpu_gives_the_sum_of_a_loop_on_the_cpu(tmp_path, architecture, kind, tune):
    task, rows = tiny_task(tmp_path, architecture, kind, tune), random_rows(6, longest=90)
    on_gpu = load_task(task.settings, LABELS, seed=0, runtime=Runtime(device="cuda"))
    member = private_member(on_gpu, rows, 0.01)
    clipped = clipped_gradient(on_gpu, task.initial_parameters(), member)
    assert_close(clipped.total.cpu(), clip_and_add(unit_gradients(task.module, rows), 0.01), 1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize("architecture", ["bert", "llama", "electra"])
def test_a_row_with_a_non_finite_loss_adds_nothing(tmp_path, architecture, tune, bad):
    task = tiny_task(tmp_path, architecture, tune=tune)
    rows = Rows.of([[5, 6, 7], [8, 100, 9, 5], [4, 4], [9, 8, 7, 6, 5]], [0, 1, 1, 0])
    expected = clip_and_add(unit_gradients(task.module, rows.take(np.array([0, 2, 3]))), 1e-4)
    task.model.get_input_embeddings().weight.data[100] = bad
    clipped = clipped_gradient(task, task.initial_parameters(), private_member(task, rows, 1e-4))
    assert_close(clipped.total, expected, 1e-5)
    assert clipped.within == -1.5


def test_rows_that_the_model_cannot_read_are_blanks_and_long_ones_are_cut(tmp_path):
    task = tiny_task(tmp_path, "roberta")
    long = list(range(3, 203))
    rows = Rows.of([[5, 6], [], [5, 10**6], [-1], [7, 8], [7, 9], long], [0, 0, 1, 1, 2, -1, 1])
    clipped = clipped_gradient(task, task.initial_parameters(), private_member(task, rows, 0.01))
    usable = Rows.of([[5, 6], long[:129]], [0, 1])
    assert_close(clipped.total, clip_and_add(unit_gradients(task.module, usable), 0.01))
    predictions = task.predict(task.initial_parameters(), task.prepare(rows))
    assert predictions.targets.tolist() == [1, 0, 0, 0, 0, 0, 1]
    assert predictions.probabilities[1].tolist() == [0.5, 0.5]
    assert predictions.probabilities[5, 0] != 0.5


def test_a_model_that_feels_padding_takes_its_rows_one_at_a_time(tmp_path):
    task = tiny_task(tmp_path, "convbert", lora_targets=["query", "value"])
    assert task.most_rows == 1
    assert_exact(task, replace(random_rows(6, longest=30), units=np.array([0, 0, 1, 2, 3, 3])))


@pytest.mark.parametrize("architecture", ["electra", "mpnet"])
def test_weights_that_make_padding_spoil_a_row_let_no_row_affect_another(tmp_path, architecture):
    task = tiny_task(tmp_path, architecture, tune="full")
    task.model.get_input_embeddings().weight.data[task.backbone.pad] = 3e38
    parameters, short = task.initial_parameters(), [[5, 6], [7, 8, 9], [9, 5]]
    alone, beside = (Rows.of([*short, last], [0, 1, 0, 1]) for last in ([], [5, 6, 7, 8, 9]))
    losses = [task.predict(parameters, task.prepare(rows)).loss[:3] for rows in (alone, beside)]
    assert np.isfinite(losses).all() and np.array_equal(*losses)
    one, other = (
        clipped_gradient(task, parameters, private_member(task, rows, 1e-3)).total
        for rows in (alone, beside)
    )
    assert float((one - other).norm()) == pytest.approx(1e-3, rel=1e-3)
