"""Writing TensorBoard's event files."""

import os
import re
from collections.abc import Callable, Mapping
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
    """One run in `log_dir`, and any inside it. With None for that, nothing is written.

    A file is opened by the first write, so that no empty run is listed. TensorBoard renders a
    description as Markdown, so none may hold a user's text.
    """

    def __init__(self, log_dir: storage.FilePath | None, run: str) -> None:
        self._folder = None if log_dir is None else os.path.join(log_dir, run)
        self._writers: dict[str, Any] = {}

    def check(self) -> None:
        if self._folder is not None and "://" not in self._folder:
            storage.check_writable(os.path.join(self._folder, "events"), "log_dir")

    def write(
        self,
        scalars: Mapping[str, float],
        step: int,
        describe: Callable[[str], str | None] = lambda _: None,
        prefix: str = "",
        inner_run: str = "",
    ) -> None:
        for tag, value in scalars.items():
            text = describe(tag)
            self._put(inner_run, step, tf.summary.scalar, prefix + tag, value, description=text)
        for writer in self._writers.values():
            writer.flush()

    def write_histogram(self, tag: str, values: np.ndarray, step: int, description: str) -> None:
        metadata = histogram_metadata.create_summary_metadata(None, description)
        self._put("", step, tf.summary.write, tag, tf.constant(_buckets(values)), metadata=metadata)

    def write_text(self, tag: str, text: str, step: int) -> None:
        """It is shown as it is, whatever Markdown or HTML it holds."""
        self._put("", step, tf.summary.text, tag, _fenced(text))

    def write_layout(self, layout: layout_pb2.Layout) -> None:
        tag, content = layout_metadata.CONFIG_SUMMARY_TAG, tf.constant(layout.SerializeToString())
        metadata = layout_metadata.create_summary_metadata()
        self._put("", 0, tf.summary.write, tag, content, metadata=metadata)

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def _put(self, run: str, step: int, write: Callable[..., Any], *args: Any, **more: Any) -> None:
        """It reaches the disk with the next scalars, at the latest."""
        if self._folder is None:
            return
        if run not in self._writers:
            self.check()
            self._writers[run] = tf.summary.create_file_writer(os.path.join(self._folder, run))
        with self._writers[run].as_default(step):
            write(*args, **more)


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
