"""Any NumPyClient behind Flower's message API."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from flwr.app import Context, Message, MessageType, MetricRecord, RecordDict
from flwr.client import NumPyClient

from fedpriv.errors import FedprivError
from fedpriv.strategies.layout import Arrays, to_arrays, to_record
from fedpriv.strategies.protocol import ARRAYS, METRICS, WEIGHT

ClientFn = Callable[[Context], Any]


class ContractError(FedprivError):
    """The user's code does not do what a NumPyClient must. The text quotes no data."""


def make_client(client_fn: ClientFn, context: Context) -> NumPyClient:
    made = client_fn(context)
    # Flower's tutorials return `client.to_client()`, which keeps the NumPyClient inside.
    client = getattr(made, "numpy_client", made)
    if not isinstance(client, NumPyClient):
        raise ContractError(f"client_fn must return a NumPyClient, not {type(made).__name__}.")
    return client


def numpy_client_reply(client_fn: ClientFn, message: Message, context: Context) -> Message:
    client, content = make_client(client_fn, context), message.content
    parameters = to_arrays(next(iter(content.array_records.values())))
    config = {key: v for record in content.config_records.values() for key, v in record.items()}
    if message.metadata.message_type == MessageType.TRAIN:
        return fit_reply(client, message, parameters, config)
    report = _report(0, {})
    if type(client).evaluate is not NumPyClient.evaluate:
        loss, rows, metrics = _triple(client.evaluate, parameters, config, "loss")
        report = _report(rows, {"loss": float(loss), **metrics})
    return Message(RecordDict({METRICS: report}), reply_to=message)


def fit_reply(
    client: NumPyClient, message: Message, parameters: Arrays, config: Mapping[str, Any]
) -> Message:
    fitted, rows, metrics = _triple(client.fit, parameters, config, "arrays")
    if len(fitted) != len(parameters):
        raise ContractError(f"fit was given {len(parameters)} arrays, and returned {len(fitted)}.")
    arrays = to_record(dict(zip(parameters, fitted, strict=True)))
    return Message(RecordDict({ARRAYS: arrays, METRICS: _report(rows, metrics)}), reply_to=message)


def _triple(
    method: Callable[..., Any], parameters: Arrays, config: Mapping[str, Any], first: str
) -> tuple[Any, Any, Any]:
    returned = method(list(parameters.values()), dict(config))
    if not (isinstance(returned, tuple) and len(returned) == 3 and isinstance(returned[2], dict)):
        raise ContractError(f"{method.__name__} must return ({first}, number of rows, metrics).")
    return returned


def _report(rows: int, metrics: Mapping[str, Any]) -> MetricRecord:
    numbers = {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}
    return MetricRecord({**numbers, WEIGHT: int(rows)})
