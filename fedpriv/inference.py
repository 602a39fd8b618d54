"""A trained model on new rows. Nothing here calls the Hub or stores anything by itself."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.data.corpus import gather, texts_of, wanted_columns
from fedpriv.data.grids import folded
from fedpriv.data.rows import Indices
from fedpriv.data.sources import read_file, text_columns
from fedpriv.data.tokenising import cut_note, tokenise
from fedpriv.data.writing import Cell
from fedpriv.errors import FedprivError
from fedpriv.experiment.files import experiment_from
from fedpriv.experiment.settings import Data
from fedpriv.runs.card import read_inputs
from fedpriv.runs.folder import MODEL_FOLDER
from fedpriv.runs.result import Result
from fedpriv.runs.scores import Scores, public_scores

if TYPE_CHECKING:
    from fedpriv.training.task import Predictions

Folder = str | os.PathLike[str] | Result
Record = dict[str, Cell]


class TrainedModel:
    """The model of a run. `reading` overrides `data.*` settings, such as `text` or `encoding`."""

    def __init__(self, run: Folder, **reading: Any) -> None:
        folder = run.folder if isinstance(run, Result) else Path(run).expanduser()
        folder = folder / MODEL_FOLDER if (folder / MODEL_FOLDER).is_dir() else folder
        overrides = {f"data.{key}": value for key, value in reading.items() if value is not None}
        settings = {"data.source": "new rows", **read_inputs(folder), **overrides}
        self.data: Data = experiment_from(settings).data
        # What the holder of the rows should know: skipped titles, empty texts, cut texts.
        self.notes: list[str] = []

        from fedpriv.training.tasks import load_exported

        self._exported = load_exported(folder)
        self.labels = self._exported.labels

    def predict(
        self, texts: Sequence[str], *, max_new_tokens: int = 40, temperature: float = 0.0
    ) -> list[Record]:
        """For each text a label and its probabilities, or a language model's continuation."""
        texts = [text.strip() for text in ([texts] if isinstance(texts, str) else texts)]
        if not self.labels:
            written = self._exported.generate(texts, max_new_tokens, temperature=temperature)
            return [{"continuation": text} for text in written]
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
        table = read_file(self.data, Path(path), text_columns(self.data), "--")
        self.notes += table.notes
        predicted = self.predict(texts_of(table, self.data), **generating)
        names = _distinct([*table.names, *predicted[0]])
        rows = zip(*map(table.column_at, range(len(table.names))), strict=True)
        return [
            dict(zip(names, [*cells, *answer.values()], strict=True))
            for cells, answer in zip(rows, predicted, strict=True)
        ]

    def evaluate(self, path: str | os.PathLike[str], metrics: Sequence[str] = ()) -> Scores:
        """Exact scores on a labelled table. They are no part of any ε, so share them with care."""
        task = self._exported.kind
        table = read_file(self.data, Path(path), wanted_columns(self.data, task), "--")
        corpus = gather([table], self.data, self.labels)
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

    def _predictions(self, texts: Sequence[str], labels: Indices | None = None) -> "Predictions":
        exported = self._exported
        rows, cut = tokenise(exported.tokenizer, texts, self.data.max_length, labels)
        self.notes += cut_note(cut, self.data.max_length)
        return exported.task.predict(exported.parameters, exported.task.prepare(rows))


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
