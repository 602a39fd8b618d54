"""What a deployment says before and after the messages of a run. None of it costs budget."""

from collections.abc import Mapping
from importlib.metadata import version

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedpriv.experiment.settings import Experiment
from fedpriv.strategies.protocol import (
    ARRAYS,
    METRICS,
    RECORD,
    Job,
    Request,
    Statistics,
    request_record,
)

OPEN = "query.open"  # the settings, which a site needs to count the units that it trains on
OFFER = "query.offer"  # the whole job, so that a refusal comes before any site is charged
FINAL = "query.final"  # the trained model, for the site to keep

# Error codes of replies. Flower's own are below 100.
FAILED, REFUSED, LOST = 100, 101, 102

EXPERIMENT, WEIGHTS, VERSION = "experiment", "weights", "version"


def opening(experiment: Experiment) -> RecordDict:
    text = experiment.model_dump_json(exclude_none=True)
    return RecordDict({RECORD: ConfigRecord({EXPERIMENT: text, VERSION: version("fedpriv")})})


def offer(job: Job, weights_digest: str) -> RecordDict:
    record = _record(job)
    record.update({WEIGHTS: weights_digest, VERSION: version("fedpriv")})
    return RecordDict({RECORD: record})


def final(
    job: Job, arrays: ArrayRecord, statistics: Statistics | None, metrics: Mapping[str, float]
) -> RecordDict:
    return RecordDict(
        {RECORD: _record(job, statistics), ARRAYS: arrays, METRICS: MetricRecord(dict(metrics))}
    )


def _record(job: Job, statistics: Statistics | None = None) -> ConfigRecord:
    """Shaped like a first round with everybody in it, so that a site checks it in the same way."""
    members = list(range(job.facts.clients))
    request = Request(stage="train", attempt=1, members=members, statistics=statistics)
    return request_record(job.model_dump_json(exclude_none=True), request)
