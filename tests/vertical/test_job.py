import numpy as np
import pytest
from sklearn.model_selection import train_test_split

from fedpriv.errors import FedprivError
from fedpriv.vertical.job import Training, host_and_port, job_from
from fedpriv.vertical.schedule import Schedule, split

JOB = {"address": "a.org:1", "first.name": "a", "second.name": "b", "second.label": "y"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"address": "a.org"}, "address: 'a.org' should be HOST:PORT"),
        ({"address": "https://a.org:1"}, "should be HOST:PORT"),
        ({"address": "a.org:99999"}, "should be HOST:PORT"),
        ({"first.label": "y"}, "exactly one of first.label and second.label"),
        ({"second.label": None}, "exactly one of"),
        ({"second.name": "A"}, "must differ"),
        ({"first.name": "../a"}, "first.name: should be a name of letters"),
        ({"first.positive": "1"}, "belongs with the party that has a `label`"),
        ({"epochs": 3}, "Did you mean training.epochs"),
        ({"training.learning_rate": float("nan")}, "training.learning_rate"),
        ({"training.class_weight": 0}, "training.class_weight"),
        ({"open": "all"}, "'nothing', 'own' or 'model'"),
    ],
)
def test_a_fault_in_the_job_is_named(changes, message):
    with pytest.raises(FedprivError, match=message):
        job_from(JOB | changes)


def test_an_address_may_be_ipv6():
    assert host_and_port("[::1]:7411") == ("::1", 7411)


def test_the_split_is_scikit_learn_s():
    rows = np.arange(569)
    expected = train_test_split(rows, test_size=0.2, random_state=42)
    assert [part.tolist() for part in split(job_from(JOB), rows)] == [e.tolist() for e in expected]


@pytest.mark.parametrize("rows", [10, 2048, 2049, 1_000_000])
def test_batches_cover_every_row_once_and_none_is_tiny(rows):
    batches = [range(rows)[batch] for batch in Schedule.of(Training(), rows).batches]
    sizes = [len(batch) for batch in batches]
    assert [row for batch in batches for row in batch] == list(range(rows))
    assert max(sizes) <= min(min(sizes) + 1, 2048)


def test_a_penalty_that_plain_steps_cannot_bear_is_refused():
    with pytest.raises(FedprivError, match="flip the weights"):
        Schedule.of(Training(optimizer="sgd", learning_rate=1, l2=1000), 400)


@pytest.mark.parametrize(
    ("rows", "fraction", "held_out"), [(15, None, 0), (95, None, 0), (100, None, 20), (15, 0.2, 3)]
)
def test_no_score_is_opened_over_a_handful_of_rows_unless_the_job_says_so(rows, fraction, held_out):
    parties = {"first.name": "a", "second.name": "b", "second.label": "y", "address": "a:1"}
    job = job_from(parties | {"test_fraction": fraction})
    assert [len(part) for part in split(job, np.arange(rows))] == [rows - held_out, held_out]
