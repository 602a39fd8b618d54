"""Messages from sites, as the server reads them."""

import functools
import json

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import experiment_from
from fedpriv.flower.internals import act_as_server
from fedpriv.privacy.aggregation import plan_aggregation
from fedpriv.privacy.plan import plan_with_defaults
from fedpriv.privacy.randomness import Randomness
from fedpriv.runs.scores import scores_from, sums_size
from fedpriv.strategies.collecting import Collector
from fedpriv.strategies.layout import Layout
from fedpriv.strategies.protocol import Statistics, read_introduction
from tests.fuzz.cases import NUMBERS, fuzz, mangled, mutated, over_the_wire

LABELS, SIZE = ["a", "b"], sums_size(2)
GUARANTEES = [("record", "local"), ("none", None), ("none", "distributed")]
GUARANTEES += [
    (unit, trust) for unit in ("record", "client") for trust in ("central", "distributed")
]
METRICS = ["num-examples", "clip-norm", "noise-variance", "within-bound", "round"]


@functools.cache
def experiment(unit, trust):
    settings = {"data.source": "x.csv", "privacy.unit": unit, "privacy.trust": trust}
    return experiment_from(settings | {"privacy.clipping": None if unit == "none" else "adaptive"})


@functools.cache
def plan_for(unit, trust):
    return plan_with_defaults(experiment(unit, trust), Facts.of([50, 60, 70], [9] * 3, LABELS))


def reply_like(blank, luck):
    values = np.frombuffer(luck.randbytes(blank.nbytes), blank.dtype)
    if blank.dtype.kind == "f" and luck.random() < 0.9:
        some = [0.0, 0.1, -0.1, luck.choice(NUMBERS), -luck.choice(NUMBERS)]
        values = np.array(luck.choices(some, k=len(blank)), float)
    if luck.random() < 0.2:
        values = np.ones(len(blank), luck.choice(["f2", "f4", "g", ">f8", "i1", "u8", "c8", "U1"]))
    array = Array(values)
    array.data = mangled(array.data, luck) if luck.random() < 0.2 else array.data
    metrics = {"num-examples": 50} | {
        name: float(luck.choice(NUMBERS)) for name in luck.sample(METRICS, luck.randrange(3))
    }
    content = RecordDict({"a": ArrayRecord({"values": array}), "m": MetricRecord(metrics)})
    return over_the_wire(content, luck) if luck.random() < 0.2 else content


def test_no_reply_breaks_a_release_or_makes_it_non_finite():
    act_as_server()

    def read(luck):
        plan, stage = (
            plan_for(*luck.choice(GUARANTEES)),
            luck.choice(["train", "statistics", "scores"]),
        )
        aggregation = plan_aggregation(plan, stage, SIZE, members=3)
        whole_models = stage == "train" and luck.random() < 0.5
        layout = Layout({"values": np.zeros(SIZE, np.float32)}) if whole_models else None
        blank, count = aggregation.empty().values, luck.randint(1, 2)
        replies = [
            Message(reply_like(blank, luck), reply_to=Message(RecordDict(), 2 + n, "train"))
            for n in range(count)
        ]
        collected = Collector(aggregation, layout).collect(replies)
        assert collected.answered + len(collected.failures) == count
        if released := aggregation.release(collected.total, Randomness.seeded(0)):
            mean, std, weight = released.mean, released.variance**0.5, released.weight
            assert np.isfinite([*mean, std, released.clip_norm or 0]).all()
            Statistics(mean=mean.tolist(), noise_std=std)
            scores = scores_from(mean * weight, LABELS, "classification", std * weight, weight)
            json.dumps(scores.to_json(), allow_nan=False)

    fuzz(read, 400)


def test_no_introduction_breaks_the_plan():
    def read(luck):
        said = {"name": "a", "train_units": 50, "test_units": 9, "labels": LABELS}
        text = json.dumps(mutated(said, luck, ["train_units", "test_units"]))
        site = read_introduction(RecordDict({"fedpriv": ConfigRecord({"introduction": text})}))
        facts = Facts.of([site.train_units, 60, 70], [site.test_units, 9, 9], LABELS)
        assert (plan_with_defaults(experiment(*luck.choice(GUARANTEES)), facts).epsilon or 0) <= 3

    fuzz(read, 100)


@pytest.mark.parametrize("count", [1e-300, 1e-12])
def test_a_forged_count_of_next_to_no_rows_gives_no_scores(count):
    assert not scores_from(np.full(SIZE, count), LABELS, "classification").metrics
