"""The engine on plain torch modules, as in a loop of one's own."""

import copy
import gc
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedpriv.errors import FedprivError
from fedpriv.training.gradients.engine import Engine
from fedpriv.training.gradients.products import exact_product
from fedpriv.training.gradients.rules import rule, scaled
from tests.tiny_models import tiny_model
from tests.training.reference import assert_close, clip_and_add, flat_gradient

# Rows, positions and features are equally many, so that no shape tells them apart.
N = 6


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x).reshape(len(x), -1)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def linear():
    return nn.Linear(N, N)


def ids(x):
    return (x[..., 0].abs() * 10).long() % N


def tied():
    net = Net(
        lambda m, x: m.out(m.table(ids(x)).tanh()),
        table=nn.Embedding(90, 80, padding_idx=0),
        out=nn.Linear(80, 90),
    )
    net.out.weight = net.table.weight
    return net


def partly_frozen():
    net = Net(lambda m, x: m.c(m.b(m.a(x))), a=linear(), b=linear(), c=linear(), unused=linear())
    (
        net.a.requires_grad_(False),
        net.b.weight.requires_grad_(False),
        net.c.bias.requires_grad_(False),
    )
    return net


def weight_normed():
    with warnings.catch_warnings(action="ignore"):
        return Net(lambda m, x: m.a(x), a=nn.utils.weight_norm(linear()))


FAST = {
    "convolutions": lambda: nn.Sequential(
        nn.Unflatten(1, (1, N)),
        nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 2, stride=2, groups=2, bias=False),
        nn.BatchNorm2d(4).eval().requires_grad_(False),
        nn.Flatten(2),
        nn.Conv1d(4, 3, 2, dilation=2),
        nn.PReLU(3),
        nn.LayerNorm([3, 7]),
        nn.Flatten(),
        nn.Linear(21, 40),
        nn.ReLU(inplace=True),
        nn.RMSNorm(40),
    ),
    "shared": lambda: Net(
        lambda m, x: m.a(m.a(m.b(x)).tanh().sum(1)), a=nn.Linear(90, 90), b=nn.Linear(N, 90)
    ),
    "tied": tied,
    "partly frozen": partly_frozen,
    "in place": lambda: Net(lambda m, x: m.b(m.a(x).relu_()).add_(1), a=linear(), b=linear()),
    "broadcast positions": lambda: Net(
        lambda m, x: x + m.table(torch.arange(N)[None]), table=nn.Embedding(N, N)
    ),
    "checkpointed": lambda: Net(
        lambda m, x: m.b(
            torch.utils.checkpoint.checkpoint(lambda x: m.a(x).tanh(), x, use_reentrant=False)
        ),
        a=linear(),
        b=linear(),
    ),
}
SLOW = {
    "bare parameter": lambda: Net(
        lambda m, x: m.a(x) * m.gain, a=linear(), gain=nn.Parameter(torch.randn(N))
    ),
    "weight used outside its layer": lambda: Net(lambda m, x: m.a(x) @ m.a.weight, a=linear()),
    "subclass": lambda: Net(lambda m, x: m.a(x), a=Doubling(N, N)),
    "weight norm": weight_normed,
    "positions first": lambda: Net(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=linear()),
    "flattened": lambda: Net(lambda m, x: m.a(x.flatten(0, 1)), a=linear()),
    "positions with no row axis": lambda: Net(
        lambda m, x: x + m.table(torch.arange(N)), table=nn.Embedding(N, N)
    ),
    "first of broadcast positions": lambda: Net(
        lambda m, x: x + m.table(torch.arange(N)[None])[0], table=nn.Embedding(N, N)
    ),
    "batch statistics by hand": lambda: Net(lambda m, x: m.a(x) + m.a(x).mean(0), a=linear()),
    "scaled by frequency": lambda: Net(
        lambda m, x: m.table(ids(x)), table=nn.Embedding(N, N, scale_grad_by_freq=True)
    ),
    "recurrent": lambda: Net(lambda m, x: m.a(x)[0], a=nn.LSTM(N, 4, batch_first=True)),
    "torch attention": lambda: Net(
        lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(N, 2, batch_first=True)
    ),
}


