"""`BoundMonitor`, and `CertifyOnEnd`, which adds its certificate to the same dashboard."""

import contextlib
import inspect
import math
import os
import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from keras_pacbayes import _checks as checks
from keras_pacbayes._files import FilePath, check_writable
from keras_pacbayes._text import printable, wrapped
from keras_pacbayes.backend import bases
from keras_pacbayes.bounds import classical, localized
from keras_pacbayes.callbacks import dashboard
from keras_pacbayes.certificates.certificate import Certificate, require_certificate
from keras_pacbayes.certificates.training_plot import HEADLINES, RUN
from keras_pacbayes.losses import Unbounded
from keras_pacbayes.models.certifying import Options, audit, certify
from keras_pacbayes.models.fitting import Trainer
from keras_pacbayes.models.record import TOTALS
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import require_stochastic
from keras_pacbayes.training.pac_bayes_loss import PacBayesLoss

_BOUNDED_ONLY = ("estimate/equation3", "estimate/algorithm1", "terms", "parameters", "importance")

# Keras does not show a callback the others, and `CertifyOnEnd` has to find these.
_STARTED: "weakref.WeakSet[BoundMonitor]" = weakref.WeakSet()


class BoundMonitor(bases.Callback):
    """Writes the running bound and its parts to TensorBoard. All are estimates.

    At the end of each epoch, `certificate_estimate`, `equation3_estimate`, `algorithm1_estimate`,
    `error`, `kl`, `lambda` and `xi` also reach the progress bar, `History` and other callbacks.
    So does `val_error`, the error of drawn weights on the validation rows, if there are any.
    Risks are in the loss's own units. An unbounded loss has no Eq. 3, Algorithm 1, lambda or xi.
    The ELBO has `nll`, `val_nll` and `kl` in their place, and for classes the error and its bound.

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

    def __init__(self, log_dir: FilePath | None = "logs", update_freq: str | int = "epoch") -> None:
        super().__init__()
        self.log_dir = None if log_dir is None else os.fspath(log_dir)
        self._every = None if update_freq == "epoch" else checks.integer("update_freq", update_freq)
        self._files = dashboard.EventFiles(log_dir, RUN)
        self._epoch = 0
        self._written_totals = np.zeros(len(TOTALS))
        self._batches_written = 0

    def check_early(self) -> None:
        """`fit_and_certify` calls this before it trains the prior."""
        self._files.check()

    def for_the_prior(self) -> bases.Callback:
        """What stands in for it while `fit_and_certify` trains a network, which has no bound."""
        return _PriorCurves(self)

    def write_certificate(self, certificate: Certificate) -> None:
        """Shows a certificate in TensorBoard's Text view, at the last epoch that was written.

        Args:
            certificate: the result of `certify`, `fit_and_certify` or `Certificate.load`.
        """
        certificate = require_certificate(certificate)
        tag = f"certificate/{certificate.predictor}/{certificate.loss}/{certificate.method}"
        statement, _, details = str(certificate).partition("\n")
        with contextlib.closing(self._files) as files:
            files.write_text(printable(tag), f"{wrapped(statement, '')}\n{details}", self._epoch)

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        loss = self._stochastic().loss
        if not isinstance(loss, PacBayesLoss):
            raise ValueError(
                "`BoundMonitor` needs a model compiled with `loss=kpb.PacBayesLoss(model, n=...)`."
            )
        self._files.close()  # A `fit` that raised has left them open.
        self._files.write_layout(not isinstance(loss.loss, Unbounded), loss.objective)
        _STARTED.add(self)

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        state = self._stochastic().bound_state
        state.reset_totals()
        state.validation = dict.fromkeys(TOTALS, math.nan)
        self._written_totals, self._batches_written = np.zeros(len(TOTALS)), 0

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        if self._every and batch + 1 >= self._batches_written + self._every:
            model = self._stochastic()
            totals, step = model.bound_state.totals(), int(self.model.optimizer.iterations.numpy())
            scalars = self._scalars(model, totals - self._written_totals, logs)
            self._files.write(scalars, step, prefix="by_batch_")
            self._written_totals, self._batches_written = totals, batch + 1

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        model = self._stochastic()
        scalars = self._scalars(model, model.bound_state.totals(), logs)
        validation, loss = model.bound_state.validation, model.loss
        if not math.isnan(validation["rows"]):
            if loss.tallies_errors:
                scalars["risk/validation_error"] = validation["error"] * loss.unit
            if loss.objective == "elbo":
                scalars["elbo/validation_nll"] = validation["risk"]
        if self.log_dir is not None:
            self._write_epoch(scalars | self._write_layers(model, epoch + 1), epoch + 1)
        if logs is not None:
            logs.update({name: scalars[tag] for name, tag in HEADLINES.items() if tag in scalars})

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._files.close()

    def _stochastic(self) -> StochasticModel:
        # Not kept: on JAX, reading `self.model` is what brings its variables up to date.
        trainer = Trainer.of(self.model)
        return trainer.stochastic if trainer else require_stochastic(self.model, "BoundMonitor")

    def _write_layers(self, model: StochasticModel, epoch: int) -> dict[str, float]:
        """Writes their histograms, and returns their scalars."""
        scalars = {}
        for each in model.distributions:
            path = printable(each.layer_path)
            scalars[f"prior_scale_by_layer/{path}"] = each.prior_scale
            for kind, values in zip(("shift", "scale"), each.standardised(), strict=True):
                self._files.write_histogram(f"posterior_{kind}_by_layer/{path}", values, epoch)
        return scalars

    def _write_epoch(self, scalars: dict[str, float], epoch: int) -> None:
        self._epoch = epoch
        self._files.write(scalars, epoch)
        for tag, run in dashboard.CURVES.items():
            if tag in scalars:
                self._files.write({dashboard.HEADLINE: scalars[tag]}, epoch, inner_run=run)

    def _scalars(
        self, model: StochasticModel, totals: np.ndarray, logs: dict[str, Any] | None
    ) -> dict[str, float]:
        """By TensorBoard tag. Risks are means over recent batches; the KL is the current one."""
        if not totals[0] > 0:
            return {}
        loss = model.loss
        mean = dict(zip(TOTALS, totals / totals[0], strict=True))
        per_layer = [(each.layer_path, each.kl_estimate()) for each in model.distributions]
        kl = math.fsum(value for _, value in per_layer)
        scalars = {
            "estimate/certificate": _certificate_estimate(loss, mean["error"], kl),
            "risk/error": mean["error"],
            "kl/total": kl,
            **{f"kl_by_layer/{printable(path)}": value for path, value in per_layer},
        }
        if loss.objective == "elbo":
            if not loss.tallies_errors:
                del scalars["estimate/certificate"], scalars["risk/error"]
            return scalars | {"elbo/nll": float(mean["risk"]), "elbo/kl_per_row": kl / loss.n}
        lam, xi = model.bound_state.exact_lambda_and_xi(loss.grid)
        equation3 = localized.equation3(
            loss.terms(mean["risk"], kl), mean["log_partition"], lam, xi, loss.grid
        )
        scalars |= {
            "estimate/equation3": equation3.value,
            "estimate/algorithm1": mean["algorithm1"],
            "terms_of_equation3_estimate/fit": equation3.fit,
            "terms_of_equation3_estimate/confidence": equation3.confidence,
            "terms_of_equation3_estimate/denominator": equation3.denominator,
            "terms_of_equation3_estimate/log_partition": mean["log_partition"],
            "parameters/lambda": loss.lam,
            "parameters/xi": xi,
            "risk/surrogate": mean["risk"],
            "importance_weights/effective_sample_size": mean["effective_sample_size"],
        }
        if loss.objective == "chernoff":
            scalars["estimate/certificate"] = (logs or {}).get("loss", math.nan)
        if isinstance(loss.loss, Unbounded):
            scalars = {tag: v for tag, v in scalars.items() if not tag.startswith(_BOUNDED_ONLY)}
        return {
            tag: float(value) * (loss.unit if tag.startswith(("estimate/", "risk/")) else 1)
            for tag, value in scalars.items()
        }


def _certificate_estimate(loss: PacBayesLoss, error: float, kl: float) -> float:
    if not math.isfinite(error + kl):
        return math.nan
    terms = loss.terms(float(np.clip(error, 0, 1)), kl)
    share = classical.split_delta(loss.delta)["pac_bayes"]
    return classical.pac_bayes_kl(replace(terms, delta=share))


class _PriorCurves(bases.Callback):
    def __init__(self, monitor: BoundMonitor) -> None:
        super().__init__()
        self._monitor = monitor

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        numbers = {name: value for name, value in (logs or {}).items() if not np.ndim(value)}
        scalars = {f"prior_training/{printable(name)}": float(v) for name, v in numbers.items()}
        self._monitor._write_epoch(scalars, epoch + 1)

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._monitor._files.close()


class CertifyOnEnd(bases.Callback):
    """Audits the model when training begins, and certifies it when training ends.

    It runs after all other callbacks, so it certifies the weights that `EarlyStopping` restores.
    A `BoundMonitor` in the same `fit` shows the certificate in TensorBoard.

    Args:
        x: as for `certify`.
        y: as for `certify`.
        path: where to save the certificate. With None it is only kept in `certificate`.
        **options: passed to `certify`.

    Attributes:
        certificate: the result, once training has ended.

    Example:

    >>> x, y = np.ones((100, 4)), np.zeros(100)
    >>> callback = CertifyOnEnd(x, y, path="certificate.json", delta=0.01)
    """

    runs_last = True
    needs_a_posterior = True

    def __init__(
        self, x: Any, y: Any = None, path: FilePath | None = "certificate.json", **options: Any
    ) -> None:
        super().__init__()
        Options(**options).checked().theorem()
        if path is not None:
            check_writable(path, "path")
        self.certificate: Certificate | None = None
        self._x, self._y, self._path, self._options = x, y, path, options

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        self.certificate = None
        shared = inspect.signature(audit).parameters.keys() & self._options.keys()
        audit(self.model, self._x, self._y, **{name: self._options[name] for name in shared})

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self.certificate = certify(self.model, self._x, self._y, **self._options)
        is_verbose = self.params.get("verbose")
        if is_verbose:
            print(self.certificate)
        try:
            if self._path is not None:
                self.certificate.save(self._path)
        except OSError as error:
            if not is_verbose:
                print(self.certificate)
            error.add_note("The certificate is printed above, and kept in the callback.")
            raise
        # One call of `fit` gives all its callbacks the same `params` object.
        for monitor in [each for each in _STARTED if each.params is self.params]:
            monitor.write_certificate(self.certificate)
