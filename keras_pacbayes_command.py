"""Starts the `keras-pacbayes` command.

This is outside the package because importing that loads TensorFlow, whose notices would bury a
one-line error. They can only be turned off beforehand.
"""

import os
import sys
import tempfile


def main() -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    stderr = os.dup(2)
    try:
        with tempfile.TemporaryFile() as notices:
            os.dup2(notices.fileno(), 2)  # Some are written whatever the log level.
            from keras_pacbayes.cli import commands
    except ImportError as error:
        os.write(stderr, f"keras-pacbayes: error: {' '.join(str(error).split())}\n".encode())
        return 2
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    return commands.main()


if __name__ == "__main__":
    sys.exit(main())
