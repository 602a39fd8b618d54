"""The time of a round across real processes on loopback, against stock Flower's.

    python -m benchmarks.deployment.rounds [--sites 3] [--large]

Stock Flower's clients only echo their message. fedpriv's do a whole private round on a model so
small that the rest is overhead: policy, ledger, DP-SGD step, masks if any, and the checkpoint.
With --large, fedpriv alone trains all of a model of 100 MB.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.deployment.stock_flower import round_seconds
from tests.deployment.loopback import free_port
from tests.deployment.processes import Deployment, made_up_rows
from tests.tiny_models import save_tiny


def ours(folder: Path, sites: int, large: bool) -> dict[str, list[float]]:
    model = save_tiny(folder / "model", **({"vocab_size": 1_600_000} if large else {}))
    rows = {f"site-{number}": made_up_rows(20) for number in range(sites)}
    trusts, seconds = ["local", "distributed"], {}
    changes = {"model__tune": "full" if large else "head", "federation__rounds": 3 if large else 60}
    with Deployment(folder, model, rows, trust=trusts, total_epsilon=6.0).start() as deployment:
        for trust in trusts:
            ends = []
            experiment = deployment.experiment(**changes, privacy__trust=trust)
            result = deployment.run(
                experiment, trust, lambda _, ends=ends: ends.append(time.perf_counter())
            )
            assert not any("failed_clients" in entry for entry in result.history)
            seconds[f"fedpriv, trust = {trust}"] = np.diff(ends).tolist()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--large", action="store_true")
    options, seconds = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        if not options.large:
            ports = [free_port() for _ in range(options.sites + 1)]
            # The first round also installs the app at each SuperNode.
            seconds["stock Flower"] = round_seconds(Path(scratch, "stock"), ports, 6, 34)[1:]
        seconds |= ours(Path(scratch, "ours"), options.sites, options.large)
    baseline = statistics.median(next(iter(seconds.values())))
    for name, each in seconds.items():
        median = statistics.median(each)
        spread = f"{min(each):.3f} to {max(each):.3f} over {len(each)} rounds"
        print(f"{name:30}{median:8.3f} s {baseline / median:7.1f}×   ({spread})")


if __name__ == "__main__":
    main()
