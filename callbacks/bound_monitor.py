"""`BoundMonitor`."""

import math
import os
import weakref
from typing import Any

import numpy as np

from keras_pacbayes._backend import bases
from keras_pacbayes._support import storage, validate
from keras_pacbayes._support.text import printable
from keras_pacbayes.bounds import classical, methods, paper
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.losses import Unbounded
from keras_pacbayes.models.bound_state import TOTALS
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss

from .dashboard import Dashboard

RUN = "bound"

HEADLINES = {
    "certificate_estimate": "estimate/certificate",
    "equation3_estimate": "estimate/equation3",
    "algorithm1_estimate": "estimate/algorithm1",
    "error": "risk/error",
    "val_error": "risk/validation_error",
    "kl": "kl/total",
    "lambda": "parameters/lambda",
    "xi": "parameters/xi",
}
_BOUNDED_ONLY = (
    "estimate/equation3",
    "estimate/algorithm1",
    "terms",
    "parameters",
    "importance",
)

# Keras does not show a callback the others, and `CertifyOnEnd` has to find these.
_STARTED: "weakref.WeakSet[BoundMonitor]" = weakref.WeakSet()


class BoundMonitor(bases.Callback):
    """Writes the running bound and its parts to TensorBoard. All are estimates.

    At the end of each epoch, `certificate_estimate`, `equation3_estimate`, `algorithm1_estimate`,
    `error`, `kl`, `lambda` and `xi` also reach the progress bar, `History` and other callbacks.
    So does `val_error`, the error of drawn weights on the validation rows, if there are any.
    Risks are in the loss's own units. An unbounded loss has no Eq. 3, Algorithm 1, lambda or xi.

    TensorBoard also gets a Custom Scalars layout, each layer's prior scale, histograms of its
    posterior, and the certificate of a `CertifyOnEnd` in the same `fit`. In `fit_and_certify`
    it writes the logs of the network's training, and the certificate.

    Args:
        log_dir: where TensorBoard's files go. With None, only the logs are filled.
        update_freq: "epoch", or a number of batches after which to write as well.

    Example:

    >>> stop = keras.callbacks.EarlyStopping("certificate_estimate", mode="min", patience=3)
    >>> callbacks = [BoundMonitor("logs"), stop]
    """

    adds_logs = True

    def __init__(
        self, log_dir: storage.FilePath | None = "logs", update_freq: str | int = "epoch"
    ) -> None:
        super().__init__()
        self.log_dir = None if log_dir is None else os.fspath(log_dir)
        self._every = (
            None if update_freq == "epoch" else validate.integer("update_freq", update_freq)
        )
        self._dashboard = Dashboard(log_dir, RUN)
        self._written_totals = np.zeros(len(TOTALS))
        self._batches_written = 0

    def check_early(self) -> None:
        """`fit_and_certify` calls this before it trains the prior."""
        self._dashboard.check()

    def for_the_prior(self) -> bases.Callback:
        """What stands in for it while `fit_and_certify` trains a network, which has no bound."""
        return _PriorCurves(self._dashboard)

    def write_certificate(self, certificate: Certificate) -> None:
        """Shows a certificate in TensorBoard's Text view, at the last epoch that was written.

        Args:
            certificate: the result of `certify`, `fit_and_certify` or `Certificate.load`.
        """
        self._dashboard.write_certificate(require_certificate(certificate))

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        loss = self._stochastic().loss
        if not isinstance(loss, PacBayesLoss):
            raise ValueError(
                "`BoundMonitor` needs a model compiled with `loss=kpb.PacBayesLoss(model, n=...)`."
            )
        self._dashboard.open(
            is_bounded=not isinstance(loss.loss, Unbounded),
            is_chernoff=loss.objective == "chernoff",
        )
        _STARTED.add(self)

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        state = self._stochastic().bound_state
        state.reset_totals()
        state.reset_validation()
        self._written_totals, self._batches_written = np.zeros(len(TOTALS)), 0

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        if self._every and batch + 1 >= self._batches_written + self._every:
            totals = self._stochastic().bound_state.totals()
            step = int(self.model.optimizer.iterations.numpy())
            self._dashboard.write_batch(self._scalars(totals - self._written_totals, logs), step)
            self._written_totals, self._batches_written = totals, batch + 1

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        model = self._stochastic()
        scalars = self._scalars(model.bound_state.totals(), logs)
        if not math.isnan(error := model.bound_state.validation_error()):
            scalars["risk/validation_error"] = error * model.loss.unit
        self._dashboard.write_epoch(scalars, model.distributions, epoch + 1)
        if logs is not None:
            logs.update({name: scalars[tag] for name, tag in HEADLINES.items() if tag in scalars})

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._dashboard.close()
        if (model := self._stochastic()) is not self.model:  # A plain model's `fit` does not.
            model.loss.review()

    def _stochastic(self) -> StochasticModel:
        # Not kept: on JAX, reading `self.model` is what brings its variables up to date.
        return require_stochastic(self.model, "BoundMonitor")

    def _scalars(self, totals: np.ndarray, logs: dict[str, Any] | None) -> dict[str, float]:
        """By TensorBoard tag. Risks are means over recent batches; the KL is the current one."""
        if not totals[0] > 0:
            return {}
        model = self._stochastic()
        loss = model.loss
        mean = dict(zip(TOTALS, totals / totals[0], strict=True))
        per_layer = [(each.layer_path, each.kl_estimate()) for each in model.distributions]
        kl = math.fsum(value for _, value in per_layer)
        lam, xi = model.bound_state.exact_lambda_and_xi(loss.grid)
        equation3 = paper.equation3(
            loss.terms(mean["risk"], kl), mean["log_partition"], lam, xi, loss.grid
        )
        scalars = {
            "estimate/certificate": self._certificate_estimate(mean["error"], kl),
            "estimate/equation3": equation3.value,
            "estimate/algorithm1": mean["algorithm1"],
            "terms_of_equation3_estimate/fit": equation3.fit,
            "terms_of_equation3_estimate/confidence": equation3.confidence,
            "terms_of_equation3_estimate/denominator": equation3.denominator,
            "terms_of_equation3_estimate/log_partition": mean["log_partition"],
            "parameters/lambda": loss.lam,
            "parameters/xi": xi,
            "risk/error": mean["error"],
            "risk/surrogate": mean["risk"],
            "importance_weights/effective_sample_size": mean["effective_sample_size"],
            "kl/total": kl,
            **{f"kl_by_layer/{printable(path)}": value for path, value in per_layer},
        }
        if loss.objective == "chernoff":
            scalars["estimate/certificate"] = (logs or {}).get("loss", math.nan)
        if isinstance(loss.loss, Unbounded):
            scalars = {tag: v for tag, v in scalars.items() if not tag.startswith(_BOUNDED_ONLY)}
        return {
            tag: float(value) * (loss.unit if tag.startswith(("estimate/", "risk/")) else 1)
            for tag, value in scalars.items()
        }

    def _certificate_estimate(self, error: float, kl: float) -> float:
        if not math.isfinite(error + kl):
            return math.nan
        model = self._stochastic()
        loss = model.loss
        delta = methods.split_delta(loss.delta)["pac_bayes"]
        risk = float(np.clip(error, 0, 1))
        return classical.pac_bayes_kl(classical.Terms(risk, kl, loss.n, delta, model.log_priors()))


class _PriorCurves(bases.Callback):
    def __init__(self, dashboard: Dashboard) -> None:
        super().__init__()
        self._dashboard = dashboard

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        scalars = {name: float(value) for name, value in (logs or {}).items() if not np.ndim(value)}
        self._dashboard.write_prior(scalars, epoch + 1)

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._dashboard.close()


def monitors_beside(callback: bases.Callback) -> list[BoundMonitor]:
    """Those in the same call of `fit`, which gives all its callbacks one `params` object."""
    return [monitor for monitor in _STARTED if monitor.params is callback.params]
