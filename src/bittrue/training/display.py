"""Progress on standard error: bars in a terminal, plain lines elsewhere."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")
SHOWN = {
    "loss": "loss {:.4f}",
    "top1": "top-1 {:.2f}",
    "agreement": "agreement {:.2f}",
    "constraint_failure": "constraint failure {:.2e}",
    "oscillating": "oscillating {:.2f}%",
    "lr": "lr {:.2e}",
    "images_per_s": "{:.0f} images/s",
}


def printable(text: str) -> str:
    """Escapes control characters, so that a class or file name can't drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def describe(figures: dict[str, Any]) -> str:
    return "  ".join(form.format(figures[name]) for name, form in SHOWN.items() if name in figures)


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)
        self._bar: Progress | None = None

    def say(self, text: str) -> None:
        self.console.print(printable(text), soft_wrap=True)

    def status(self, label: str, figures: dict[str, Any]) -> None:
        """Figures of the moment: beside the bar if there is one, else a line."""
        if self._bar:
            self._bar.update(self._bar.task_ids[0], figures=describe(figures))
        else:
            self.say(f"{label}  {describe(figures)}")

    def track(
        self, items: Iterable[T], label: str, total: int | None = None, done: int = 0
    ) -> Iterator[T]:
        """Yields `items` under a bar."""
        with self.counting(label) as report:
            report(done, total)
            for count, item in enumerate(items, done + 1):
                yield item
                report(count, total)

    @contextmanager
    def counting(self, label: str) -> Iterator[Callable[[int, int | None], None]]:
        """Shows a bar, and yields a function to be told how much is done out of how much."""
        if not self.console.is_terminal or self.console.quiet:
            yield lambda done, total: None
            return
        self._bar = bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        task = bar.add_task(label, total=None, figures="")
        bar.start()
        try:
            yield lambda done, total: bar.update(task, completed=done, total=total)
        finally:
            self.close()

    def close(self) -> None:
        """Takes the bar away and gives the cursor back."""
        if self._bar:
            self._bar.stop()
            self._bar = None
