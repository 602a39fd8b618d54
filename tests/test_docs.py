"""The manual's commands and examples. Pages with longer scripts are run beside their code."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from fedpriv import api
from fedpriv.cli.main import app
from fedpriv.experiment.files import experiment_from, load_experiment, recipes
from fedpriv.experiment.settings import Experiment
from fedpriv.simulations.simulator import Simulator
from fedpriv.simulations.workers import InProcess
from tests import settings_page

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


def blocks(page, language):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", PAGES[page], re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "\n".join(blocks(page, "(?:sh|bash|console)")).replace("\\\n", " ").splitlines()
    found = (re.match(r"\s*(?:\$ )?fedpriv (.*?)(?: [|>&].*)?$", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.fixture
def shrunk(small, tmp_path, monkeypatch):
    """Every experiment gets a tiny model and a few rows, and runs in this process."""
    sizes = {key: value for key, value in small.items() if key != "federation.clients"}
    monkeypatch.setattr(
        api, "load_experiment", lambda *given: load_experiment(load_experiment(*given), sizes)
    )
    monkeypatch.setattr(Simulator, "workers", lambda *_, **__: InProcess())
    monkeypatch.chdir(tmp_path)


def test_the_settings_page_is_the_schema():
    assert PAGES["docs/settings.md"] == settings_page.page(), "run: python -m tests.settings_page"


def test_every_recipe_and_page_is_listed():
    assert all(f"`{recipe}`" in PAGES["docs/running.md"] for recipe in recipes())
    top_level = [page for page in PAGES if re.fullmatch(r"docs/[^/]+", page)]
    assert [page for page in top_level if f"({page})" not in PAGES["README.md"]] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands_have_the_options_that_a_page_gives_them(page):
    for words in commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands") and words and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in option.opts + option.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= known | {"--help"}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_example_experiments_are_valid(page):
    for values in map(tomllib.loads, blocks(page, "toml")):
        if values.keys() <= Experiment.model_fields.keys() and "vertical" not in page:
            dotted = {
                f"{section}.{key}": value
                for section, table in values.items()
                if isinstance(table, dict)
                for key, value in table.items()
            }
            assert experiment_from({"data.source": "demo"} | dotted)


@pytest.mark.parametrize("page", ["docs/privacy.md", "docs/running.md", "docs/coming-from.md"])
def test_a_pages_commands_run(page, shrunk):
    for words in commands(page):
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0, done.output


@pytest.mark.usefixtures("repeatable_secrets")
def test_the_python_page_runs(shrunk):
    names = {}
    exec("\n".join(blocks("docs/python.md", "python")), names)
    assert names["private"].privacy["epsilon"] <= 3 and names["private"].metrics["error"] < 0.15
    assert names["plain"].metrics["loss"] == pytest.approx(1, abs=0.3)
