"""The jobs, as fedpriv's settings. As a script, it writes one's clients out for the peers."""

import json
import os
import sys
from pathlib import Path

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
DATA = Path(os.environ.get("FEDPRIV_DATA", ".")).absolute()

COMMON = {
    "data.public": True,
    "data.test_rows": 20,
    "data.max_length": 64,
    "model.name": TINY_BERT,
    "model.tune": "lora",
    "model.lora_freeze_a": False,
    "model.dropout": False,
    "training.optimizer": "sgd",
    "training.learning_rate": 0.1,
    "training.batch_size": 16,
    "training.local_epochs": 1,
    "training.average_last": 0.0,
    "privacy.unit": "client",
    "privacy.trust": "central",
    "privacy.noise_multiplier": 1.0,
    "privacy.clip_norm": 0.1,
    "evaluation.on": "server",
    "evaluation.every": 1000,
}
AUTHORS = {
    "data.source": str(DATA / "airline_tweets"),
    "federation.partition": "column",
    "federation.column": "user",
    "federation.clients": 2000,
    "federation.clients_per_round": 200,
    "federation.rounds": 30,
}
ONLY_ADAPTERS = {"model.lora_freeze_a": None}
WORKLOADS = {
    "many-small": AUTHORS,
    "few-large": {
        "data.source": "ag_news",
        "data.train_rows": 4000,
        "federation.clients": 4,
        "federation.clients_per_round": 4,
        "federation.rounds": 4,
    },
    "uneven": AUTHORS
    | {
        "data.source": str(DATA / "shakespeare"),
        "federation.clients": 30,
        "federation.clients_per_round": 30,
        "federation.rounds": 3,
        "model.task": "causal-lm",
        "model.lora_targets": ["c_attn"],
    },
    "full": AUTHORS
    | ONLY_ADAPTERS
    | {"model.tune": "full", "federation.clients_per_round": 50, "federation.rounds": 5},
    # Not timed against the peers: ten times the population, and ten times the cohort.
    **{
        f"{clients:,} clients, {cohort:,} a round": {
            "data.source": "demo",
            "data.train_rows": 2 * clients,
            "federation.clients": clients,
            "federation.clients_per_round": cohort,
            "federation.rounds": 30 if cohort == 200 else 10,
        }
        for clients, cohort in [(10_000, 200), (100_000, 200), (100_000, 2000)]
    },
    "albert": {},
}


def settings(name, folder):
    from fedpriv.experiment.files import load_experiment

    if name == "albert":
        return load_experiment("imdb-albert").settings()
    chosen = COMMON | WORKLOADS[name]
    return chosen | ({"model.name": f"{folder}/gpt2"} if name == "uneven" else {})


def small_gpt2(folder):
    """GPT-2's vocabulary on two random layers, so that the simulators' own work shows."""
    import transformers

    config = transformers.GPT2Config(n_embd=128, n_layer=2, n_head=2, n_positions=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("distilgpt2").save_pretrained(folder)


def write_job(name, folder):
    import numpy as np

    from fedpriv.data.federation import load_federation
    from fedpriv.experiment.files import experiment_from

    if name == "uneven":
        small_gpt2(f"{folder}/gpt2")
    job = settings(name, folder)
    data = load_federation(experiment_from(job))
    rows = data.tokenised(job["model.name"], job["data.max_length"])
    tokens = np.split(rows.tokens, rows.offsets[1:-1])
    train, test = (
        [[(tokens[row].tolist(), int(rows.labels[row])) for row in own] for own in clients]
        for clients in (data.train, data.test)
    )
    job |= {"train": train, "test": test, "classes": len(data.labels)}
    Path(folder, "job.json").write_text(json.dumps(job))


def report_rounds(ends, job):
    """`ends` are the times at which rounds ended. The first round pays for starting up."""
    from benchmarks.measure import report

    cohort = job.get("federation.clients_per_round") or job["federation.clients"]
    rate = cohort * (len(ends) - 1) / (ends[-1] - ends[0])
    report(rate=rate, first_round_seconds=ends[0] - float(os.environ["LAUNCHED"]))


if __name__ == "__main__":
    write_job(*sys.argv[1:])
