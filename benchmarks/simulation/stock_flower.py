"""Flower's own simulator and strategies. Each worker loads the model once."""

import sys
import time
from unittest import mock

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
from flwr.simulation import run_simulation

from benchmarks.simulation import plain
from benchmarks.simulation.workloads import report_rounds

FOLDER = sys.argv[2]
client_app, server_app = ClientApp(), ServerApp()


def trainable(model):
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def received(message, context, split):
    job, model = plain.read_job(FOLDER), plain.load_model(FOLDER)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict(), strict=False)
    rows, size = job[split][context.node_config["partition-id"]], job["training.batch_size"]
    batches = [plain.padded(rows[at : at + size]) for at in range(0, len(rows), size)]
    return job, model.train(split == "train"), batches, {"num-examples": len(rows)}


@client_app.train()
def train(message, context):
    job, model, batches, report = received(message, context, "train")
    kind = torch.optim.AdamW if job["training.optimizer"] == "adamw" else torch.optim.SGD
    optimizer = kind(
        [p for p in model.parameters() if p.requires_grad], job["training.learning_rate"]
    )
    for batch in batches:
        optimizer.zero_grad()
        plain.loss_of(model, *batch).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(trainable(model)), "metrics": MetricRecord(report)}
    return Message(RecordDict(content), reply_to=message)


@client_app.evaluate()
def evaluate(message, context):
    _, model, batches, report = received(message, context, "test")
    with torch.no_grad():
        report["loss"] = sum(float(plain.loss_of(model, *batch)) for batch in batches)
    return Message(RecordDict({"metrics": MetricRecord(report)}), reply_to=message)


@server_app.main()
def serve(grid, context):
    job, ends = plain.read_job(FOLDER), []
    clients, private = len(job["train"]), job["privacy.unit"] == "client"
    cohort = job.get("federation.clients_per_round", clients)
    strategy = FedAvg(
        cohort / clients, float(not private), min_train_nodes=cohort, min_available_nodes=clients
    )
    if private:
        noise, bound = job["privacy.noise_multiplier"], job["privacy.clip_norm"]
        strategy = DifferentialPrivacyServerSideFixedClipping(strategy, noise, bound, cohort)
    start = ArrayRecord(trainable(plain.load_model(FOLDER)))
    strategy.start(
        grid, start, job["federation.rounds"], evaluate_fn=lambda *_: ends.append(time.time())
    )
    report_rounds(ends[1:], job)


if __name__ == "__main__":
    # Ray's API server would ask cloud metadata addresses where it runs.
    with mock.patch("ray._private.node.Node.start_api_server"):
        # An ALBERT client takes 11 GB, so they go one at a time, as by Flower's default.
        cores = 2 if sys.argv[1] == "albert" else 1
        resources = {"client_resources": {"num_cpus": cores, "num_gpus": 0}}
        nodes = len(plain.read_job(FOLDER)["train"])
        run_simulation(server_app, client_app, nodes, backend_config=resources)
