"""The manual's pages, the blocks on them, and the files that those blocks speak of."""

import re
from pathlib import Path
from typing import NamedTuple

from fedpriv.data.demo import demo_table
from fedpriv.data.writing import table_bytes

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
NEWS = {"account": "World", "billing": "Sports", "delivery": "Business", "fault": "Sci/Tech"}


class Block(NamedTuple):
    heading: str
    language: str
    text: str

    @property
    def commands(self):
        """One to a line. In a `console` block they follow a `$`, and the rest is their output."""
        text = re.sub(r"\s*\\\n\s*", " ", self.text)
        patterns = {"sh": r"^ *([^#\s].*)", "console": r"^ *\$ (.*)"}
        return re.findall(patterns[self.language], text, re.M) if self.language in patterns else []


def blocks(page):
    heading, found = "", []
    for match in re.finditer(r"^#+ ([^\n]*)|^ *```(\w*)\n(.*?)^ *```", PAGES[page], re.S | re.M):
        if match[1]:
            heading = match[1]
        else:
            found.append(Block(heading, match[2], match[3]))
    return found


def write_table(path, names, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(table_bytes(path.suffix, names, rows))


def tickets(count, split="train"):
    """Rows of a text, its topic and its writer."""
    table = demo_table(split, count)
    return list(zip(*map(table.column, ("text", "label", "user")), strict=True))


def write_notes(path, count=120):
    """A site's rows, with the labels of the deployment page."""
    write_table(path, ["text", "label"], [(text, NEWS[label]) for text, label, _ in tickets(count)])
