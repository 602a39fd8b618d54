"""Validate settings, and word the faults for the person who typed them."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedpriv.errors import FedprivError

MAX_FILE_BYTES = 1 << 20
_EXPECTED = {
    "list_type": 'a list, such as ["a", "b"]',
    "string_type": "text, in quotes",
    "float_type": "a number, such as 0.5, with no quotes",
    "int_type": "a whole number, with no quotes",
}

Settings = TypeVar("Settings", bound=BaseModel)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise FedprivError(f"{path} is over 1 MiB, too large for a settings file.")
        return tomllib.loads(text := content.decode("utf-8-sig"))
    except OSError as error:
        raise FedprivError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FedprivError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise FedprivError(f"{path} is not valid TOML: {error}.{_line_of(text, error)}") from error


def validated(schema: type[Settings], values: Mapping[str, Any]) -> Settings:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise FedprivError(describe_faults(schema, error)) from error


def describe_faults(schema: type[BaseModel], error: ValidationError) -> str:
    keys = dotted_keys(schema)
    faults: dict[str, str] = {}
    for fault in error.errors():
        path = ".".join(map(str, fault["loc"]))
        # A union's member or a list's index follows the key in the path.
        key = max((k for k in keys if f"{path}.".startswith(f"{k}.")), key=len, default=path)
        if fault["type"] == "extra_forbidden":
            faults[path] = f"{path} is not a setting.{_suggestion(path, keys)}"
        elif fault["type"] == "missing":
            faults[path] = f"{path} is required."
        elif fault["type"] == "value_error":
            faults[path] = f"{key}: " * bool(key) + str(fault["ctx"]["error"])
        else:
            problem = fault["msg"].replace("Input should", "should", 1)
            if fault["type"] in ("string_pattern_mismatch", "model_type"):
                problem = f"should be {keys.get(key) or 'a table of settings'}".rstrip(".")
            elif fault["type"] in _EXPECTED:
                problem = f"should be {_EXPECTED[fault['type']]}"
            faults.setdefault(key, f"{key}: {problem}, not {fault['input']!r:.80}.")
    return "\n".join(faults.values())


def dotted_keys(schema: type[BaseModel]) -> dict[str, str]:
    """Each setting's dotted key, with its description."""
    keys: dict[str, str] = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys |= {f"{name}.{key}": text for key, text in dotted_keys(field.annotation).items()}
        else:
            keys[name] = field.description or ""
    return keys


def similar_path(path: str | os.PathLike[str], others: Iterable[str] = ()) -> str:
    """For a path that is not there: a question that names what was perhaps meant, or ""."""
    folder, name = os.path.split(os.path.normpath(path))
    try:
        names = [*os.listdir(folder or "."), *others]
    except (OSError, ValueError):
        return ""
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.7) if name not in names else []
    return f" Did you mean {os.path.join(folder, close[0])}?" if close else ""


def _line_of(text: str, error: Exception) -> str:
    """As Python writes it, which shows a no-break space that came with pasted text."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1].strip(" \r")
    advice = """Text goes between straight quotes: "so", or 'so' if it has a backslash."""
    return f" The line is {line!r:.100}." + f" {advice}" * ("=" in line)


def _suggestion(path: str, keys: Mapping[str, str]) -> str:
    misplaced = [key for key in keys if key.rpartition(".")[2] == path.rpartition(".")[2]]
    sections = {key.partition(".")[0] for key in keys}
    close = misplaced or difflib.get_close_matches(path, [*keys, *sections], n=1)
    return f" Did you mean {' or '.join(close)}?" if close else ""
