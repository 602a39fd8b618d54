"""Load an experiment from a file or a recipe, override its settings, and write it back."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from fedpriv.errors import FedprivError
from fedpriv.experiment.rules import ALTERNATIVES, NoEffectError
from fedpriv.experiment.settings import BUILT_IN_SOURCES, Experiment
from fedpriv.experiment.validation import describe_faults, read_toml, similar_path

Overrides = Mapping[str, Any]
ExperimentSource = str | os.PathLike[str] | Experiment | Overrides

PATH_KEYS = ("data.source", "data.public_test", "model.name")
DP_FEDAVG = {"privacy.unit": "client", "privacy.trust": "central"}


def recipes() -> dict[str, Path]:
    # Found by name, since `simulations` is installed from outside this package's folder.
    folder = Path(str(files("fedpriv.simulations"))) / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_experiment(name: str | os.PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl"):
        raise FedprivError(
            f"{name} looks like data. Make an experiment with `fedpriv init`, and name the file "
            "there as data.source."
        )
    if path.is_file():
        return path
    if recipe := recipes().get(str(name).replace("_", "-")):
        return recipe
    if path.is_dir():
        raise FedprivError(f"{name} is a folder. Name an experiment file: see `fedpriv init`.")
    raise FedprivError(
        f"{name} is neither a file nor a recipe ({', '.join(recipes())})."
        f"{similar_path(path, recipes())}"
    )


def load_experiment(source: ExperimentSource, overrides: Overrides | None = None) -> Experiment:
    """Read a recipe, a file or settings, with overrides by dotted key; None removes one."""
    if isinstance(source, Experiment):
        settings = source.settings()
    elif isinstance(source, Mapping):
        settings = _anchored(_flattened(source), Path.cwd())
    else:
        path = find_experiment(source)
        settings = _anchored(_flattened(read_toml(path)), path.parent)
    return _overridden(settings, _anchored(_flattened(overrides or {}), Path.cwd()))


def run_name(source: ExperimentSource) -> str:
    """What a new run folder is named after."""
    return "experiment" if isinstance(source, Experiment | Mapping) else Path(source).stem


def experiment_from(settings: Overrides) -> Experiment:
    """An experiment from dotted keys, taken as they are."""
    return _overridden({}, settings)


def filled_in(experiment: Experiment, defaults: Overrides) -> Experiment:
    """Add defaults by dotted key, leaving out those that are set already or would do nothing."""
    given = experiment.settings()
    return _overridden({k: v for k, v in defaults.items() if v is not None}, given, strict=False)


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE. A value is TOML, or else text; an empty one removes the setting."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise FedprivError(f"{assignment!r} should be KEY=VALUE, such as privacy.epsilon=1.")
        try:
            overrides[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key] = text or None
    return overrides


def plain(value: Any) -> Any:
    """A path, tuple, range or NumPy value as TOML would hold it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [*map(plain, value)]
    return value.tolist() if hasattr(value, "tolist") else value


def experiment_toml(experiment: Experiment) -> str:
    settings = experiment.settings()
    # A copied file must not turn somebody's private run into a study.
    if settings.get("data.public") or not experiment.data.built_in:
        settings.pop("data.public", None)
    return tomli_w.dumps(_nested(settings))


def shared_settings(experiment: Experiment) -> dict[str, Any]:
    """For results and messages: no runtime, and a file's name in place of its path."""
    settings = {k: v for k, v in experiment.settings().items() if not k.startswith("runtime.")}
    for key in PATH_KEYS:
        if os.path.isabs(settings.get(key, "")):
            name = Path(settings[key]).name
            # A folder that is called like a built-in data set must not pass for it.
            settings[key] = f"./{name}" if name.replace("-", "_") in BUILT_IN_SOURCES else name
    return settings


def without_paths(experiment: Experiment) -> Experiment:
    return experiment_from(shared_settings(experiment))


def _overridden(base: Overrides, overrides: Overrides, *, strict: bool = True) -> Experiment:
    """Settings of `base` give way when an override makes them idle or sets the same thing."""
    if strict and overrides and base:
        _refuse_idle_settings(base)
    base, overrides = _spelled_out(base), _spelled_out(overrides)
    for pair in ALTERNATIVES:
        if any(overrides.get(key) is not None for key in pair):
            base = {key: value for key, value in base.items() if key not in pair}
    settings = {key: value for key, value in (base | overrides).items() if value is not None}
    while True:
        try:
            return Experiment.model_validate(_nested(settings))
        except ValidationError as error:
            idle = _idle_key(error)
            if idle is None or idle in overrides or not overrides:
                raise FedprivError(describe_faults(Experiment, error)) from None
            del settings[idle]


def _refuse_idle_settings(settings: Overrides) -> None:
    """An unrelated override must not hide a setting that was idle in the file already."""
    try:
        Experiment.model_validate(_nested(_spelled_out(settings)))
    except ValidationError as error:
        if _idle_key(error):
            raise FedprivError(describe_faults(Experiment, error)) from None


def _idle_key(error: ValidationError) -> str | None:
    cause = error.errors()[0].get("ctx", {}).get("error")
    return cause.key if isinstance(cause, NoEffectError) else None


def _spelled_out(settings: Overrides) -> dict[str, Any]:
    if settings.get("federation.strategy") not in ("dp-fedavg", "dp_fedavg"):
        return dict(settings)
    for key, value in DP_FEDAVG.items():
        if settings.get(key, value) != value:
            raise FedprivError(f'federation.strategy = "dp-fedavg" needs {key} = "{value}".')
    return {**settings, **DP_FEDAVG, "federation.strategy": "fedavg"}


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths absolute. A name that is not on the disk may be a Hub id, and stays."""
    for key in PATH_KEYS:
        name = settings.get(key)
        if isinstance(name, str) and name and name.replace("-", "_") not in BUILT_IN_SOURCES:
            path = folder / os.path.expanduser(name)
            # Left as it is, a source would be looked for in the working folder instead.
            is_file = key == "data.public_test" or (key == "data.source" and os.path.exists(name))
            if is_file or os.path.exists(path):
                settings[key] = os.path.abspath(path)
    return settings


def _flattened(values: Overrides) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise FedprivError(f'{values!r:.80} should be a dict, such as {{"seed": 1}}.')
    settings: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and name in Experiment.model_fields:
            settings |= {f"{name}.{key}": plain(inner) for key, inner in value.items()}
        else:
            settings[name] = plain(value)
    return settings


def _nested(settings: Overrides) -> dict[str, Any]:
    values: dict[str, Any] = {"data": {}}
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if not dot:
            values[key] = value
        elif isinstance(values.setdefault(section, {}), dict):
            values[section][name] = value
        else:
            raise FedprivError(f"{key} is not a setting.")
    return values
