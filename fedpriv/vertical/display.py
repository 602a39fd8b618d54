"""Notes and progress on standard error: bars at a terminal, and a few lines anywhere else."""

from typing import Self

from rich.console import Console
from rich.progress import Progress, TaskID, TimeElapsedColumn

from fedpriv.vertical.messages import Step


class Display:
    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, force_jupyter=False)
        self._bars = Progress(
            *Progress.get_default_columns()[:3],
            TimeElapsedColumn(),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}
        self._said: set[str] = set()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def note(self, text: str) -> None:
        """Say it once, though both parties of a simulation may."""
        if text not in self._said:
            self._said.add(text)
            self._console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def step(self, step: Step) -> None:
        if step.stage not in self._tasks:
            self._tasks[step.stage] = self._bars.add_task(step.stage, total=step.total)
        self._bars.update(self._tasks[step.stage], completed=step.done)
        if self._bars.disable:
            self.note(f"{step.stage}: {25 * (4 * step.done // step.total)}%")
