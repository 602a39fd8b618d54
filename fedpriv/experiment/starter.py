"""What `fedpriv init` writes: a commented experiment, and a project for `flwr run`."""

import sys
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from fedpriv.errors import FedprivError
from fedpriv.experiment.files import find_experiment, load_experiment
from fedpriv.experiment.settings import Experiment
from fedpriv.experiment.validation import dotted_keys

# Shown, commented out, unless the recipe sets them.
EXAMPLES: dict[str, Any] = {
    "data.text": "text",
    "data.label": "label",
    "data.person": "customer_id",
    "data.labels": ["billing", "login"],
    "data.public_test": "public.csv",
    "data.max_length": 128,
    "federation.clients": 10,
    "federation.rounds": 30,
    "federation.strategy": "fedavg",
    "model.tune": "head",
    "training.learning_rate": 1.0,
    "privacy.trust": "local",
    "privacy.delta": 1e-5,
    "runtime.workers": 2,
}
HEADER = """\
# A fedpriv experiment. Only data.source is required: fedpriv chooses what is left out.
# Paths are relative to this file. See what it would do with `fedpriv plan experiment.toml`.
"""
NODES_FLAG = "--federation-config 'num-supernodes={} client-resources-num-cpus=1'"


def write_starter(recipe: str, folder: Path, *, flower: bool) -> str:
    """Returns what to tell the user."""
    source = find_experiment(recipe)
    clients = load_experiment(source).federation.clients or 10
    path = folder.expanduser().absolute() / "experiment.toml"
    files = {path: commented(tomllib.loads(source.read_text("utf-8-sig")))}
    command = f"fedpriv run {folder / path.name}"
    if flower:
        if " " in sys.prefix:
            raise FedprivError(
                f"`flwr run` does not work from {sys.prefix}, whose path has a space. Install "
                "fedpriv elsewhere, or leave out --flower and use `fedpriv run`."
            )
        if "_" in path.parent.name:
            raise FedprivError(f"Flower refuses a folder whose name has `_`: {path.parent}.")
        files[path.with_name("pyproject.toml")] = flower_project(path)
        command = f"flwr run {folder} --stream {NODES_FLAG.format(clients)}"
    if taken := [str(file) for file in files if file.exists()]:
        raise FedprivError(f"{taken[0]} exists already. Name another folder with --out.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            file.write_text(text, "utf-8")
    except OSError as error:
        raise FedprivError(f"Cannot write {error.filename}: {error.strerror}.") from error
    return f"Wrote {' and '.join(str(folder / file.name) for file in files)}. Next:\n  {command}"


def commented(recipe: dict[str, Any]) -> str:
    lines, current = [HEADER, f"seed = {recipe.get('seed', 0)}"], ""
    for key, description in dotted_keys(Experiment).items():
        section, _, name = key.partition(".")
        given = name and name in recipe.get(section, {})
        if given or key in EXAMPLES:
            if section != current:
                lines.append(f"\n[{section}]")
                current = section
            value = recipe[section][name] if given else EXAMPLES[key]
            setting = " ".join(tomli_w.dumps({name: value}).split()).replace(", ]", " ]")
            lines += [f"# {description}", setting if given else f"# {setting}"]
    return "\n".join(lines) + "\n"


def flower_project(experiment: Path) -> str:
    """Flower runs apps in a folder of its own, so the paths are absolute."""
    app = {
        "publisher": "fedpriv",
        "fab-include": ["/pyproject.toml"],
        "components": {
            "serverapp": "fedpriv.flower.apps:server_app",
            "clientapp": "fedpriv.flower.apps:client_app",
        },
        "config": {
            "experiment": str(experiment),
            "set": "",
            "out": "",
            "folder": str(experiment.parent),
        },
    }
    # Flower would fetch a dependency called fedpriv from PyPI, and prefer it to the installed one.
    project = {"name": "fedpriv-experiment", "version": "1.0.0", "dependencies": []}
    return tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
