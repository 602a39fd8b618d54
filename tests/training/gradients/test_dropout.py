import numpy as np
import pytest
import torch

from fedpriv.training.gradients.dropout import Masks
from fedpriv.training.gradients.segments import Segments


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_drop_at_the_rate_and_are_uncorrelated(rate):
    masks = Masks(np.arange(40, dtype=np.uint64), Segments(np.full(40, 25), torch.device("cpu")))
    first, second = (masks.apply(torch.ones(1000, 256), masks.draw(1000), rate) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    # The next layer, the next token, the next row and the next feature.
    for other in (second, first.roll(1, 0), first.roll(25, 0), first.roll(1, 1)):
        assert abs(np.corrcoef(first.flatten(), other.flatten())[0, 1]) < 0.01
