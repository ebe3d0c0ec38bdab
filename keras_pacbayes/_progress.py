"""A progress bar for long passes over the data."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress


@contextlib.contextmanager
def progress_bar(title: str, total: int, verbose: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of steps just done."""
    with Progress(console=Console(stderr=True), disable=not verbose, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda steps: bar.advance(task, steps)
