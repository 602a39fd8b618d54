"""Arguments and options that several commands take."""

import csv
from pathlib import Path
from typing import Annotated

import typer

ExperimentName = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help="An experiment file, or a recipe's name.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting: privacy.epsilon=1."),
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs/.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Text = Annotated[list[str] | None, typer.Option(help="The text column. Repeat to join several.")]
Label = Annotated[str | None, typer.Option(help="The label column.")]
Columns = Annotated[
    str | None, typer.Option(metavar="A,B,C", help="Column names, for a file with no header.")
]
Encoding = Annotated[str | None, typer.Option(help="The file's encoding, if it is not UTF-8.")]
Delimiter = Annotated[str | None, typer.Option(help="What separates the cells of a text file.")]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook that has several.")]


def split_names(text: str | None) -> list[str] | None:
    """Names between commas. One that holds a comma goes in double quotes."""
    if text is None:
        return None
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))
    return [name for name in map(str.strip, cells) if name]
