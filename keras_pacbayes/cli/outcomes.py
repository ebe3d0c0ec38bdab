"""What the commands write, and how they say no."""

import sys
from collections.abc import Sequence
from pathlib import Path

from keras_pacbayes._support import storage
from keras_pacbayes._support.text import printable
from keras_pacbayes.certificates.metrics.requirements import judge
from keras_pacbayes.certificates.metrics.result import Result


class FailedError(Exception):
    """The files were read, and the answer is no."""


def warn(text: str) -> None:
    print(f"keras-pacbayes: warning: {printable(text)}", file=sys.stderr)


def note_written(path: Path) -> None:
    print(f"Wrote {printable(str(path))}")


def enforce(result: Result, requirements: Sequence[str]) -> None:
    judgements = judge(result, requirements)
    for each in judgements:
        print(printable(f"{each.text}  {each.verdict}"))
    if failed := [each.text for each in judgements if not each.is_met]:
        raise FailedError(f"The certified bounds do not meet {', '.join(failed)}.")


def check_output(path: Path, flag: str, others: Sequence[Path | None]) -> None:
    storage.check_writable(path, flag)
    if any(other and other.resolve() == path.resolve() for other in others):
        raise ValueError(f"{flag} would overwrite {path}, which this command uses. Choose another.")
