"""Mutated messages and settings files end in a FedprivError or a failed client, never worse.

FUZZ_CASES sets how many of each are tried.
"""

import contextlib
import json
import os
import random

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedpriv.deployment.policy import SiteSettings
from fedpriv.errors import FedprivError
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import experiment_from, load_experiment, recipes
from fedpriv.experiment.validation import dotted_keys, read_toml, validated
from fedpriv.flower.internals import act_as_server
from fedpriv.privacy.aggregation import plan_aggregation
from fedpriv.privacy.plan import plan_with_defaults
from fedpriv.privacy.randomness import Randomness
from fedpriv.strategies.collecting import Collector
from fedpriv.strategies.layout import Layout
from fedpriv.strategies.protocol import Job, read_instruction
from fedpriv.vertical import job as vertical

CASES = int(os.environ.get("FUZZ_CASES", 150))
NUMBERS = [0, 1, 2, -1, 7, 10**6, 10**9, 10**30, 0.05, 0.5, 0.999999, 1e-9, 1e-300, 1e300, np.nan]
WORDS = [
    "",
    "none",
    "client",
    "central",
    "distributed",
    "adaptive",
    "fedprox",
    "lora",
    "\0",
    "../x",
]
ODD = [
    *NUMBERS,
    *NUMBERS,
    *WORDS,
    None,
    True,
    [],
    [0, 1, 2],
    ["a", "a"],
    {},
    {"0": 1},
    {"9": 10**9},
]


def plan_for(trust, unit="record"):
    settings = {"data.source": "x.csv", "privacy.trust": trust, "privacy.unit": unit}
    experiment = experiment_from(settings | {"privacy.clipping": "adaptive"})
    return plan_with_defaults(experiment, Facts.of([50, 60, 70], [9] * 3, ["a", "b"]))


def mangled(content, luck):
    content = bytearray(content)
    for _ in range(luck.randint(1, 3)):
        at, piece = luck.randrange(len(content) + 1), str(luck.choice(ODD)).encode()
        content[at : at + luck.randrange(8)] = luck.choice([piece, luck.randbytes(2), b"[" * 999])
    return bytes(content)


def test_a_mutated_job_gives_a_sound_plan_or_a_refusal():
    luck, plans = random.Random(0), [plan_for(t) for t in ("local", "central", "distributed")]
    keys = [f"experiment.{key}" for key in dotted_keys(type(plans[0].experiment))]
    keys += ["facts.sizes", "facts.test_units", "names", "run", "format"]
    accepted = 0
    for _ in range(CASES):
        plan = luck.choice(plans)
        job = Job(run="0" * 32, experiment=plan.experiment, facts=plan.facts).model_dump()
        request = {"stage": "train", "attempt": 1, "members": [0, 1, 2], "clip_norm": 1.0}
        for key in luck.sample(keys, luck.randint(1, 2)):
            *sections, name = key.split(".")
            table = job
            for section in sections:
                table = table[section]
            table[name] = luck.choice(ODD)
        if luck.random() < 0.2:
            request[luck.choice(list(request))] = luck.choice(ODD)
        texts = ConfigRecord({"job": json.dumps(job), "request": json.dumps(request)})
        with contextlib.suppress(FedprivError):
            plan = read_instruction(RecordDict({"fedpriv": texts})).plan
            accepted += 1
            assert (plan.epsilon or 0) <= (plan.experiment.privacy.epsilon or np.inf), job
    assert accepted


@pytest.mark.parametrize(
    ("trust", "unit"), [("local", "record"), ("central", "record"), ("central", "client")]
)
def test_a_mutated_reply_never_makes_the_release_non_finite(trust, unit):
    act_as_server()
    luck, model = random.Random(1), {"w": np.zeros(3, np.float32)}
    aggregation = plan_aggregation(plan_for(trust, unit), "train", 3)
    collector, asked = Collector(aggregation, Layout(model)), Message(RecordDict(), 2, "train")
    names = ["num-examples", "clip-norm", "noise-variance", "within-bound", "round"]
    for _ in range(CASES):
        array = Array(np.array([luck.choice(NUMBERS) for _ in range(3)], float))
        array.data = mangled(array.data, luck) if luck.random() < 0.5 else array.data
        metrics = {"num-examples": 50} | {luck.choice(names): float(luck.choice(NUMBERS))}
        content = RecordDict({"a": ArrayRecord({"w": array}), "m": MetricRecord(metrics)})
        collected = collector.collect([Message(content, reply_to=asked)])
        assert collected.answered + len(collected.failures) == 1
        if released := aggregation.release(collected.total, Randomness.seeded(0)):
            assert np.isfinite([*released.mean, released.variance, released.clip_norm]).all()


VERTICAL = b"""address = "localhost:7411"
first = { name = "a", id = "i" }
second = { name = "b", id = "i", label = "y" }"""
SITE = b"""name = "a"
data.source = "x.csv"
policy = { models = ["m"], epsilon = 1.0 }
ledger.name = "a"
"""


@pytest.mark.parametrize(
    ("original", "read"),
    [
        (recipes()["ag-news-gpt2"].read_bytes(), load_experiment),
        (SITE, lambda path: validated(SiteSettings, read_toml(path))),
        (VERTICAL, vertical.load_job),
    ],
    ids=["experiment", "policy", "vertical job"],
)
def test_a_mangled_file_is_read_or_refused(original, read, tmp_path):
    luck, path = random.Random(2), tmp_path / "file.toml"
    path.write_bytes(original)
    assert read(path)
    for _ in range(CASES):
        path.write_bytes(mangled(original, luck))
        with contextlib.suppress(FedprivError):
            read(path)
