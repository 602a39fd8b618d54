"""A run's report: one page that needs no other file, no network and no script."""

from pathlib import Path

from fedpriv.runs.card import write_model_card
from fedpriv.runs.charts import run_charts
from fedpriv.runs.folder import REPORT_FILE, write_whole
from fedpriv.runs.pages import render
from fedpriv.runs.result import Result


def report_page(result: Result) -> str:
    """It shows nothing that result.json does not hold."""
    return render("report.html", result=result, charts=run_charts(result))


def write_report(result: Result) -> Path:
    """Write report.html and, if the run exported a Hugging Face model, its model card."""
    if result.model.is_dir() and "model.name" in result.settings:
        write_model_card(result)
    write_whole(result.folder / REPORT_FILE, report_page(result))
    return result.folder / REPORT_FILE
