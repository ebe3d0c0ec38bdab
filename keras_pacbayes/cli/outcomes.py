"""What the commands write, and when they say no."""

from collections.abc import Sequence
from pathlib import Path

from keras_pacbayes._support import storage
from keras_pacbayes._support.text import printable
from keras_pacbayes.certificates.metrics.requirements import judge
from keras_pacbayes.certificates.metrics.result import Result, load_result
from keras_pacbayes.cli.messages import FailedError, note_written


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
