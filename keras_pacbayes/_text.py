"""Words, numbers and progress, as they are printed."""

import contextlib
import logging
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot forge a line of ours."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def wrapped(text: str, label: str) -> str:
    """A paragraph of printable text, hanging from `label`."""
    indent = " " * len(label)
    return textwrap.fill(printable(text), 100, initial_indent=label, subsequent_indent=indent)


def some(names: Sequence[object], most: int = 8) -> str:
    """Lists the first few names and counts the rest."""
    listed = ", ".join(repr(name) for name in names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most} more"


def first_cause(error: BaseException) -> str:
    """The innermost error's first line, as a short sentence."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    # Keras sets the cause in bold, below a line that names the layer.
    bold = re.search(r"\x1b\[1m(.+)", str(error))
    line = (bold[1] if bold else str(error).strip()).partition("\n")[0].partition("\x1b")[0]
    return (line[:200] or type(error).__name__).rstrip(".") + "."


def rounded_up(value: float, scale: int = 1) -> str:
    """`value * scale` to three significant digits, never below the true value."""
    return _rounded(value, scale, ROUND_CEILING)


def rounded_down(value: float, scale: int = 1) -> str:
    return _rounded(value, scale, ROUND_FLOOR)


def _rounded(value: float, scale: int, direction: str) -> str:
    exact = Decimal(repr(value)) * scale
    return f"{exact.quantize(Decimal(1).scaleb(exact.adjusted() - 2), direction):,f}"


def confidence(delta: float) -> str:
    """`1 - delta` as a percentage, never above the true value."""
    exact = (1 - Decimal(repr(delta))) * 100
    return f"{exact.quantize(Decimal('1e-10'), ROUND_FLOOR).normalize():f}%"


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
