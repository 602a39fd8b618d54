"""How much a simulated client says when it fails."""

from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Experiment


def failure_text(error: Exception, experiment: Experiment) -> str:
    if experiment.data.is_study or not experiment.privacy.is_private:
        return str(error) if isinstance(error, FedprivError) else f"{type(error).__name__}: {error}"
    return (
        f"{type(error).__name__}. Its text could quote private rows, so it is withheld. To see "
        "it, run on stand-in data: with data.public = true, or for your own client with FedAvg."
    )
