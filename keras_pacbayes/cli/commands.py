"""Starting a command, and telling how it failed."""

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from keras_pacbayes import _lazy
from keras_pacbayes._text import first_cause, printable
from keras_pacbayes.cli.arguments import parser, with_flags

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


class FailedError(Exception):
    """The files were read, and the answer is no."""


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A console may lack the letters of a name.
            stream.reconfigure(errors="backslashreplace")
    options = argparse.Namespace()
    try:
        options = parser().parse_args(argv)
        with warnings.catch_warnings(action="ignore"):
            with quietly("The command"):  # Not imported before, so that --help is instant.
                from keras_pacbayes.cli import subcommands
            getattr(subcommands, f"run_{options.command}")(options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except FailedError as error:
        return _tell(with_flags(str(error), options), FAILED)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        return _tell(reason, BAD_INPUT)
    except (ValueError, ImportError) as error:
        return _tell(with_flags(str(error), options), BAD_INPUT)
    except Exception as error:  # A model from a file can fail in any way once it runs.
        return _tell(f"{type(error).__name__}: {first_cause(error)}", BAD_INPUT)
    return 0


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


def _tell(message: str, status: int) -> int:
    print(f"keras-pacbayes: error: {printable(' '.join(message.split()))}", file=sys.stderr)
    return status
