"""Live progress on standard error: a bar in a terminal, and a few plain lines anywhere else."""

import sys
import textwrap
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

from rich import progress
from rich.console import Console

from fedpriv.privacy.statement import shown_epsilon
from fedpriv.runs.result import Result

SECONDS_BETWEEN_LINES = 2.0
HEADLINE_SCORES = ("accuracy", "perplexity", "auc", "loss")


class Progress:
    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, force_jupyter=False, highlight=False)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[state]}", markup=False),
            console=self._console,
            transient=True,
        )
        self._task = self._bar.add_task("", total=None, state="")
        # Jupyter sets FORCE_COLOR, which rich takes for a terminal.
        self._live = sys.stderr.isatty() and not self._console.is_dumb_terminal and not quiet
        self._score = ""
        self._first: tuple[int, float] | None = None
        self._last_line = -SECONDS_BETWEEN_LINES

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if self._live:
            self._bar.stop()

    def note(self, text: str) -> None:
        """A line that stays."""
        self._console.print(text, markup=False, emoji=False, soft_wrap=True)

    def status(self, text: str) -> None:
        """What is going on between rounds."""
        self._bar.reset(self._task, description=text, state="")
        self._first, self._score = None, ""
        if not self._live:
            self.note(text)

    def round(self, entry: Mapping[str, Any], rounds: int, word: str = "round") -> None:
        """Show a finished round from its entry in the history."""
        number, now = entry["round"], time.monotonic()
        if name := next((name for name in HEADLINE_SCORES if name in entry), None):
            self._score = f"{name} {entry[name]:.4g}"
        spent = f"ε spent {shown_epsilon(entry['epsilon'])}" if entry.get("epsilon") else ""
        state = "  ".join(filter(None, [self._score, spent, self._time_left(number, rounds, now)]))
        title = f"{word} {number}/{rounds}"
        self._bar.update(self._task, description=title, completed=number, total=rounds, state=state)
        due = number == rounds or now - self._last_line >= SECONDS_BETWEEN_LINES
        if due and not self._live:
            self._last_line = now
            self.note(f"{title}  {state}".rstrip())

    def conclude(self, result: Result) -> None:
        """The result and the privacy statement, on standard output."""
        if self._console.quiet:
            return
        intervals = result.details.get("scores", {}).get("intervals", {})
        noised = result.details.get("scores", {}).get("noised")
        lines = []
        for name, value in result.metrics.items():
            bounds = intervals.get(name) if noised else None
            spread = (
                f"  (noised; 95% interval {bounds[0]:.3g} to {bounds[1]:.3g})" if bounds else ""
            )
            lines.append(f"{name:<18}{value:.4f}{spread}")
        width = min(self._console.width, 100)
        paragraphs = [textwrap.fill(paragraph, width) for paragraph in result.statement]
        print(*lines, "", *paragraphs, "", f"Run folder: {result.folder}", sep="\n", flush=True)

    def _time_left(self, number: int, rounds: int, now: float) -> str:
        # The first round pays for starting up, so the pace is taken from the later ones.
        first, then = self._first = self._first or (number, now)
        if not first < number < rounds:
            return ""
        minutes, seconds = divmod(round((now - then) / (number - first) * (rounds - number)), 60)
        return f"{minutes}:{seconds:02} left"
