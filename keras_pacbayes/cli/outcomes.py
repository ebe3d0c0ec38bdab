"""What the commands write, and how they say no."""

import argparse
import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from keras_pacbayes._support import storage
from keras_pacbayes._support.text import printable
from keras_pacbayes.certificates.metrics.requirements import judge
from keras_pacbayes.certificates.metrics.result import Result, load_result

_ARGUMENT = re.compile(r"`(\w+)(?:=([^`]*))?`")
_LIST = re.compile(r"(?<= )\[('.*?')\]")
_ROW = re.compile(r"(?<=\bin )row (\d+(?:,\d{3})*)")
_OTHER_ROWS = re.compile("`(trained_on|unlabelled)`")
_FLAGS = {"slices": "--slice", "unlabelled_groups": "--groups"}
# In the library's messages these mean the things, or its functions.
_NO_FLAGS = ("model", "data", "certificate", "x", "y", "export", "command")


class FailedError(Exception):
    """The files were read, and the answer is no."""


def warn(text: str) -> None:
    print(f"keras-pacbayes: warning: {printable(text)}", file=sys.stderr)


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


def enforce(result: Result, added: Sequence[str] = ()) -> None:
    judgements = judge(result, added)
    for each in judgements:
        print(printable(f"{each.text}  {each.verdict}"))
    if failed := [each.text for each in judgements if not each.is_met]:
        raise FailedError(f"The certified bounds do not meet {', '.join(failed)}.")


def check_output(path: Path, flag: str, kind: str, others: Sequence[Path | None]) -> None:
    if any(other and other.resolve() == path.resolve() for other in others):
        raise ValueError(f"{flag} would overwrite {path}, which this command uses. Choose another.")
    storage.check_writable(path, flag, kind)


def save(result: Result, path: Path) -> None:
    """A failure is put beside an earlier result, whose model may be the one that still ships."""
    if _has_failed(result) and _is_worth_keeping(path):
        print(f"Kept the earlier {printable(str(path))}, since this gate failed.")
        path = path.with_suffix(f".failed{path.suffix}")
    result.save(path)
    note_written(path)


def _has_failed(result: Result) -> bool:
    return not all(result.requirements.values())


def _is_worth_keeping(path: Path) -> bool:
    if not (path.exists() and path.stat().st_size):
        return False
    try:
        return not _has_failed(load_result(path))
    except ValueError:  # A newer release may have written it.
        return True
