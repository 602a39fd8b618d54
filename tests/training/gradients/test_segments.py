import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpriv.training.gradients.microbatches import Work
from fedpriv.training.gradients.segments import Segments
from fedpriv.training.gradients.sums import row_squares

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@quick
@given(st.lists(st.integers(1, 300), min_size=1, max_size=25))
def test_buckets_hold_each_segment_whole_and_padded_with_its_own_entries(lengths):
    segments = Segments(np.array(lengths), torch.device("cpu"))
    values = torch.arange(sum(lengths))
    assert torch.equal(segments.join(segments.split(values)), values)
    for bucket, part in zip(segments.buckets, segments.split(segments.index), strict=True):
        assert (part == bucket.members[:, None]).all()
    ones = segments.split(torch.ones(sum(lengths), 1), zeroed=True)
    assert segments.collect([part.sum((1, 2)) for part in ones]).tolist() == lengths


@quick
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 40)), max_size=30), st.booleans())
def test_microbatches_keep_units_whole_and_to_the_budget(rows, padded):
    units, sizes = np.array(rows, np.int64).reshape(-1, 2).T
    work = Work(units, units % 3, np.ones(len(rows)), sizes, 64, padded)
    parts = list(work.cut(work.ordered(), together=units))
    assert sorted(row for part in parts for row in part) == list(range(len(rows)))
    assert sum(len(set(units[part])) for part in parts) == len(set(units))
    for part in parts:
        cost = sizes[part].max() * len(part) if padded else sizes[part].sum()
        assert cost <= 64 or len(set(units[part])) == 1


def test_the_norm_of_a_large_float32_gradient_does_not_drift():
    values = torch.rand(1, 3072, 3072, generator=torch.Generator().manual_seed(0))
    exact = values.double().square().sum()
    assert abs(row_squares(values)[0] / exact - 1) < 1e-6
