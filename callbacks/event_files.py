"""Writing scalars for TensorBoard."""

import os
from collections.abc import Mapping
from typing import Any

from keras_pacbayes._support import storage
from keras_pacbayes._support.lazy_tensorflow import tf


class EventFiles:
    """One run in `log_dir`. With None for that, nothing is written."""

    def __init__(self, log_dir: storage.FilePath | None, run: str) -> None:
        self._folder = None if log_dir is None else os.path.join(log_dir, run)
        self._writer: Any = None

    def check(self) -> None:
        if self._folder is not None and "://" not in self._folder:
            storage.check_writable(os.path.join(self._folder, "events"), "log_dir")

    def open(self) -> None:
        self.check()
        if self._folder is not None:
            self._writer = tf.summary.create_file_writer(self._folder)

    def write(self, scalars: Mapping[str, float], step: int, prefix: str = "") -> None:
        if self._writer is None:
            return
        with self._writer.as_default(step):
            for tag, value in scalars.items():
                tf.summary.scalar(prefix + tag, value)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
