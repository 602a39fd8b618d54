"""Many tiny clients side by side, against one at a time: `python -m benchmarks.training.cohort`."""

import time
from collections import defaultdict

import numpy as np

from benchmarks.training.workloads import read_columns
from fedpriv.data.tokenising import load_tokenizer, tokenise
from fedpriv.experiment.settings import Model, Runtime, Training
from fedpriv.privacy.randomness import Randomness
from fedpriv.training.loop import Member, train_cohort
from fedpriv.training.tasks import load_task

MODEL, CLIENTS, ROUNDS = "google/bert_uncased_L-2_H-128_A-2", 200, 5


def main():
    columns, by_author = read_columns("airline_tweets"), defaultdict(list)
    for row, author in enumerate(columns["user"]):
        by_author[author].append(row)
    labels, numbers = np.unique(columns["label"], return_inverse=True)
    rows, _ = tokenise(load_tokenizer(MODEL), columns["text"], 64, numbers)
    model = Model(name=MODEL, tune="lora")
    task = load_task(model, [str(label) for label in labels], seed=0, runtime=Runtime(device="cpu"))
    parameters, authors = task.initial_parameters(), list(by_author.values())
    rounds = np.random.default_rng(0).choice(len(authors), (ROUNDS, CLIENTS), replace=False)
    tables = [[task.prepare(rows.take(np.array(authors[i]))) for i in some] for some in rounds]
    pooled = [
        [task.prepare(rows.take(np.concatenate([authors[i] for i in some])))] for some in rounds
    ]

    def rate(cohorts, clients, epochs, batch_size=8):
        settings = Training(
            batch_size=batch_size, local_epochs=epochs, optimizer="sgd", learning_rate=0.1
        )
        start = time.perf_counter()
        for cohort in cohorts:
            members = [Member(table, Randomness.secret()) for table in cohort]
            list(train_cohort(task, parameters, members, settings))
        return clients / (time.perf_counter() - start)

    rate([tables[0][:2]], 2, 2)
    print("| Local epochs | One at a time | Side by side | The same rows as one batch |")
    print("|---|---|---|---|")
    for epochs in (1, 3):
        alone = rate([[table] for table in tables[0]], CLIENTS, epochs)
        together = rate(tables, CLIENTS * ROUNDS, epochs)
        large = rate(pooled, CLIENTS * ROUNDS, epochs, len(rows))
        print(f"| {epochs} | {alone:,.0f} | {together:,.0f} | {large:,.0f} |")


if __name__ == "__main__":
    main()
