"""Writing TensorBoard's event files."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as layout_metadata
from tensorboard.plugins.histogram import metadata as histogram_metadata

from keras_pacbayes._backend.keras_private import tf
from keras_pacbayes._support import storage

_BUCKETS = 30
_HISTOGRAM_SAMPLE = 2**16


class EventFiles:
    """One run in `log_dir`. With None for that, nothing is written.

    TensorBoard renders a description as Markdown, so none may hold a user's text.
    """

    def __init__(self, log_dir: storage.FilePath | None, run: str) -> None:
        self._folder = None if log_dir is None else os.path.join(log_dir, run)
        self._writer: Any = None

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def check(self) -> None:
        if self._folder is not None and "://" not in self._folder:
            storage.check_writable(os.path.join(self._folder, "events"), "log_dir")

    def open(self) -> None:
        self.close()
        self.check()
        if self._folder is not None:
            self._writer = tf.summary.create_file_writer(self._folder)

    def write(
        self,
        scalars: Mapping[str, float],
        step: int,
        prefix: str = "",
        descriptions: Mapping[str, str] | None = None,
    ) -> None:
        if not self.is_open:
            return
        with self._writer.as_default(step):
            for tag, value in scalars.items():
                tf.summary.scalar(prefix + tag, value, description=(descriptions or {}).get(tag))
        self._writer.flush()

    def write_histogram(self, tag: str, values: np.ndarray, step: int, description: str) -> None:
        metadata = histogram_metadata.create_summary_metadata(None, description)
        self._write_tensor(tag, _buckets(values), step, metadata)

    def write_text(self, tag: str, text: str, step: int) -> None:
        """It is shown as it is, whatever Markdown or HTML it holds."""
        if self.is_open:
            with self._writer.as_default(step):
                tf.summary.text(tag, _fenced(text))
            self._writer.flush()

    def write_layout(self, layout: layout_pb2.Layout) -> None:
        tag, content = layout_metadata.CONFIG_SUMMARY_TAG, layout.SerializeToString()
        self._write_tensor(tag, content, 0, layout_metadata.create_summary_metadata())

    def close(self) -> None:
        if self.is_open:
            self._writer.close()
            self._writer = None

    def _write_tensor(self, tag: str, value: Any, step: int, metadata: Any) -> None:
        """It reaches the disk with the next scalars, at the latest."""
        if self.is_open:
            with self._writer.as_default(step):
                tf.summary.write(tag, tf.constant(value), metadata=metadata)


def _buckets(values: np.ndarray) -> np.ndarray:
    """Rows of left edge, right edge and count. TensorBoard's own take 30 times the memory."""
    weight = max(1.0, values.size / _HISTOGRAM_SAMPLE)
    if weight > 1:
        # The same entries every time. A stride could keep to a few columns of a kernel.
        values = values[np.random.default_rng(0).integers(values.size, size=_HISTOGRAM_SAMPLE)]
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    edges = np.linspace(low, high, _BUCKETS + 1)
    counts, _ = np.histogram(finite, edges)
    return np.column_stack([edges[:-1], edges[1:], weight * counts])


def _fenced(text: str) -> str:
    """A code block that nothing in `text` can close."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text}\n{fence}"
