"""Validate settings, and word the faults for the person who typed them."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedpriv.errors import FedprivError

MAX_FILE_BYTES = 1 << 20

Settings = TypeVar("Settings", bound=BaseModel)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise FedprivError(f"{path} is over 1 MiB, too large for a settings file.")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise FedprivError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FedprivError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise FedprivError(f"{path} is not valid TOML: {error}.") from error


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


def _suggestion(path: str, keys: Mapping[str, str]) -> str:
    misplaced = [key for key in keys if key.rpartition(".")[2] == path.rpartition(".")[2]]
    sections = {key.partition(".")[0] for key in keys}
    close = misplaced or difflib.get_close_matches(path, [*keys, *sections], n=1)
    return f" Did you mean {' or '.join(close)}?" if close else ""
