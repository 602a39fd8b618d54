"""What pages have in common: escaping, names of scores, and how numbers are written."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from fedpriv.errors import FedprivError
from fedpriv.privacy.statement import shown_epsilon

PAGE_MARK = b'<meta name="generator" content="fedpriv">'

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a7a7a", "#c7b800")

_TITLES = {
    "auc": "AUC",
    "epsilon": "ε",
    "loss": "Loss",
    "macro_f1": "Macro-F1",
    "roc_auc": "ROC AUC",
    "train_loss": "Training loss",
}


def title_of(key: str) -> str:
    return _TITLES.get(key) or key.replace("_", " ").capitalize()


def number(value: Any, decimals: int = 3) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return (
        f"{value:.{decimals}f}"
        if abs(value) < 10
        else f"{value:,.1f}"
        if value < 1e6
        else f"{value:.2e}"
    )


def setting(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def headline(privacy: Mapping[str, Any]) -> str:
    """The guarantee in one line."""
    if privacy.get("trust") == "two-party":
        return "Secure computation between two parties, which claims no ε"
    if privacy.get("epsilon") is None:
        return "No differential privacy"
    budget = f"ε = {shown_epsilon(privacy['epsilon'])}, δ = {privacy['delta']:g}"
    promise = f"{budget} for each {privacy['unit']}, {privacy['trust']} trust"
    return (
        f"A study, not protected. A real run would have {promise}"
        if privacy.get("study")
        else promise
    )


def refuse_to_replace(path: Path, mark: bytes) -> None:
    """Only an earlier output, known by a `mark` near its start, is written over."""
    if path.is_file():
        with path.open("rb") as file:
            if mark not in file.read(200):
                raise FedprivError(
                    f"{path} exists, and fedpriv did not write it. Choose another name."
                )


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedpriv.runs"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["colours"] = COLOURS
    for function in (title_of, number, shown_epsilon, setting, headline):
        environment.filters[function.__name__] = function
    return environment
