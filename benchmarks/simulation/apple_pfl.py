"""pfl's simulator, in one process or, under torchrun, in one for each core."""

import os
import sys
import time

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

from benchmarks.simulation import plain
from benchmarks.simulation.workloads import report_rounds

job, ends = plain.read_job(sys.argv[2]), []
np.random.seed(0)
torch.manual_seed(0)


class Wrapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = plain.load_model(sys.argv[2])

    def loss(self, tokens, mask, labels):
        return plain.loss_of(self.inner, tokens, mask, labels)

    def metrics(self, *batch):
        """pfl scores its clients in the first round, which the others do not."""
        return {"nothing": Weighted(0, 1)}


class Clock(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        ends.append(time.time())
        return False, Metrics()


module, clients = Wrapped(), range(len(job["train"]))
federation = FederatedDataset(
    lambda client: Dataset([part.numpy() for part in plain.padded(job["train"][client])]),
    get_user_sampler("minimize_reuse", list(clients)),
    user_id_to_weight={client: len(job["train"][client]) for client in clients},
)
noise = GaussianMechanism(job["privacy.clip_norm"], job["privacy.noise_multiplier"])
weights = [p for p in module.parameters() if p.requires_grad]
FederatedAveraging().run(
    NNAlgorithmParams(job["federation.rounds"], 10**6, job["federation.clients_per_round"], 0),
    SimulatedBackend(federation, None, [CentrallyAppliedPrivacyMechanism(noise)]),
    PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(weights, 1.0)),
    NNTrainHyperParams(
        local_num_epochs=1,
        local_learning_rate=job["training.learning_rate"],
        local_batch_size=job["training.batch_size"],
    ),
    NNEvalHyperParams(None),
    [Clock()],
    send_metrics_to_platform=False,
)
if os.environ.get("RANK", "0") == "0":
    report_rounds(ends, job)