def build(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, x = make().double(), torch.randn(N, N, N, dtype=torch.float64)
    return model, lambda rows: (model(x[rows]) - 1).square().mean(1)


def assert_exact(model, losses, engine, microbatch_size=N):
    gradients = torch.stack([flat_gradient(losses([i])[0], model) for i in range(N)])
    clip_norm = float(gradients.norm(dim=1).mean())
    sums = engine.clipped_sum(losses, range(N), clip_norm, microbatch_size=microbatch_size)
    assert_close(sums.norms, gradients.norm(dim=1))
    assert_close(sums.flat[0], clip_and_add(gradients, clip_norm))


@pytest.mark.parametrize("microbatch_size", [N, 4, 1])
@pytest.mark.parametrize("name", FAST)
def test_layers_with_rules_are_exact_in_batches(name, microbatch_size):
    model, losses = build(FAST[name])
    engine = Engine(model)
    assert_exact(model, losses, engine, microbatch_size)
    assert not engine.one_by_one


@pytest.mark.parametrize("microbatch_size", [N, 4])
@pytest.mark.parametrize("name", SLOW)
def test_anything_else_is_exact_one_row_at_a_time(name, microbatch_size):
    model, losses = build(SLOW[name])
    engine = Engine(model)
    assert_exact(model, losses, engine, microbatch_size)
    assert engine.one_by_one


def test_a_layer_that_had_no_gradient_at_first_is_checked_again():
    def positions_first(m, x):
        return m.b(m.a(x.transpose(0, 1)).transpose(0, 1))

    model, losses = build(lambda: Net(positions_first, a=linear(), b=linear()))
    engine, later = Engine(model), model.b.weight.data
    model.b.weight.data = torch.zeros_like(later)
    assert_exact(model, losses, engine)
    model.b.weight.data = later
    assert_exact(model, losses, engine)


def test_an_exact_product_is_close_and_the_same_in_any_order_and_company():
    generator = torch.Generator().manual_seed(0)
    x, matrix = (torch.randn(*shape, generator=generator) for shape in ((50, 385), (385, 3)))
    whole, order = exact_product(x, matrix), torch.randperm(385, generator=generator)
    torch.testing.assert_close(whole, x @ matrix, atol=2e-4, rtol=0)
    alone = [exact_product(row[None, order].double(), matrix[order].double()) for row in x]
    assert torch.equal(torch.cat(alone), exact_product(x.double(), matrix.double()))


def test_a_rule_of_ones_own_keeps_a_layer_on_the_fast_path():
    class Gain(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(width))

        def forward(self, x):
            return x * self.weight

    rule(Gain)(lambda tape, layer, x: scaled(tape, x, layer.weight))
    model, losses = build(lambda: nn.Sequential(linear(), Gain(N), nn.Flatten()))
    engine = Engine(model)
    assert_exact(model, losses, engine)
    assert not engine.one_by_one


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(N), r"Layer 1 \(BatchNorm1d\) mixes the rows"),
        (nn.BatchNorm1d(N, track_running_stats=False).eval(), "mixes the rows"),
        (nn.InstanceNorm1d(N, track_running_stats=True), r"Layer 1 \(InstanceNorm1d\) writes"),
        (nn.Embedding(N, N, max_norm=1.0), r"Layer 1 \(Embedding\) writes"),
    ],
)
def test_layers_that_mix_rows_or_remember_them_are_refused_by_name(layer, message):
    model, losses = build(lambda: nn.Sequential(linear(), layer, nn.Flatten()))
    with pytest.raises(FedprivError, match=message):
        Engine(model).clipped_sum(losses, range(N), 1.0)


def test_bad_arguments_are_refused():
    model, losses = build(partly_frozen)
    engine = Engine(model)
    for clip_norm in (0.0, 1e-30, -1.0, np.nan, np.inf):
        with pytest.raises(FedprivError, match="clip_norm must be"):
            engine.clipped_sum(losses, range(N), clip_norm)
    with pytest.raises(FedprivError, match='reduction="none"'):
        engine.clipped_sum(lambda rows: losses(rows).mean(), range(N), 1.0)
    with pytest.raises(FedprivError, match="6 rows but 2 units"):
        engine.clipped_sum(losses, range(N), 1.0, units=[0, 1])
    with pytest.raises(FedprivError, match="no parameter that requires"):
        Engine(model.requires_grad_(False)).clipped_sum(losses, range(N), 1.0)


def test_no_rows_give_a_sum_of_zeros():
    model, losses = build(tied)
    assert torch.equal(
        Engine(model).clipped_sum(losses, [], 1.0).flat, torch.zeros(1, 7290).double()
    )


