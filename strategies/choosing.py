"""Between `federation.strategy` and strategy objects."""

import os
import pkgutil
import sys
from typing import Any

from flwr.serverapp.strategy import Strategy

from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Federation
from fedpriv.strategies.fedavg import FedAvg


def strategy_for(federation: Federation) -> Strategy:
    if not federation.is_custom:
        # It takes its sampling, noise and optimizers from the plan that it begins.
        return FedAvg()
    sys.path.append(os.getcwd())
    try:
        strategy = pkgutil.resolve_name(federation.strategy)(**federation.strategy_options or {})
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise FedprivError(f"federation.strategy = {federation.strategy!r}: {error}.") from error
    finally:
        sys.path.pop()
    _refuse_unaccounted_noise(_checked(strategy))
    return _checked(strategy)


def strategy_settings(strategy: Strategy) -> dict[str, Any]:
    """The settings that say the same as a strategy object."""
    if isinstance(strategy, FedAvg) and strategy.streams:
        return {"federation.strategy": "fedavg"} | strategy.settings
    _refuse_unaccounted_noise(_checked(strategy))
    return {"federation.strategy": f"{type(strategy).__module__}:{type(strategy).__name__}"}


def _checked(strategy: object) -> Strategy:
    if not isinstance(strategy, Strategy):
        raise FedprivError(
            f"{strategy!r:.80} is not a strategy object from fedpriv.strategies or "
            "flwr.serverapp.strategy. Those in flwr.server.strategy are of Flower's older kind."
        )
    return strategy


def _refuse_unaccounted_noise(strategy: Strategy) -> None:
    if isinstance(strategy, FedAvg) and strategy.settings.get("privacy.unit"):
        raise FedprivError(
            f"No ε can be claimed for {type(strategy).__name__} here: a strategy of your own would "
            'see updates without noise. Use DPFedAvg as it is, or the "dp-fedavg" strategy.'
        )
