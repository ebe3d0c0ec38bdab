"""The plot of training, and the names under which `BoundMonitor` writes its values."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from keras_pacbayes.certificates.certificate import Certificate

RUN = "bound"
HEADLINES = {
    "certificate_estimate": "estimate/certificate",
    "equation3_estimate": "estimate/equation3",
    "algorithm1_estimate": "estimate/algorithm1",
    "error": "risk/error",
    "val_error": "risk/validation_error",
    "nll": "elbo/nll",
    "val_nll": "elbo/validation_nll",
    "kl": "kl/total",
    "lambda": "parameters/lambda",
    "xi": "parameters/xi",
}

_CURVES = {
    "equation3_estimate": "Eq. 3 estimate",
    "certificate_estimate": "certificate estimate",
    "error": "training error",
}
_PANELS = {"kl": "KL (nats)", "lambda": "lambda", "xi": "xi"}


def plot_training(history: Any, certificate: Certificate | None = None) -> Figure:
    """The bound's estimates, the error, the KL, lambda and xi by epoch.

    Args:
        history: what `fit` returned with a `BoundMonitor`, or that monitor's `log_dir`.
        certificate: marked at the last epoch.
    """
    is_path = isinstance(history, str | os.PathLike)
    values = _read_logs(Path(history)) if is_path else getattr(history, "history", history)
    if not isinstance(values, Mapping) or not all(len(values.get(k, ())) for k in ("kl", "error")):
        raise ValueError(
            "`history` holds no values of `BoundMonitor`. Train with that callback, and pass the "
            "result of `fit` or the callback's `log_dir`."
        )
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    curves, titles = (
        {k: v for k, v in d.items() if len(values.get(k, ()))} for d in (_CURVES, _PANELS)
    )
    bound, *panels = figure.subplots(1, 1 + len(titles), width_ratios=[2] + [1] * len(titles))
    epochs = np.arange(1, len(values["kl"]) + 1)
    marker = "." if len(epochs) < 15 else ""
    for name, label in curves.items():
        bound.plot(epochs, values[name], marker=marker, label=label)
    if certificate is not None:
        bound.plot(epochs[-1], certificate.bound, "k*", markersize=12, label="certificate")
    bound.set(title="Bound and error", xlabel="epoch", ylim=(0, None))
    bound.legend(ncols=2, fontsize="small")
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        axes.plot(epochs, values[name], marker=marker)
        axes.set(title=title, xlabel="epoch")
    for axes in (bound, *panels):
        axes.locator_params("x", integer=True)
    return figure


def _read_logs(folder: Path) -> dict[str, Sequence[float]]:
    if not (folder / RUN).is_dir():
        return {}
    events = EventAccumulator(os.fspath(folder / RUN), size_guidance={"tensors": 0}).Reload()
    values: dict[str, Sequence[float]] = {}
    for name, tag in HEADLINES.items():
        by_step: dict[int, float] = {}
        for event in events.Tensors(tag) if tag in events.Tags()["tensors"] else []:
            # A later run in the same folder replaces the epochs from its first one on.
            by_step = {step: value for step, value in by_step.items() if step < event.step}
            by_step[event.step] = float(make_ndarray(event.tensor_proto))
        values[name] = list(by_step.values())
    return values
