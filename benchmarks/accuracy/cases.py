"""The jobs whose accuracy is measured. They set data, model and guarantee, and nothing else."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
E5 = "intfloat/e5-small-v2"
TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
MINILM_12 = "sentence-transformers/all-MiniLM-L12-v2"


@dataclass(frozen=True)
class Case:
    data: str
    model: str
    train_rows: int = 10_000
    test_rows: int = 4000
    rare_share: float | None = None
    """The last class is thinned to this share of the rows."""
    more: dict[str, Any] = field(default_factory=dict)

    def settings(self, folder: Path) -> dict[str, Any]:
        """Every seed gets the same rows, so the frozen model reads them only once."""
        return {
            "data.source": self._file(folder, "train", self.train_rows),
            "data.public_test": self._file(folder, "test", self.test_rows),
            "data.public": True,
            "data.max_length": 256 if self.data == "imdb" else 128,
            "federation.clients": 10,
            "federation.partition": "dirichlet",
            "federation.alpha": 0.5,
            "model.name": self.model,
            "runtime.workers": 0,
        } | self.more

    def _file(self, folder: Path, split: str, rows: int) -> str:
        path = folder / f"{self.data}-{split}-{rows}-{self.rare_share}.csv"
        if not path.exists():
            source = str(Path(os.environ["FEDPRIV_DATA"], self.data))
            table = datasets.load_dataset(source, split=split, keep_in_memory=True)
            names = table.features["label"].names
            frame = table.to_pandas().sample(frac=1, random_state=0)[:rows]
            if self.rare_share:
                last = (frame.label == len(names) - 1).to_numpy()
                wanted = (~last).sum() * self.rare_share / (1 - self.rare_share)
                frame = frame[~last | (np.cumsum(last) <= wanted)]
            frame["label"] = [names[number] for number in frame.label]
            frame[["text", "label"]].to_csv(path, index=False)
        return str(path)


MAIN = {
    "AG News, all-MiniLM-L6-v2": Case("ag_news", MINILM),
    "AG News, DistilBERT": Case("ag_news", DISTILBERT),
    "AG News, e5-small-v2": Case("ag_news", E5),
    "IMDB, all-MiniLM-L6-v2": Case("imdb", MINILM),
    "IMDB, e5-small-v2": Case("imdb", E5),
}
ELSEWHERE = {
    "Airline tweets, e5-small-v2": Case("airline_tweets", E5),
    "Airline tweets, all-MiniLM-L12-v2": Case("airline_tweets", MINILM_12),
    "AG News, two-layer BERT": Case("ag_news", TINY_BERT),
    "AG News, e5-small-v2, 500 rows": Case("ag_news", E5, train_rows=500),
    "AG News, e5-small-v2, 50 clients": Case("ag_news", E5, more={"federation.clients": 50}),
}
RARE_CLASS = {
    "AG News, all-MiniLM-L6-v2": Case("ag_news", MINILM, rare_share=0.05),
    "IMDB, e5-small-v2": Case("imdb", E5, rare_share=0.05),
}
EVERY = 10**6
ALL_ROWS = Case("ag_news", MINILM, EVERY, EVERY)
ADAPTER = {
    "IMDB, two-layer BERT": Case("imdb", TINY_BERT, EVERY),
    "Airline tweets, e5-small-v2": Case("airline_tweets", E5, EVERY, EVERY),
}

# Each of 1,515 roles is a client. The work is cut down to what a CPU does in a few minutes.
SHAKESPEARE = {
    "data.public": True,
    "data.test_rows": 300,
    "data.max_length": 32,
    "federation.partition": "column",
    "federation.column": "user",
    "federation.rounds": 15,
    "federation.clients_per_round": 60,
    "model.task": "causal-lm",
    "training.batch_size": 2,
    "privacy.unit": "client",
    "privacy.trust": "central",
    "privacy.epsilon": 3.0,
    "evaluation.on": "server",
    "runtime.workers": 0,
}
