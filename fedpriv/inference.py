"""A trained model on new rows. Nothing here calls the Hub or stores anything by itself."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedpriv.data.corpus import gather, texts_of, wanted_columns
from fedpriv.data.grids import folded
from fedpriv.data.rows import Indices
from fedpriv.data.sources import read_file, text_columns
from fedpriv.data.tables import Table, as_text
from fedpriv.data.tokenising import cut_note, tokenise
from fedpriv.data.writing import Cell
from fedpriv.errors import FedprivError
from fedpriv.experiment.files import experiment_from, plain
from fedpriv.runs.card import find_model, read_inputs
from fedpriv.runs.metrics import named_metrics
from fedpriv.runs.progress import Progress
from fedpriv.runs.scores import Scores, public_scores

if TYPE_CHECKING:
    from fedpriv.training.task import Predictions
    from fedpriv.training.tasks import Exported

Record = dict[str, Cell]

# Between two signs of progress. Rows are sorted by length within each such part.
ROWS_SCORED_AT_ONCE, ROWS_CONTINUED_AT_ONCE = 2048, 256


class TrainedModel:
    """The model of a run. `reading` overrides `data.*` settings, such as `text` or `encoding`."""

    def __init__(self, run: str | os.PathLike[str], *, quiet: bool = True, **reading: Any) -> None:
        self._folder, self._quiet = find_model(Path(run).expanduser()), quiet
        overrides = {f"data.{k}": plain(value) for k, value in reading.items() if value is not None}
        inputs = experiment_from({"data.source": "rows", **read_inputs(self._folder), **overrides})
        self.data, self._task = inputs.data, inputs.model.task
        # What the holder of the rows should know: skipped titles, empty texts, cut texts.
        self.notes: list[str] = []

    @cached_property
    def _exported(self) -> "Exported":
        """Loaded on first use, so that a fault in a file need not wait for torch."""
        with Progress(quiet=self._quiet) as progress:
            progress.status("Loading the model")
            from fedpriv.training.tasks import load_exported

            return load_exported(self._folder)

    @property
    def labels(self) -> tuple[str, ...]:
        return self._exported.labels

    def predict(
        self, texts: Iterable[str], *, max_new_tokens: int = 40, temperature: float = 0.0
    ) -> list[Record]:
        """For each text a label and its probabilities, or a language model's continuation."""
        texts = _listed_texts(texts)
        if not self.labels:
            return [
                {"continuation": text}
                for part in self._parts(len(texts), ROWS_CONTINUED_AT_ONCE)
                for text in self._exported.generate(
                    texts[part], max_new_tokens, temperature=temperature, seed=part.start
                )
            ]
        probabilities = self._predictions(texts).probabilities
        assert probabilities is not None
        names = ["predicted_label", *(f"probability_{label}" for label in self.labels)]
        return [
            dict(zip(names, [self.labels[row.argmax()], *row.tolist()], strict=True))
            if text
            else dict.fromkeys(names)
            for text, row in zip(texts, probabilities.astype(float).round(6), strict=True)
        ]

    def predict_file(self, path: str | os.PathLike[str], **generating: Any) -> list[Record]:
        """Every row of a table, with its prediction in new columns. No text gives no label."""
        table = self._read(path, text_columns(self.data))
        self.notes += table.notes
        rows = zip(*map(table.column_at, range(len(table.names))), strict=True)
        predicted = self.predict(texts_of(table, self.data), **generating)
        names = _distinct([*table.names, *predicted[0]])
        return [
            dict(zip(names, [*cells, *answer.values()], strict=True))
            for cells, answer in zip(rows, predicted, strict=True)
        ]

    def evaluate(self, path: str | os.PathLike[str], metrics: Sequence[str] = ()) -> Scores:
        """Exact scores on a labelled table. They are no part of any ε, so share them with care."""
        task, metrics = self._task, (metrics,) if isinstance(metrics, str) else tuple(metrics)
        table = self._read(path, wanted_columns(self.data, task))
        corpus = gather([table], self.data, self.labels)
        named_metrics(metrics, len(self.labels), task)
        self.notes += corpus.notes
        found = self._predictions(corpus.texts, corpus.labels)
        scores = public_scores(
            found.probabilities,
            found.loss,
            found.targets,
            corpus.labels,
            self.labels,
            task,
            metrics,
        )
        if not scores.metrics:
            raise FedprivError(f"{path} has no text that is long enough to score.")
        return scores

    def _read(self, path: str | os.PathLike[str], wanted: Sequence[str]) -> Table:
        return read_file(self.data, Path(path).expanduser(), wanted, "--")

    def _parts(self, rows: int, size: int) -> Iterator[slice]:
        with Progress(quiet=self._quiet or rows <= size) as progress:
            for start in range(0, max(rows, 1), size):
                yield slice(start, start + size)
                progress.round({"round": min(start + size, rows)}, rows, "row")

    def _predictions(self, texts: Sequence[str], labels: Indices | None = None) -> "Predictions":
        exported, found, cut = self._exported, [], 0.0
        for part in self._parts(len(texts), ROWS_SCORED_AT_ONCE):
            truth = None if labels is None else labels[part]
            rows, share = tokenise(exported.tokenizer, texts[part], self.data.max_length, truth)
            found.append(exported.task.predict(exported.parameters, exported.task.prepare(rows)))
            cut += share * len(rows) / max(len(texts), 1)
        self.notes += cut_note(cut, self.data.max_length)
        columns = zip(*(vars(each).values() for each in found), strict=True)
        joined: Any = (None if parts[0] is None else np.concatenate(parts) for parts in columns)
        return type(found[0])(*joined)


def _listed_texts(texts: Any) -> list[str]:
    """Going through a DataFrame would give its column names, and those would be labelled."""
    is_table = hasattr(texts, "keys") and getattr(texts, "ndim", None) != 1
    cells = [texts] if isinstance(texts, str | os.PathLike) else list(texts)
    if is_table or any(isinstance(cell, dict | list | tuple | os.PathLike) for cell in cells):
        raise FedprivError("predict takes texts. Pass a table's text column, or call predict_file.")
    return [*map(as_text, cells)]


def _distinct(names: Sequence[str]) -> list[str]:
    """Number the later ones of columns that share a name, so that none replaces another."""
    taken: dict[str, str] = {}
    for name in names:
        free, number = name, 1
        while folded(free) in taken:
            number += 1
            free = f"{name}_{number}"
        taken[folded(free)] = free
    return list(taken.values())
