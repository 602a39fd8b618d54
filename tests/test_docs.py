"""The manual's links, lists and names. test_docs_examples.py runs its blocks."""

import re
import shlex

import pytest
import typer

from fedpriv.cli.main import app
from fedpriv.experiment.files import recipes
from fedpriv.experiment.settings import Experiment
from fedpriv.experiment.validation import dotted_keys
from fedpriv.vertical.job import Job
from tests import settings_page
from tests.manual import PAGES, ROOT, blocks

SERVICES = {path.name: path.read_text("utf-8") for path in ROOT.glob("docs/services/*")}


def commands(page):
    """Those in sentences, tables and service files too, which no test runs."""
    if page in SERVICES:
        lines = re.findall(r"^ExecStart=\S*/(.*)", SERVICES[page], re.MULTILINE)
    else:
        lines = re.findall(r"`([^`\n]+)`", PAGES[page])
        lines += [command for block in blocks(page) for command in block.commands]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fedpriv ")]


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


@pytest.mark.parametrize("page", [page for page in PAGES | SERVICES if commands(page)])
def test_commands_have_the_options_that_a_page_gives_them(page):
    for words in commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands") and words and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in option.opts + option.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= known | {"--help"}


@pytest.mark.parametrize("page", PAGES)
def test_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`([\w./]+\.py)`", PAGES[page])
    sources = [path.as_posix() for path in ROOT.glob("[a-z]*/**/*.py")]
    assert [name for name in named if not any(s.endswith(f"/{name}") for s in sources)] == []


@pytest.mark.parametrize("page", PAGES)
def test_settings_that_a_page_names_exist(page):
    known = {*dotted_keys(Experiment), *dotted_keys(Job), "federation.json"}  # The last is a file.
    sections = "|".join({key.split(".")[0] for key in known if "." in key})
    assert set(re.findall(rf"`((?:{sections})\.\w+)(?:`| ?=)", PAGES[page])) <= known
