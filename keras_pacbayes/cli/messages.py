"""How the command speaks: in one line, of flags and of a file's rows, and for its libraries."""

import argparse
import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from keras_pacbayes import _lazy
from keras_pacbayes._text import printable

_ARGUMENT = re.compile(r"`(\w+)(?:=([^`]*))?`")
_LIST = re.compile(r"(?<= )\[('.*?')\]")
_ROW = re.compile(r"(?<=\bin )row (\d+(?:,\d{3})*)")
_OTHER_ROWS = re.compile("`(trained_on|unlabelled)`")
_FLAGS = {"slices": "--slice", "unlabelled_groups": "--groups"}
# In the library's messages these mean the things, or its functions.
_NO_FLAGS = ("model", "data", "certificate", "x", "y", "export", "command")


class FailedError(Exception):
    """The files were read, and the answer is no."""


def note_written(path: Path) -> None:
    print(f"Wrote {printable(str(path))}")


def with_flags(message: str, options: argparse.Namespace) -> str:
    """The library's message, with this command's flag for each Python argument that it names."""

    def flag(argument: re.Match[str]) -> str:
        name, value = argument[1], argument[2] or ""
        if name in _NO_FLAGS or not (name in options or name in _FLAGS):
            return argument[0]
        found = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        if value == "False":
            return found.replace("--", "--no-")
        if literal := re.fullmatch(r"""["']([\w-]+)["']|([\d.e-]+)""", value):
            return f"{found} {literal[1] or literal[2]}"
        if value.startswith(('["', "['")):
            return found + " " + value.replace('"', "'")
        return found

    message = _ARGUMENT.sub(flag, message)
    if "--class" not in message:
        return message
    return _LIST.sub(lambda names: names[1].replace("', '", ","), message)


@contextlib.contextmanager
def naming_rows(place: Callable[[int], str] | None) -> Iterator[None]:
    """The library counts rows from 0, and a spreadsheet counts its titles too."""
    try:
        yield
    except ValueError as error:
        if place is None or _OTHER_ROWS.search(str(error)):
            raise
        raise ValueError(
            _ROW.sub(lambda row: place(int(row[1].replace(",", ""))), str(error))
        ) from error


@contextlib.contextmanager
def quietly(what: str) -> Iterator[None]:
    """For loading a runtime, whose notices would bury a one-line error. `what` needs it."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)  # Some are written whatever the log level.
        yield
    except ModuleNotFoundError as error:
        raise _lazy.with_remedy(error, what) from error
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
