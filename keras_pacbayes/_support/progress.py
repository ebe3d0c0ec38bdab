"""Telling the user how a long pass goes, and why one is slow."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from keras_pacbayes._support.text import printable


@contextlib.contextmanager
def progress_bar(title: str, total: int, verbose: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of steps just done."""
    if not verbose:
        yield lambda steps: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda steps: bar.advance(task, steps)


def log_slower_path(name: str, path: str, reason: str) -> None:
    logging.getLogger("keras_pacbayes").info("%r %s, because %s.", name, path, printable(reason))
