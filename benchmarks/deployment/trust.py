"""What secure aggregation buys: AG News over ten simulated clients, under each kind of trust.

python -m benchmarks.deployment.trust [--epsilon 0.5] [--seeds 5]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import fedpriv
from fedpriv.experiment.files import experiment_from


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, default=0.5)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    options = parser.parse_args()
    experiment = experiment_from(
        {
            "data.source": "ag_news",
            "data.train_rows": 3000,
            "data.test_rows": 2000,
            "data.max_length": 64,
            "federation.clients": 10,
            "model.name": options.model,
            "privacy.epsilon": options.epsilon,
            "runtime.workers": 0,
        }
    )
    with tempfile.TemporaryDirectory() as scratch:
        for trust in ("local", "distributed", "central"):
            scores = [
                fedpriv.run(
                    experiment,
                    {"privacy.trust": trust, "seed": seed},
                    out=Path(scratch, f"{trust}-{seed}"),
                    quiet=True,
                ).metrics["accuracy"]
                for seed in range(options.seeds)
            ]
            print(f"{trust:12} {statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}")


if __name__ == "__main__":
    main()
