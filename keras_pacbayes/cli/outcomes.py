"""What the commands write, and how they say no."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from keras_pacbayes._support import storage
from keras_pacbayes._support.text import printable
from keras_pacbayes.certificates.metrics.requirements import judge
from keras_pacbayes.certificates.metrics.result import Result, load_result

_ARGUMENT = re.compile(r"`(\w+)(?:=([^`]*))?`")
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
        if names := re.findall(r"""["']([^"']+)["']""", value if value[:1] == "[" else ""):
            return f"{found} {','.join(names)!r}"
        return found

    return _ARGUMENT.sub(flag, message)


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
