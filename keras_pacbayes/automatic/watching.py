"""The user's callbacks in `fit_and_certify`.

They follow one `fit`, so that their epochs and files are those of one run. After a split that is
the network's, on its training part. Without one it is the posterior's.
"""

import copy
from typing import Any

import keras

from keras_pacbayes._backend import bases
from keras_pacbayes._support.text import some
from keras_pacbayes.certificates.certificate import Certificate
from keras_pacbayes.models.fitting.settling import RATE_CALLBACKS

_MONITORING = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)


class Watchers:
    """Hands out the callbacks for each `fit`.

    Ours are known by their members: `check_early`, `for_the_prior`, `write_certificate` and
    `needs_a_posterior`.
    """

    def __init__(self, callbacks: Any) -> None:
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = callbacks.callbacks
        self.given = [] if callbacks is None else keras.tree.flatten(callbacks)
        if not all(isinstance(each, keras.callbacks.Callback) for each in self.given):
            raise ValueError(
                f"`callbacks` must be a list of Keras callbacks. Received: {callbacks!r}"
            )
        for each in self._with("check_early"):
            each.check_early()
        self._review = _Review([_monitored(c) for c in self.given if isinstance(c, _MONITORING)])
        # Copied now, before they have any state. A later fit logs only its loss.
        self._schedulers = [
            copy.copy(each)
            for each in self.given
            if type(each) in RATE_CALLBACKS and _monitored(each) in ("", "loss")
        ]

    @property
    def needs_validation(self) -> bool:
        paths = [str(getattr(each, "filepath", "")) for each in self.given]
        is_monitored = any(_monitored(each).startswith("val_") for each in self.given)
        return is_monitored or any("{val_" in path for path in paths)

    @property
    def epochs_run(self) -> int | None:
        """Those of the fit that they followed, which one of them may have stopped."""
        return self._review.epochs

    def check(self, has_split: bool, learns_all: bool) -> None:
        if not learns_all and (found := self._with("needs_a_posterior")):
            raise ValueError(
                f"`{type(found[0]).__name__}` needs a posterior that trains on the bound, as with "
                "`prior_fraction=0`. Leave it out: `fit_and_certify` returns the certificate, "
                "which has a `save` method."
            )
        if learns_all and self.needs_validation:
            raise ValueError(
                "A callback monitors a `val_` value, but without a split every row trains. Monitor "
                '"loss", or the "certificate_estimate" of a `BoundMonitor`.'
            )
        if has_split and any(isinstance(c, keras.callbacks.BackupAndRestore) for c in self.given):
            raise ValueError(
                "`BackupAndRestore` could bring back weights that trained on the rows which this "
                "split certifies. Leave it out, or train on one side of `split` yourself."
            )

    def for_the_network(self) -> list[keras.callbacks.Callback]:
        found = [c.for_the_prior() if hasattr(c, "for_the_prior") else c for c in self.given]
        return [*found, self._review] if found else []

    def for_retraining(self) -> list[keras.callbacks.Callback]:
        return self._schedulers

    def for_the_posterior(self, learns_all: bool) -> list[keras.callbacks.Callback]:
        if learns_all:
            return [*self.given, self._review] if self.given else []
        return [*self._schedulers, *self._with("for_the_prior")]

    def show(self, certificate: Certificate) -> None:
        for each in self._with("write_certificate"):
            each.write_certificate(certificate)

    def _with(self, member: str) -> list[Any]:
        return [each for each in self.given if hasattr(each, member)]


class _Review(bases.Callback):
    """Counts the epochs, and refuses where Keras would let a callback do nothing in each."""

    def __init__(self, monitored: list[str]) -> None:
        super().__init__()
        self._monitored = monitored
        self.epochs: int | None = None

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self.epochs, logged = epoch + 1, list(logs or ())
        if missing := [name for name in self._monitored if name and name not in logged]:
            raise ValueError(
                f"A callback monitors {some(missing)}, but this training logs {some(logged)}. "
                "Monitor one of those, or compile `net` with a loss and that metric."
            )


def _monitored(callback: keras.callbacks.Callback) -> str:
    """The name in the logs that it acts on, or ""."""
    if isinstance(callback, keras.callbacks.ModelCheckpoint) and not callback.save_best_only:
        return ""
    name = getattr(callback, "monitor", "")
    return name if isinstance(name, str) else ""
