import pytest
import torch
from safetensors.torch import load, save

from fedpriv.training.optimizers import SGD, AdamW

GRADIENTS = torch.randn(6, 3, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: SGD(0.1, 0.9), lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)),
        (lambda: SGD(0.1, weight_decay=0.3), lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.3)),
        (lambda: AdamW(0.1, 0.3), lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.3)),
    ],
)
def test_steps_equal_torchs_across_a_save_and_load(ours, theirs):
    values = torch.ones(3, 5, dtype=torch.float64)
    parameter, state = values.clone().requires_grad_(), {}
    reference = theirs([parameter])
    for gradient in GRADIENTS:
        optimizer = ours()
        optimizer.state = load(save(state))
        optimizer.step(values, gradient)
        state = optimizer.state
        parameter.grad = gradient.clone()
        reference.step()
    torch.testing.assert_close(values, parameter.detach())


def test_adamw_gives_the_same_steps_to_a_tensor_of_many_slices():
    gradient = torch.randn(3, 400_000, generator=torch.Generator().manual_seed(0))
    parameter, values = torch.ones_like(gradient).requires_grad_(), torch.ones_like(gradient)
    parameter.grad = gradient
    torch.optim.AdamW([parameter], 0.1, weight_decay=0.3).step()
    AdamW(0.1, 0.3).step(values, gradient)
    torch.testing.assert_close(values, parameter.detach())


def test_adamw_takes_the_known_noise_variance_out_of_its_second_moment():
    """A gradient of 1 under noise of 1 should move at the full rate, not at 1 / sqrt(2) of it."""
    generator = torch.Generator().manual_seed(0)
    optimizer, values = AdamW(1.0), torch.zeros(2, 2000)
    for _ in range(600):
        before = values.clone()
        gradient = 1 + torch.randn(values.shape, generator=generator)
        optimizer.step(values, gradient, torch.tensor([[1.0], [0.0]]))
    assert (before - values).mean(1).tolist() == pytest.approx([1.0, 0.5**0.5], rel=0.03)


def test_adamw_does_not_blow_up_where_there_is_only_noise():
    generator = torch.Generator().manual_seed(0)
    optimizer, values = AdamW(1.0), torch.zeros(5000)
    optimizer.step(values, 7 * torch.randn(5000, generator=generator), 49.0)
    assert values.abs().max() < 11
