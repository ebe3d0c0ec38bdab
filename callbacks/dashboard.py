"""The runs that `BoundMonitor` writes, what each value is called, and which chart shows it."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import metadata as layout_metadata
from tensorboard.plugins.histogram import metadata as histogram_metadata

from keras_pacbayes import _files as files
from keras_pacbayes.backend.keras_private import tf

_BUCKETS = 30
_HISTOGRAM_SAMPLE = 2**16

# The digit sorts it before all other tags, Keras's too.
HEADLINE = "0_headline/estimates"

# TensorBoard colours a line by its run, so each curve of the headline is copied to its own.
CURVES = {
    "estimate/certificate": "bound_estimate",
    "estimate/equation3": "equation3_on_surrogate",
    "risk/error": "training_error",
    "risk/validation_error": "validation_error",
}
_ON_SURROGATE = "Computed on the smooth surrogate loss."
_UNPROVED = f"{_ON_SURROGATE} An estimate, which can fall below the true risk."

# By tag, or by the part of a tag before its first slash.
_DESCRIPTIONS = {
    HEADLINE: (
        "The bound's estimate, the training and validation error, and Eq. 3, which is computed on "
        "the smooth surrogate loss. Each is a run of its own. None of them is proved."
    ),
    "estimate/certificate": (
        "An estimate of what `certify` would give: PAC-Bayes-kl at the running training error and "
        "the current KL. It is not proved."
    ),
    "estimate/equation3": f"The paper's Eq. 3, with the exact KL. {_UNPROVED}",
    "estimate/algorithm1": f"The paper's Algorithm 1, which does not see the KL. {_UNPROVED}",
    "terms_of_equation3_estimate": (
        f"A part of Eq. 3, which is (fit + confidence) / denominator. {_ON_SURROGATE}"
    ),
    "importance_weights": f"How many of a batch's draws count in Algorithm 1. {_ON_SURROGATE}",
    "risk/error": "The loss to be certified, for drawn weights, on the training rows.",
    "risk/validation_error": "The loss to be certified, for drawn weights, on the validation rows.",
    "risk/surrogate": "The smooth surrogate loss, for drawn weights, on the training rows.",
    "prior_training": "What Keras logged while `fit_and_certify` trained the network. No bound.",
    "elbo/nll": "The mean negative log likelihood of the training rows, for drawn weights.",
    "elbo/validation_nll": "The same on the validation rows.",
    "elbo/kl_per_row": "The KL divided by n. With the negative log likelihood, it makes the loss.",
    "kl/total": "KL(posterior || prior) in nats.",
    "kl_by_layer": "This layer's part of the KL, in nats.",
    "parameters/lambda": "The objective's inverse temperature.",
    "parameters/xi": "How far the objective localizes the prior. It often falls to its floor, 1/n.",
    "prior_scale_by_layer": "The scale of this layer's prior, in the units of its weights.",
    "posterior_shift_by_layer": "Posterior mean minus prior mean, in units of the prior's scale.",
    "posterior_scale_by_layer": "The posterior's scales, in units of the prior's scale.",
}
_CHERNOFF_DESCRIPTIONS = {
    **_DESCRIPTIONS,
    HEADLINE: f"{_DESCRIPTIONS[HEADLINE]} The Chernoff bound's estimate uses the surrogate too.",
    "estimate/certificate": f"The Chernoff objective's running mean. {_UNPROVED}",
}


class EventFiles:
    """One run in `log_dir`, and any inside it. With None for that, nothing is written.

    A file is opened by the first write, so that no empty run is listed. TensorBoard renders a
    description as Markdown, so none may hold a user's text.
    """

    def __init__(self, log_dir: files.FilePath | None, run: str) -> None:
        self._folder = None if log_dir is None else os.path.join(log_dir, run)
        self._writers: dict[str, Any] = {}
        self._descriptions = _DESCRIPTIONS

    def check(self) -> None:
        if self._folder is not None and "://" not in self._folder:
            files.check_writable(os.path.join(self._folder, "events"), "log_dir")

    def write(
        self, scalars: Mapping[str, float], step: int, prefix: str = "", inner_run: str = ""
    ) -> None:
        for tag, value in scalars.items():
            text = self._description(tag)
            self._put(inner_run, step, tf.summary.scalar, prefix + tag, value, description=text)
        for writer in self._writers.values():
            writer.flush()

    def write_histogram(self, tag: str, values: np.ndarray, step: int) -> None:
        metadata = histogram_metadata.create_summary_metadata(None, self._description(tag))
        self._put("", step, tf.summary.write, tag, tf.constant(_buckets(values)), metadata=metadata)

    def write_text(self, tag: str, text: str, step: int) -> None:
        """It is shown as it is, whatever Markdown or HTML it holds."""
        longest = max(map(len, re.findall("`+", text)), default=0)
        fence = "`" * max(3, longest + 1)  # Nothing in `text` can close it.
        self._put("", step, tf.summary.text, tag, f"{fence}\n{text}\n{fence}")

    def write_layout(self, is_bounded: bool, objective: str) -> None:
        """Arranges the Custom Scalars view and words the descriptions for that objective."""
        self._descriptions = _CHERNOFF_DESCRIPTIONS if objective == "chernoff" else _DESCRIPTIONS
        layout = layout_pb2.Layout()
        for title, charts in _charts(is_bounded, objective).items():
            category = layout.category.add(title=title)
            for name, pattern in charts.items():  # It shows the tags that start with the pattern.
                category.chart.add(title=name).multiline.tag.append(pattern)
        tag, content = layout_metadata.CONFIG_SUMMARY_TAG, tf.constant(layout.SerializeToString())
        metadata = layout_metadata.create_summary_metadata()
        self._put("", 0, tf.summary.write, tag, content, metadata=metadata)

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def _description(self, tag: str) -> str | None:
        return self._descriptions.get(tag) or self._descriptions.get(tag.partition("/")[0])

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


def _charts(is_bounded: bool, objective: str) -> dict[str, dict[str, str]]:
    """By category and title, the pattern of each chart's tags."""
    if objective == "elbo":
        charts = {
            "Negative log likelihood": "elbo/(validation_)?nll",
            "KL per row": "elbo/kl_per_row",
            "KL by layer (nats)": "kl_by_layer/",
            "Prior scale by layer": "prior_scale_by_layer/",
        }
        return {"The two parts of the ELBO": charts}
    if not is_bounded:
        headline = "Errors, and bound estimate on the surrogate"
    elif objective == "chernoff":
        headline = "Errors; bound estimate and Eq. 3 on the surrogate"
    else:
        headline = "Bound estimate, errors, Eq. 3 on the surrogate"
    overview = {headline: HEADLINE, "KL by layer (nats)": "kl_by_layer/"}
    tuned = {"Lambda": "parameters/lambda", "Xi": "parameters/xi"} if is_bounded else {}
    tuned["Prior scale by layer"] = "prior_scale_by_layer/"
    categories = {
        "The bound during training: estimates, not proved": overview,
        "Parameters of the bound": tuned,
    }
    if is_bounded:
        terms = "terms_of_equation3_estimate/(fit|confidence|denominator)"
        categories["The paper's estimates, on the surrogate loss"] = {
            "Eq. 3 (surrogate loss)": "estimate/equation3",
            "Terms of Eq. 3 (surrogate loss)": terms,
            "Algorithm 1 (surrogate loss)": "estimate/algorithm1",
            "Surrogate loss": "risk/surrogate",
        }
    return categories