def test_a_persons_rows_are_averaged_and_clipped_once():
    model, losses = build(tied)
    persons = [[0, 3, 4], [1], [2, 5]]
    gradients = [flat_gradient(losses(rows).mean(), model) for rows in persons]
    sums = Engine(model).clipped_sum(losses, range(N), 1e-3, units=[7, 8, 9, 7, 7, 9])
    assert_close(sums.flat[0], clip_and_add(gradients, 1e-3))


@pytest.mark.parametrize("seed", range(8))
def test_large_terms_that_cancel_do_not_hide_a_gradient_from_the_clipping(seed):
    generator = torch.Generator().manual_seed(seed)
    model = nn.Linear(200, 200, bias=False)
    x = 1e4 * torch.randn(200, generator=generator) + torch.randn(1, 2, 200, generator=generator)
    signs = torch.tensor([[1.0], [-1.0]]) * torch.randn(200, generator=generator)
    sums = Engine(model).clipped_sum(lambda rows: (model(x) * signs).sum((1, 2)), [0], 1.0)
    assert 0 < sums.flat.double().norm() <= 1


@pytest.mark.parametrize("positions", [1, 2])
@pytest.mark.parametrize(("inputs", "outputs"), [(1e17, 1e-24), (1e-24, 1e17)])
def test_a_factor_whose_squares_underflow_does_not_hide_a_gradient(positions, inputs, outputs):
    model, x = nn.Linear(50, 50, bias=False), torch.full((1, positions, 50), inputs)
    sums = Engine(model).clipped_sum(lambda rows: (model(x) * outputs).sum((1, 2)), [0], 1e-9)
    assert sums.flat.double().norm() <= 1e-9


def test_an_input_changed_after_use_is_an_error_and_not_a_wrong_gradient():
    def changes(m, x):
        y = m.a(x)
        x += 1
        return y

    model, losses = build(lambda: Net(changes, a=linear()))
    with pytest.raises(RuntimeError, match="changed in place"):
        Engine(model).clipped_sum(losses, range(N), 1.0)


def test_the_model_is_left_as_found_and_nothing_piles_up():
    model, losses = build(FAST["convolutions"])
    before = [(dict(vars(layer)), dict(layer._parameters)) for layer in model.modules()]

    def tensors_after_a_step():
        Engine(model).clipped_sum(losses, range(N), 1.0)
        with pytest.raises(ZeroDivisionError):
            Engine(model).clipped_sum(lambda rows: (losses(rows), 1 / 0), range(N), 1.0)
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        assert tensors_after_a_step() == tensors_after_a_step()
    finally:
        gc.enable()
    for layer, (attributes, parameters) in zip(model.modules(), before, strict=True):
        assert vars(layer).keys() == attributes.keys()
        assert all(layer._parameters[name] is value for name, value in parameters.items())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore")
def test_norms_and_sum_equal_those_of_opacus():
    opacus = pytest.importorskip("opacus")
    model = tiny_model("bert").double().eval()
    tokens = torch.randint(3, 259, (N, 9), generator=torch.Generator().manual_seed(0))
    # Opacus needs position ids for every row.
    inputs = {"input_ids": tokens, "position_ids": torch.arange(9).repeat(N, 1)}
    labels = torch.arange(N) % 2

    def losses(rows):
        return functional.cross_entropy(model(tokens[rows]).logits, labels[rows], reduction="none")

    sums = Engine(model).clipped_sum(losses, range(N), 0.1)
    twin = copy.deepcopy(model).train()
    for layer in twin.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    wrapped = opacus.GradSampleModule(twin, loss_reduction="sum")
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(wrapped.parameters(), lr=0),
        noise_multiplier=0,
        max_grad_norm=0.1,
        expected_batch_size=N,
        loss_reduction="sum",
    )
    functional.cross_entropy(wrapped(**inputs).logits, labels, reduction="sum").backward()
    norms = torch.cat([p.grad_sample.flatten(1) for p in twin.parameters()], 1).norm(dim=1)
    optimizer.step()
    assert_close(sums.norms, norms, 1e-6)
    assert_close(sums.flat[0], torch.cat([p.grad.flatten() for p in twin.parameters()]), 1e-5)


def test_the_engine_imports_with_torch_alone():
    code = (
        "import sys, fedpriv.training.gradients.engine\n"
        "print({'transformers', 'peft', 'pydantic', 'flwr', 'ray', 'datasets'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
