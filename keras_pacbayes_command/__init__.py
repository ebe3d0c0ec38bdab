"""Starts the `keras-pacbayes` command.

This is outside the library because importing that loads TensorFlow. It takes seconds, and its
notices would bury a one-line error. They can only be turned off beforehand.
"""

import os
import sys
import tempfile
from types import ModuleType

from keras_pacbayes_command.arguments import parser


def main() -> int:
    try:
        parser().parse_args()  # Help and usage errors end here.
        commands = _quietly_imported()
    except (ValueError, ImportError) as error:
        message = " ".join(str(error).split())
        shown = message if message.isprintable() else repr(message)
        print(f"keras-pacbayes: error: {shown}", file=sys.stderr)
        return 2
    return commands.main()


def _quietly_imported() -> ModuleType:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    stderr = os.dup(2)
    try:
        with tempfile.TemporaryFile() as notices:
            os.dup2(notices.fileno(), 2)  # Some are written whatever the log level.
            from keras_pacbayes.cli import commands
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    return commands
