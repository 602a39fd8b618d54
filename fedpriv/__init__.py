"""Private federated fine-tuning of Hugging Face models."""

import os
from typing import TYPE_CHECKING

from fedpriv.errors import FedprivError
from fedpriv.lazy import lazy_names

if TYPE_CHECKING:
    from fedpriv.api import plan, resume, run, simulate
    from fedpriv.experiment.settings import Experiment
    from fedpriv.inference import TrainedModel
    from fedpriv.runs.comparison import Comparison
    from fedpriv.runs.result import Result
    from fedpriv.simulations.simulator import Simulator
    from fedpriv.sweeps import sweep

# The libraries read these when they are imported. Left alone, each of them calls home.
for _name, _value in {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}.items():
    os.environ.setdefault(_name, _value)

__all__ = [
    "Comparison",
    "Experiment",
    "FedprivError",
    "Result",
    "Simulator",
    "TrainedModel",
    "plan",
    "resume",
    "run",
    "simulate",
    "sweep",
]
__getattr__ = lazy_names(
    __name__,
    dict.fromkeys(["plan", "resume", "run", "simulate"], "api")
    | {
        "Comparison": "runs.comparison",
        "Experiment": "experiment.settings",
        "Result": "runs.result",
        "Simulator": "simulations.simulator",
        "TrainedModel": "inference",
        "sweep": "sweeps",
    },
)


def __dir__() -> list[str]:
    return __all__
