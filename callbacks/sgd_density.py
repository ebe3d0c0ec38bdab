"""`SGDDensityMonitor`, which estimates a bound for a plain model from the path of SGD."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes import _checks as checks
from keras_pacbayes import _files as files
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend, bases, graph, keras_private
from keras_pacbayes.backend.reference import run_with
from keras_pacbayes.backend.tensors import as_array, to_tensors
from keras_pacbayes.bounds import derived
from keras_pacbayes.bounds.classical import Terms
from keras_pacbayes.data.arrays import to_batch
from keras_pacbayes.data.sources import Given
from keras_pacbayes.guarantees.predictor import Effort
from keras_pacbayes.guarantees.reading import Reading, read_labelled
from keras_pacbayes.losses.regression import require_bounded
from keras_pacbayes.models.distribution import flat_values, unflattened
from keras_pacbayes.models.predictors import Fixed
from keras_pacbayes.models.stochastic_model import StochasticModel

from .dashboard import EventFiles

_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
_UNSUPPORTED = ("momentum", *_CLIPPING, "use_ema", "gradient_accumulation_steps")


class SGDDensityMonitor(bases.Callback):
    """Follows the density of a plain model's weights along SGD, and logs the bound's estimate.

    When training first begins, it adds Gaussian noise to the trainable weights, so that they start
    as a draw from a known prior. A step of size s then raises the log density by
    s Tr H + s^2 Tr H^2 / 2, with the Hessian's traces from Hutchinson's estimator. That misses the
    kinks of ReLU and all higher terms, so the result is no certificate. It does not see the sample
    or class weights given to `fit`.

    `log_density_gain`, `log_ratio_estimate` and `sgd_bound_estimate` reach the logs at each epoch.

    Args:
        x: the training inputs, as arrays.
        y: their labels.
        prior_scale: the noise's standard deviation.
        log_dir: where TensorBoard's files go. With None, only the logs are filled.
        loss: the bounded loss to estimate, as for `certify`.
        delta: the failure probability inside the formula.
        batch_size: rows for each estimate of the traces.
        every: estimate them once in this many steps.
        seed: seeds the noise and the estimator.
    """

    adds_logs = True

    def __init__(
        self,
        x: Any,
        y: Any,
        prior_scale: float,
        log_dir: files.FilePath | None = "logs",
        *,
        loss: Any = "zero_one",
        delta: float = 0.05,
        batch_size: int = 128,
        every: int = 1,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_bounded(loss)
        self._rows, self._reading = to_batch(x, y).dense(), Reading(loss, "natural")
        self._files = EventFiles(log_dir, "sgd")
        self._scale = checks.positive("prior_scale", prior_scale)
        self._delta = checks.fraction("delta", delta, 0.05)
        self._batch_size = min(checks.integer("batch_size", batch_size), self._rows.size)
        self._every = checks.integer("every", every)
        self._noise = np.random.default_rng(checks.integer("seed", seed, minimum=0))
        self._centre = np.empty(0, np.float32)
        self._steps, self._gain, self._traces = 0, 0.0, (0.0, 0.0)

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        model = self.model
        self._check_model(model)
        network = Fixed(model)
        rows, loss = read_labelled(network, Given(self._rows.x, self._rows.y), self._reading)
        self._meter = network.meter(rows, loss, Effort())
        self._curvature = backend.compiled(self._hessian_times, model.variables)
        self._files.check()
        variables, optimizer = model.trainable_weights, model.optimizer
        decay = optimizer.weight_decay or 0
        rates = [decay if keras_private.is_decayed(optimizer, v) else 0 for v in variables]
        self._decay = np.repeat(rates, [math.prod(v.shape) for v in variables])
        if not self._centre.size:
            self._centre = flat_values(variables)
            start = self._centre + self._noise.normal(0, self._scale, len(self._centre))
            for variable, value in unflattened(variables, start.astype(np.float32)):
                variable.assign(value)
            self._first_energy = self._energy()

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        model = self.model
        if self._steps % self._every == 0:
            rows = self._rows.take(self._noise.choice(self._rows.size, self._batch_size, False))
            signs = self._noise.choice([-1.0, 1.0], len(self._decay))
            arguments = (flat_values(model.trainable_weights), signs, rows.x, rows.y)
            product = as_array(self._curvature(*to_tensors(arguments)), np.float64)
            product += self._decay * signs
            self._traces = (float(signs @ product), float(np.sum(product**2)))
        rate = float(ops.convert_to_numpy(model.optimizer.learning_rate))
        self._gain += rate * self._traces[0] + rate**2 * self._traces[1] / 2
        self._steps += 1

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        meter, log_ratio = self._meter, self._gain + self._energy() - self._first_energy
        bound = math.nan
        if math.isfinite(log_ratio):
            risk = max(meter.risks(meter.predictor))
            bound = derived.single_draw(Terms(risk, log_ratio, meter.rows.n, self._delta))
        scalars = {
            "log_density_gain": float(self._gain),
            "log_ratio_estimate": float(log_ratio),
            "sgd_bound_estimate": bound * meter.loss.unit,
        }
        self._files.write(scalars, epoch + 1)
        if logs is not None:
            logs.update(scalars)

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._files.close()

    def _energy(self) -> float:
        """-log prior, up to its constant."""
        moved = flat_values(self.model.trainable_weights).astype(np.float64) - self._centre
        return float(moved @ moved) / (2 * self._scale**2)

    def _hessian_times(self, flat: Tensor, vector: Tensor, x: Nest, y: Nest) -> Tensor:
        model = self.model

        def objective(at: Tensor) -> Tensor:
            weights = unflattened(model.trainable_weights, at)
            penalty = sum(v.regularizer(value) for v, value in weights if v.regularizer)
            # Keras adds the penalty at the variables' own values, which is a constant here.
            return model.compute_loss(x, y, run_with(model, weights, x).outputs) + penalty

        return backend.gradient(lambda at: ops.sum(backend.gradient(objective, at) * vector), flat)

    def _check_model(self, model: keras.Model) -> None:
        if isinstance(model, StochasticModel):
            raise ValueError("`SGDDensityMonitor` is for plain models. Use `BoundMonitor`.")
        optimizer = model.optimizer
        layers = graph.layers_in(model)
        is_used = {
            **{name: getattr(optimizer, name, None) for name in _UNSUPPORTED},
            "weight constraints": any(v.constraint for v in model.trainable_weights),
            "steps_per_execution": model.steps_per_execution != 1,
            "several losses": keras.tree.is_nested(model.loss),
            "activity regularizers": any(layer.activity_regularizer for layer in layers),
        }
        faults = [name for name, used in is_used.items() if used]
        if type(optimizer) is not type(keras.optimizers.SGD()):  # PyTorch has a subclass.
            faults = [type(optimizer).__name__]
        if faults:
            raise ValueError(
                f"The density's recurrence is wrong with {', '.join(faults)}. Compile with one "
                "loss and plain `keras.optimizers.SGD`; weight decay and schedules are fine."
            )
        if int(optimizer.iterations.numpy()) != self._steps:
            raise ValueError(
                "The model has taken steps that this callback did not see, so its density is "
                "unknown. Use one callback from the first step on."
            )
