"""What it costs a site to keep each row's arithmetic apart from the others'.

python -m benchmarks.deployment.rows_apart
"""

import time

import numpy as np

from fedpriv.data.federation import load_federation
from fedpriv.deployment.workshop import load_with_rows_apart
from fedpriv.experiment.defaults import ENCODER
from fedpriv.experiment.files import load_experiment
from fedpriv.experiment.settings import Model, Runtime
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.randomness import Randomness
from fedpriv.training.loop import Member, clipped_gradient
from fedpriv.training.tasks import load_task


def fastest(work):
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def step_seconds(task, rows):
    member = Member(task.prepare(rows), Randomness.secret(), DPSGD(Mechanism(1.0, len(rows)), 1.0))
    return fastest(lambda: clipped_gradient(task, task.initial_parameters(), member))


def timings(load, labels, rows):
    head, lora = (
        load(Model(name=ENCODER, tune=tune), labels, seed=0, runtime=Runtime())
        for tune in ("head", "lora")
    )
    return {
        "A head's features, once, for 200 rows": fastest(
            lambda: head.frozen.encoder.pooled_features(rows)
        ),
        "A head's step on 10,000 rows": step_seconds(head, rows.take(np.arange(10_000) % 200)),
        "A LoRA step on 64 rows": step_seconds(lora, rows.take(np.arange(64))),
    }


def main():
    data = load_federation(load_experiment("ag-news", {"data.train_rows": 200}))
    rows = data.tokenised(ENCODER, 128).take(np.arange(200))
    usual, apart = (timings(load, data.labels, rows) for load in (load_task, load_with_rows_apart))
    print("| | In microbatches | Apart | Ratio |\n|---|---|---|---|")
    for name, seconds in usual.items():
        print(f"| {name} | {seconds:.3g} s | {apart[name]:.3g} s | {apart[name] / seconds:.1f}× |")


if __name__ == "__main__":
    main()
