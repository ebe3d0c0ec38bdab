"""The runs that `BoundMonitor` writes."""

import os
from collections.abc import Mapping, Sequence

from keras_pacbayes._support import storage
from keras_pacbayes._support.text import printable, wrapped
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.weights.distribution import WeightDistribution

from .dashboard_layout import HEADLINE, description, layout
from .event_files import EventFiles

# TensorBoard colours a line by its run, so each curve of the headline is copied to its own.
_CURVES = {
    "estimate/certificate": "bound_estimate",
    "estimate/equation3": "equation3_on_surrogate",
    "risk/error": "training_error",
    "risk/validation_error": "validation_error",
}


class Dashboard:
    """Writes values to TensorBoard with their descriptions. With no `log_dir`, it does nothing."""

    def __init__(self, log_dir: storage.FilePath | None, run: str) -> None:
        self._files = EventFiles(log_dir, run)
        self._curves = {
            tag: EventFiles(log_dir, os.path.join(run, name)) for tag, name in _CURVES.items()
        }
        self._is_chernoff = False
        self._epoch = 0

    def check(self) -> None:
        self._files.check()

    def open(self, is_bounded: bool, is_chernoff: bool) -> None:
        self.close()  # A `fit` that raised has left its files open.
        self._is_chernoff = is_chernoff
        self._files.open()
        self._files.write_layout(layout(is_bounded, is_chernoff))

    def write_prior(self, logs: Mapping[str, float], epoch: int) -> None:
        if not self._files.is_open:
            self._files.open()
        self._epoch = epoch
        scalars = {f"prior_training/{printable(name)}": value for name, value in logs.items()}
        self._write(self._files, scalars, epoch)

    def write_batch(self, scalars: Mapping[str, float], step: int) -> None:
        self._write(self._files, scalars, step, "by_batch_")

    def write_epoch(
        self, scalars: Mapping[str, float], distributions: Sequence[WeightDistribution], epoch: int
    ) -> None:
        if not self._files.is_open:
            return
        self._epoch = epoch
        for each in distributions:
            self._write_histograms(each, epoch)
        prior_scales = {_tag("prior_scale", each): each.prior_scale for each in distributions}
        self._write(self._files, {**scalars, **prior_scales}, epoch)
        for tag, files in self._curves.items():
            if tag in scalars:
                if not files.is_open:  # Only now, so that no empty run is listed.
                    files.open()
                self._write(files, {HEADLINE: scalars[tag]}, epoch)

    def write_certificate(self, certificate: Certificate) -> None:
        tag = f"certificate/{certificate.predictor}/{certificate.loss}/{certificate.method}"
        statement, _, details = str(certificate).partition("\n")
        text = f"{wrapped(statement, '')}\n{details}"
        is_training = self._files.is_open
        if not is_training:
            self._files.open()
        try:
            self._files.write_text(printable(tag), text, self._epoch)
        finally:
            if not is_training:
                self._files.close()

    def close(self) -> None:
        for files in (self._files, *self._curves.values()):
            files.close()

    def _write_histograms(self, distribution: WeightDistribution, epoch: int) -> None:
        shifts, scales = distribution.standardised()
        for kind, values in (("posterior_shift", shifts), ("posterior_scale", scales)):
            tag = _tag(kind, distribution)
            self._files.write_histogram(tag, values, epoch, description(tag, self._is_chernoff))

    def _write(
        self, files: EventFiles, scalars: Mapping[str, float], step: int, prefix: str = ""
    ) -> None:
        descriptions = {tag: description(tag, self._is_chernoff) for tag in scalars}
        files.write(scalars, step, prefix, descriptions)


def _tag(kind: str, distribution: WeightDistribution) -> str:
    return f"{kind}_by_layer/{printable(distribution.layer_path)}"
