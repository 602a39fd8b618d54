"""fedpriv's own local loop on a workload: `python -m benchmarks.training.ours NAME ROWS MODE`."""

import sys
import time
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.measure import report
from benchmarks.training import workloads
from fedpriv.data.rows import Rows
from fedpriv.experiment.settings import Model, Runtime, Training
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.randomness import Randomness
from fedpriv.training.loop import Member, train_cohort
from fedpriv.training.tasks import load_task


@dataclass(frozen=True)
class GivenBatches(Mechanism):
    """The peers' batches in place of Poisson draws, so that the work is the same."""

    batches: object = None

    def draw(self, randomness):
        return next(self.batches)


def trainer(workload, mode):
    torch.backends.mkldnn.enabled = mode != "no-onednn"
    lora = {"lora_rank": workloads.LORA_RANK, "lora_alpha": float(workloads.LORA_ALPHA)}
    model = Model(
        name=workload.model,
        task="classification" if workload.classes else "causal-lm",
        tune="lora" if workload.lora_targets else "full",
        dropout=mode == "dropout",
        **({"lora_targets": list(workload.lora_targets), **lora} if workload.lora_targets else {}),
    )
    labels = [str(label) for label in range(workload.classes or 0)]
    task = load_task(model, labels, seed=0, runtime=Runtime(device="cpu"))
    parameters = task.initial_parameters()

    def train(batches):
        rows = Rows.of(*zip(*(row for batch in batches for row in batch), strict=True))
        draws = iter(np.arange(len(rows)).reshape(len(batches), -1))
        noise, rate = workloads.NOISE_MULTIPLIER, 1 / len(batches)
        mechanism = GivenBatches(noise, len(rows), rate, batches=draws)
        dpsgd = (
            None if mode == "no-privacy" else DPSGD(mechanism, workloads.CLIP_NORM, len(batches))
        )
        settings = Training(
            batch_size=len(batches[0]), optimizer="adamw", learning_rate=workloads.LEARNING_RATE
        )
        member = Member(task.prepare(rows), Randomness.secret(), dpsgd)
        [trained] = train_cohort(task, parameters, [member], settings)
        return float(trained.losses[0])

    return train


def main(name, path, mode):
    train = trainer(workloads.WORKLOADS[name], mode)
    warm_up, batches = workloads.read_batches(path)
    train([warm_up])
    start = time.perf_counter()
    loss = train(batches)
    report(rate=sum(map(len, batches)) / (time.perf_counter() - start), loss=loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
