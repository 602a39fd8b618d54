"""One securely aggregated round, every site's work and the server's, against Flower's SecAgg+.

    python -m benchmarks.deployment.masking [--size 1000000] [--sites 10]

Both run in this process with no network, and both results are checked against the plain mean.
"""

import argparse
import logging
import os
import statistics
import time

import numpy as np
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from fedpriv.flower.internals import BaseGrid, stamp
from fedpriv.privacy.masking import Keyring, Ring
from fedpriv.privacy.noise import standard_normal
from fedpriv.privacy.randomness import Randomness


class LocalGrid(BaseGrid):
    def __init__(self, app, sites):
        super().__init__()
        self.app, self.replies = app, {}
        self.contexts = {2 + n: Context(1, 2 + n, {"n": n}, RecordDict(), {}) for n in range(sites)}

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        for message in messages:
            context = self.contexts[message.metadata.dst_node_id]
            # A mod takes its settings out of the message, which the workflow shares among nodes.
            message.content = message.content.copy()
            for name, record in message.content.config_records.items():
                message.content[name] = type(record)(dict(record))
            id_ = stamp(message)
            self.replies[id_] = self.app(message, context)
        return list(self.replies)

    def pull_messages(self, message_ids):
        return [self.replies.pop(id_) for id_ in message_ids]


def secaggplus(updates, shares):
    class Client(NumPyClient):
        def __init__(self, number):
            self.number = number

        def fit(self, parameters, config):
            return [updates[self.number]], 1, {}

    app = ClientApp(lambda context: Client(context.node_config["n"]).to_client(), [secaggplus_mod])
    workflow = SecAggPlusWorkflow(shares, shares // 2 + 1, max_weight=1)
    seconds = []

    def timed(grid, context):
        started = time.perf_counter()
        workflow(grid, context)
        seconds.append(time.perf_counter() - started)

    # A one-value model goes out, so that only the way back is timed.
    start = ndarrays_to_parameters([np.zeros(1, np.float32)])
    strategy = FedAvg(fraction_evaluate=0, initial_parameters=start)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(1), strategy)
    DefaultWorkflow(fit_workflow=timed)(LocalGrid(app, len(updates)), context)
    (mean,) = context.state.array_records["parameters"].to_numpy_ndarrays()
    return seconds[0], mean


def ours(updates, noise_std):
    sites, size = updates.shape
    secret, started = os.urandom(32), time.perf_counter()
    ring = Ring.exact(members=sites)
    if noise_std:
        ring = Ring.noised(bound=1.0, noise_std=noise_std, size=size, members=sites)
    total = np.zeros(size, ring.dtype)
    for site, update in enumerate(updates):
        normals = standard_normal(size, Randomness.secret()).numpy() if noise_std else None
        encoded = ring.encode(update, normals)
        total += Keyring.simulated(secret, site).mask(encoded, range(sites), b"one round")
    mean = ring.decode(total) / sites
    return time.perf_counter() - started, mean


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    updates = np.random.default_rng(0).standard_normal((options.sites, options.size), np.float32)
    updates /= np.linalg.norm(updates, axis=1, keepdims=True)
    truth = updates.mean(axis=0, dtype=np.float64)
    rivals = {
        "SecAgg+, all pairs": lambda: secaggplus(updates, options.sites),
        "SecAgg+, two neighbours": lambda: secaggplus(updates, 3),
        "fedpriv, masks alone": lambda: ours(updates, 0.0),
        "fedpriv, with noise shares of total std 1": lambda: ours(updates, 1.0),
    }
    baseline = None
    for name, rival in rivals.items():
        seconds, means = zip(*(rival() for _ in range(options.repeats)), strict=True)
        median = statistics.median(seconds)
        baseline = baseline or median
        error = np.sqrt(np.mean((means[0] - truth) ** 2))
        print(f"{name:44}{median:7.3f} s {baseline / median:6.1f}×   RMS error {error:.2g}")


if __name__ == "__main__":
    main()
