"""What a run produced, as `result.json` stores it."""

import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedpriv.errors import FedprivError
from fedpriv.runs.folder import MODEL_FOLDER, RESULT_FILE, not_a_run, write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
PARAMETERS_FILE = "parameters.safetensors"


@dataclass(frozen=True)
class Result:
    folder: Path
    metrics: dict[str, float]
    privacy: dict[str, Any]
    """unit, trust, epsilon and delta (None where nothing is promised), study, and the noise."""
    history: list[dict[str, Any]] = field(repr=False)
    """One entry a round: round, epsilon, and the scores and clip_norm that may be shown."""
    statement: list[str] = field(default_factory=list, repr=False)
    """The guarantee in plain words, a paragraph each."""
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    """The experiment by dotted key, with its defaults filled in and file names for paths."""
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    """What else the report shows: scores by class, the clients' sizes, a ROC curve."""
    given: list[str] = field(default_factory=list, repr=False)
    """The keys of `settings` that had a value before fedpriv chose the rest."""

    def __fspath__(self) -> str:
        """A result can stand wherever its folder can."""
        return str(self.folder)

    @property
    def model(self) -> Path:
        """The folder of the trained model."""
        return self.folder / MODEL_FOLDER

    @property
    def parameters(self) -> list[Any]:
        """The final arrays of a run with the user's own NumPyClient, in its order."""
        from safetensors import safe_open

        if not (self.model / PARAMETERS_FILE).is_file():
            raise FedprivError(
                f"This run saved a whole model, in {self.model}, and no bare arrays."
            )
        with safe_open(self.model / PARAMETERS_FILE, "numpy") as file:
            return [file.get_tensor(name) for name in file.metadata()["order"].split("\n")]

    def plot(self) -> "Figure":
        """Score, loss, ε and clip norm by round, as far as the run could record them."""
        from fedpriv.runs.charts import figure, run_charts

        return figure(run_charts(self))

    def _repr_html_(self) -> str:
        from fedpriv.runs.pages import render

        return render("notebook.html", result=self)

    def save(self) -> None:
        stored = {item.name: getattr(self, item.name) for item in fields(self)[1:]}
        write_json(self.folder / RESULT_FILE, {"format": FORMAT} | stored)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        path = Path(folder).expanduser() / RESULT_FILE
        if not path.is_file():
            raise not_a_run(path.parent)
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                raise FedprivError(f"{path} has format {stored['format']}. Upgrade fedpriv.")
            known = {item.name: stored[item.name] for item in fields(cls) if item.name in stored}
            return cls(folder=path.parent.resolve(), **known)
        except (ValueError, KeyError, TypeError) as error:
            raise FedprivError(f"{path} is damaged: {error}.") from error
