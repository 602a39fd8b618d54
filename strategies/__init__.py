"""Server strategies and the round loop."""

from typing import TYPE_CHECKING

from fedpriv.lazy import lazy_names

if TYPE_CHECKING:
    from fedpriv.strategies.dp_fedavg import DPFedAvg
    from fedpriv.strategies.fedavg import FedAdam, FedAvg, FedAvgM, FedProx

__all__ = ["DPFedAvg", "FedAdam", "FedAvg", "FedAvgM", "FedProx"]
__getattr__ = lazy_names(__name__, dict.fromkeys(__all__, "fedavg") | {"DPFedAvg": "dp_fedavg"})
