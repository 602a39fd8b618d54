"""A user's NumPyClient: it moves halfway to its own number."""

import os
import signal
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord
from flwr.client import NumPyClient


class Halfway(NumPyClient):
    def __init__(self, context):
        self.number, self.state = context.node_config["partition-id"], context.state

    def get_parameters(self, config):
        return [np.zeros(2)]

    def fit(self, parameters, config):
        visits = self.state.setdefault("visits", ConfigRecord({"count": 0}))
        visits["count"] += 1
        token = Path(config.get("die-once", "/nowhere"))
        if config.get("die") or (
            config["server-round"] == 2 and self.number == 1 and token.exists()
        ):
            token.unlink(missing_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if folder := config.get("sign-in"):
            import ray

            Path(folder, ray.get_runtime_context().get_node_id()).touch()
        return [(parameters[0] + self.number) / 2], 1, {"visits": visits["count"]}

    def evaluate(self, parameters, config):
        return float(parameters[0][0]), 1, {}


def expected(clients, rounds):
    return (clients - 1) / 2 * (1 - 0.5**rounds)
