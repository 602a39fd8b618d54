"""Writes the tables of docs/settings.md from the schema: `python -m tests.settings_page`."""

from pathlib import Path

from fedpriv.experiment.settings import Experiment

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
FIRST_HEADING = "## Top level"


def table(heading, fields):
    lines = [heading, "", "| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        default = "" if field.default is None else f"`{field.default!r}`".replace("'", '"')
        lines.append(
            f"| `{name}` | {'required' if field.is_required() else default} | {field.description} |"
        )
    return "\n".join(lines) + "\n"


def page():
    fields = dict(Experiment.model_fields)
    tables = [table(FIRST_HEADING, {"seed": fields.pop("seed")})]
    tables += [
        table(f"## `[{name}]`", field.annotation.model_fields) for name, field in fields.items()
    ]
    return PAGE.read_text("utf-8").partition(FIRST_HEADING)[0] + "\n".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
