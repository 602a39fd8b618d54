"""Files of any size from the airline tweets: each text is two halves of tweets, so few repeat."""

import csv
import os
import random
from functools import cache
from pathlib import Path

LABELS = ["negative", "neutral", "positive"]


@cache
def _tweets():
    import pyarrow.parquet

    path = Path(os.environ["FEDPRIV_DATA"], "airline_tweets", "train.parquet")
    return pyarrow.parquet.read_table(path).to_pylist()


def _write(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)
    return path


def texts(path, rows, owners=10):
    """The owners' sizes are very uneven, as those of real authors or branches are."""
    dice = random.Random(path.name)

    def row():
        first, second = dice.choices(_tweets(), k=2)
        start, end = first["text"].split(), second["text"].split()
        text = " ".join(start[: len(start) // 2 + 1] + end[len(end) // 2 :])
        return text, LABELS[first["label"]], int(owners * dice.random() ** 3)

    return _write(path, ["text", "label", "owner"], (row() for _ in range(rows)))


def two_tables(folder, rows):
    """The joined table, and each party's: an id and ten numbers, the second with the label too."""
    dice = random.Random(rows)
    numbers = [[round(dice.gauss(0, 1), 3) for _ in range(20)] for _ in range(rows)]
    table = [["id", *(f"x{i}" for i in range(20)), "y"]]
    table += [[i, *row, int(sum(row[::3]) > dice.gauss(0, 1))] for i, row in enumerate(numbers)]
    parts = {
        "joined": table,
        "first": [row[:11] for row in table],
        "second": [[row[0], *row[11:]] for row in table],
    }
    return [_write(folder / f"{name}.csv", part[0], part[1:]) for name, part in parts.items()]
