"""`CertifyOnEnd`."""

import inspect
from typing import Any

from keras_pacbayes._backend import bases
from keras_pacbayes._support import storage
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.models.certifying import audit, certify
from keras_pacbayes.models.options import Options

from .bound_monitor import monitors_beside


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
        self,
        x: Any,
        y: Any = None,
        path: storage.FilePath | None = "certificate.json",
        **options: Any,
    ) -> None:
        super().__init__()
        Options(**options).checked().theorem()
        if path is not None:
            storage.check_writable(path, "path")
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
        for monitor in monitors_beside(self):
            monitor.write_certificate(self.certificate)
