"""`fedpriv predict` and `fedpriv evaluate`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedpriv.cli.options import (
    AsJson,
    Columns,
    Delimiter,
    Encoding,
    Label,
    Sheet,
    Text,
    split_names,
)
from fedpriv.errors import FedprivError

if TYPE_CHECKING:
    from fedpriv.runs.scores import Scores

app = typer.Typer()

Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or the model/ of one.")]


@app.command()
def predict(
    run: Run,
    file: Annotated[Path | None, typer.Argument(help="A table with a text column.")] = None,
    prompt: Annotated[str | None, typer.Option(help="One text, in place of a file.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new .csv, .tsv, .xlsx, .jsonl, .json or .parquet file.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(help="How much a language model writes.")] = 40,
    temperature: Annotated[float, typer.Option(help="Above 0, a language model samples.")] = 0.0,
    text: Text = None,
    columns: Columns = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
) -> None:
    """Label new rows, or continue texts. With no --out, the rows are printed as CSV."""
    from fedpriv.data.writing import SUFFIXES, delimited, table_bytes
    from fedpriv.inference import TrainedModel
    from fedpriv.runs.folder import check_writable, write_whole

    if (file is None) == (prompt is None):
        raise FedprivError("Give either a FILE or --prompt TEXT.")
    if out is not None and out.suffix.lower() not in SUFFIXES:
        raise FedprivError(f"--out must end in one of {', '.join(SUFFIXES)}.")
    if out is not None and out.exists():
        raise FedprivError(f"{out} exists, and is not overwritten. Name another file with --out.")
    if out is not None and not out.parent.is_dir():
        raise FedprivError(f"--out: there is no folder {out.parent}.")
    if out is not None:
        check_writable(out.parent)
    reading = {"encoding": encoding, "delimiter": delimiter, "sheet": sheet}
    model = TrainedModel(
        run, quiet=file is None, text=text, columns=split_names(columns), **reading
    )
    if file is not None:
        records = model.predict_file(file, max_new_tokens=max_new_tokens, temperature=temperature)
    else:
        answers = model.predict(
            [prompt or ""], max_new_tokens=max_new_tokens, temperature=temperature
        )
        records = [{"text": prompt} | answers[0]]
    _tell(model.notes)
    names, rows = list(records[0]), [list(record.values()) for record in records]
    if out is not None:
        write_whole(out, table_bytes(out.suffix.lower(), names, rows), private=True)
        _tell([f"Wrote {len(rows):,} rows to {out}."])
    elif prompt is not None and not model.labels:
        typer.echo(f"{prompt.strip()}{records[0]['continuation']}")
    else:
        sys.stdout.buffer.write(delimited([names, *rows]).encode())


@app.command()
def evaluate(
    run: Run,
    file: Annotated[Path, typer.Argument(help="A table with texts and their true labels.")],
    metric: Annotated[list[str] | None, typer.Option(help="A further metric, by name.")] = None,
    as_json: AsJson = False,
    label: Label = None,
    text: Text = None,
    columns: Columns = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
) -> None:
    """Score a model exactly on your own file. The scores are printed, and stored nowhere."""
    from fedpriv.inference import TrainedModel

    reading = {"encoding": encoding, "delimiter": delimiter, "sheet": sheet}
    model = TrainedModel(
        run, quiet=False, text=text, label=label, columns=split_names(columns), **reading
    )
    scores = model.evaluate(file, metric or ())
    _tell(model.notes)
    if as_json:
        typer.echo(json.dumps(scores.to_json(), indent=2))
    else:
        _print_scores(scores)
    _tell(["These scores are exact. If the rows are private, no ε covers them."])


def _tell(notes: list[str]) -> None:
    for note in notes:
        typer.echo(note, err=True)


def _print_scores(scores: "Scores") -> None:
    from rich.console import Console
    from rich.table import Table

    from fedpriv.runs.pages import number, title_of

    def with_range(value: float, interval: tuple[float, float] | None) -> str:
        return number(value) + (f" ({' to '.join(map(number, interval))})" if interval else "")

    console = Console(markup=False, emoji=False, highlight=False)
    overall = Table("Score", "Value (95% interval)", box=None, pad_edge=False)
    for key, value in scores.metrics.items():
        overall.add_row(title_of(key), with_range(value, scores.intervals.get(key)))
    console.print(overall)
    if scores.classes:
        by_class = Table("Class", "Share", "Precision", "Recall", box=None, pad_edge=False)
        for entry in scores.classes:
            cells = (with_range(entry[k], entry[f"{k}_interval"]) for k in ("precision", "recall"))
            by_class.add_row(entry["label"], f"{entry['share']:.0%}", *cells)
        console.print()
        console.print(by_class)
