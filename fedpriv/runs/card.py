"""What travels with a model: its card, and how its training rows were read."""

import json
import re
from pathlib import Path
from typing import Any

from fedpriv.errors import FedprivError
from fedpriv.runs.folder import MODEL_FOLDER, RESULT_FILE, not_a_run, write_json, write_whole
from fedpriv.runs.pages import render
from fedpriv.runs.result import Result

CARD_FILE, INPUTS_FILE = "README.md", "fedpriv.json"
FORMAT = 1
_INPUT_SETTINGS = ("data.text", "data.label", "data.max_length", "data.columns", "model.task")


def write_model_card(result: Result) -> None:
    """Neither file names the data's source."""
    inputs = {key: result.settings[key] for key in _INPUT_SETTINGS if key in result.settings}
    write_json(result.model / INPUTS_FILE, {"format": FORMAT, "settings": inputs})
    encoder = result.model / "sentence_bert_config.json"
    if is_head := encoder.is_file():
        # So that sentence-transformers cuts a long text where training did.
        length = {"max_seq_length": inputs.get("data.max_length")}
        write_json(encoder, json.loads(encoder.read_bytes()) | length)
    card = render(
        "card.md",
        result=result,
        library="sentence-transformers" if is_head else "transformers",
        has_adapter=(result.model / "adapter").is_dir(),
        is_lm=result.settings.get("model.task") == "causal-lm",
        labels=[entry["label"] for entry in result.details.get("scores", {}).get("classes", [])]
        or result.settings.get("data.labels", []),
        plain=lambda text: re.sub(r"([\\`*\[\]<>|&#$_])", r"\\\1", " ".join(text.split())),
    )
    write_whole(result.model / CARD_FILE, card)


def find_model(run: Path) -> Path:
    """The model of a run folder, or a copy of one."""
    for folder in (run / MODEL_FOLDER, run):
        if (folder / INPUTS_FILE).is_file():
            return folder
    if (run / RESULT_FILE).exists() or (run / "config.json").exists():
        raise FedprivError(
            f"{run} holds no text model that fedpriv trained. A two-party model is used with "
            "`fedpriv vertical predict`, and your own clients' arrays are in `Result.parameters`."
        )
    raise not_a_run(run)


def read_inputs(model: Path) -> dict[str, Any]:
    """The settings that say how rows were read for this model."""
    path = model / INPUTS_FILE
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise FedprivError(f"{path} has format {stored['format']}. Upgrade fedpriv.")
        return {key: value for key, value in stored["settings"].items() if key in _INPUT_SETTINGS}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise FedprivError(f"{path} is damaged: {error}.") from error
