"""What a network's outputs say about a target: for the ELBO, and as a TFP distribution."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes import _checks as checks
from keras_pacbayes._types import Tensor
from keras_pacbayes.backend import backend
from keras_pacbayes.backend.keras_private import tf
from keras_pacbayes.losses import base
from keras_pacbayes.losses.base import Output, RowValues
from keras_pacbayes.losses.regression import RawLoss, mean_columns
from keras_pacbayes.models.families import tfp_distributions

# Keeps the log density finite.
_LEAST_SCALE = 1e-6
_DEGREES_OF_FREEDOM = 4.0
_FIXED_NOISE = "a function: `lambda out: tfd.Normal(out, 0.1)`"


class Likelihood(RawLoss):
    """As a loss it is minus the log probability of an example, summed over its positions."""

    noun = "negative log likelihood"
    has_classes = False

    def __init__(self) -> None:
        super().__init__("cross_entropy" if self.has_classes else "likelihood")

    def rows(self, y: Tensor, output: Output) -> RowValues:
        losses, counted = self.losses(y, output)
        weights = base.position_weights(counted, output)
        mean, positions = base.within_rows(losses, weights), tuple(range(1, len(losses.shape)))
        if not positions:
            return mean
        count = ops.sum(ops.cast(weights > 0, "float32"), axis=positions)
        return RowValues(mean.values * count, ops.divide_no_nan(ops.sum(weights, positions), count))

    def losses(self, y: Tensor, output: Output) -> tuple[Tensor, Tensor]:
        """Those of each position, and whether it counts."""
        y = base.padded(ops.cast(y, "float32"), output.scores)
        losses = -ops.sum(self.log_prob(y, output), axis=-1)
        return losses, ops.ones_like(losses)

    def log_prob(self, y: Tensor, output: Output) -> Tensor:
        """Of each column, in Keras's operations, since TFP's own do not run on JAX."""
        raise NotImplementedError

    def distribution(self, output: Output) -> Any:
        """For an output in NumPy. A lone target has no axis of its own."""
        raise NotImplementedError


class Normal(Likelihood):
    """The means come first, and then their scales before a softplus."""

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        targets = np.shape(y)[-1] if np.ndim(y) == len(shape) else 1
        if shape[-1] not in self.widths(targets):
            raise ValueError(
                f"This likelihood needs {2 * targets} outputs, a mean and a scale for each column "
                f"of `y`, and the model has {shape[-1]}. Widen its last layer. For noise of a "
                f"known size, pass {_FIXED_NOISE}."
            )
        return base.read_columns(y, (*shape[:-1], targets))

    def widths(self, targets: int) -> list[int]:
        return [2 * targets]

    def parameters(self, output: Output) -> list[Tensor]:
        count = mean_columns(output.classes)
        if output.classes not in self.widths(count):
            raise ValueError(
                f"This likelihood needs a mean and a scale for each target, and the model has "
                f"{output.classes} outputs. For noise of a known size, pass {_FIXED_NOISE}."
            )
        return [output.scores[..., :count], _positive(output, count, 2 * count) + _LEAST_SCALE]

    def log_prob(self, y: Tensor, output: Output) -> Tensor:
        mean, scale = self.parameters(output)
        return -0.5 * ops.square((y - mean) / scale) - ops.log(scale * math.sqrt(2 * math.pi))

    def distribution(self, output: Output) -> Any:
        return tfp_distributions().Normal(*map(_without_lone_axis, self.parameters(output)))


class StudentT(Normal):
    """Of three outputs, the last sets the degrees of freedom, above 2. Otherwise they are 4."""

    def widths(self, targets: int) -> list[int]:
        return [2, 3] if targets == 1 else [2 * targets]

    def parameters(self, output: Output) -> list[Tensor]:
        mean, scale = super().parameters(output)
        if output.classes == 3:
            return [2.01 + _positive(output, 2, 3), mean, scale]
        return [output.xp.full_like(mean, _DEGREES_OF_FREEDOM), mean, scale]

    def log_prob(self, y: Tensor, output: Output) -> Tensor:
        degrees, mean, scale = self.parameters(output)
        constant = backend.log_gamma((degrees + 1) / 2) - backend.log_gamma(degrees / 2)
        spread = ops.log(scale) + 0.5 * ops.log(math.pi * degrees)
        distance = ops.log1p(ops.square((y - mean) / scale) / degrees)
        return constant - spread - (degrees + 1) / 2 * distance

    def distribution(self, output: Output) -> Any:
        return tfp_distributions().StudentT(*map(_without_lone_axis, self.parameters(output)))


class Poisson(Likelihood):
    """The outputs are the logs of the rates."""

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        y = base.read_columns(y, shape)
        if (invalid := (y < 0) | (y != np.floor(y))).any():
            raise ValueError(
                f'`y` holds {y[invalid][0]:g}, and "poisson" is for counts: 0, 1, 2 and so on. '
                'For other numbers, pass `likelihood="normal"`.'
            )
        return y

    def log_prob(self, y: Tensor, output: Output) -> Tensor:
        return y * output.scores - ops.exp(output.scores) - backend.log_gamma(y + 1)

    def distribution(self, output: Output) -> Any:
        rate = _without_lone_axis(output.scores)
        return tfp_distributions().Poisson(log_rate=rate, force_probs_to_zero_outside_support=True)


class Bernoulli(Likelihood):
    """Each output is for one label that is 0 or 1."""

    has_classes = True

    def __init__(self) -> None:
        super().__init__()
        self.needs_distribution = False

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        y = base.read_columns(y, shape)
        if (invalid := (y < 0) | (y > 1)).any():
            raise ValueError(
                f'`y` holds {y[invalid][0]:g}, and "bernoulli" is for labels that are 0 or 1. For '
                'more classes, pass `likelihood="categorical"`.'
            )
        return y

    def log_prob(self, y: Tensor, output: Output) -> Tensor:
        return -ops.binary_crossentropy(y, output.scores, output.from_logits)

    def distribution(self, output: Output) -> Any:
        form = "logits" if output.from_logits else "probs"
        return tfp_distributions().Bernoulli(**{form: _without_lone_axis(output.scores)})


class Categorical(Likelihood):
    """Each output is for one class. A lone one is for the second of two."""

    has_classes = True

    def losses(self, y: Tensor, output: Output) -> tuple[Tensor, Tensor]:
        targets, counted = base.class_targets(y, output, self.ignore_label)
        if output.classes == 1:
            return -Bernoulli().log_prob(targets[..., 1:], output)[..., 0], counted
        return ops.categorical_crossentropy(targets, output.scores, output.from_logits), counted

    def distribution(self, output: Output) -> Any:
        if output.classes == 1:
            return Bernoulli().distribution(output)
        form = "logits" if output.from_logits else "probs"
        return tfp_distributions().Categorical(**{form: output.scores})


class FromFunction(Likelihood):
    """A user's function from one output to a TFP distribution."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self._function = function

    def read_labels(self, y: np.ndarray, shape: tuple[Any, ...], soft: bool) -> np.ndarray:
        return y

    def losses(self, y: Tensor, output: Output) -> tuple[Tensor, Tensor]:
        if keras.backend.backend() != "tensorflow":
            raise ValueError(
                "Training on a function as `likelihood` needs TensorFlow, as TFP does. Set "
                f"KERAS_BACKEND=tensorflow, or name one of {', '.join(BY_NAME)}."
            )
        found = self._checked(output.scores)
        logs = found.log_prob(labels_for(found, y))
        # The axes of the output's positions are kept, so that its mask applies.
        columns = tuple(range(len(output.scores.shape) - 1, len(logs.shape)))
        losses = -tf.reduce_sum(logs, columns)
        return losses, ops.ones_like(losses)

    def distribution(self, output: Output) -> Any:
        return self._checked(tf.constant(output.scores, "float32"))

    def _checked(self, scores: Tensor) -> Any:
        found = self._function(scores)
        if not isinstance(found, tfp_distributions().Distribution) or not found.batch_shape.rank:
            raise ValueError(
                "`likelihood` must return a TFP distribution with a row for each input, such as "
                f"`tfd.Normal(outputs, 0.1)`. Received: {found!r}"
            )
        return found


BY_NAME: dict[str, type[Likelihood]] = {
    "normal": Normal,
    "student_t": StudentT,
    "poisson": Poisson,
    "bernoulli": Bernoulli,
    "categorical": Categorical,
}


def resolve(likelihood: Any) -> Likelihood:
    if callable(likelihood) and not isinstance(likelihood, type):
        return FromFunction(likelihood)
    if not isinstance(likelihood, str):
        raise ValueError(
            f"`likelihood` must be one of {', '.join(BY_NAME)}, or a function from the model's "
            f"outputs to a TFP distribution. Received: likelihood={likelihood!r}"
        )
    return BY_NAME[checks.choice("likelihood", likelihood, BY_NAME)]()


def labels_for(distribution: Any, y: Tensor) -> Tensor:
    """In its shape and dtype. Broadcasting a row against a column would pair all with all."""
    shape = distribution.batch_shape[1:].concatenate(distribution.event_shape)
    given = tf.TensorShape(y.shape[1:])
    if len({shape.num_elements(), given.num_elements()} - {None}) > 1:
        raise ValueError(
            f"`y` has rows of shape {given}, and the likelihood's have {shape}. Pass one target "
            "for each of its entries."
        )
    whole = tf.concat([distribution.batch_shape_tensor(), distribution.event_shape_tensor()], 0)
    return tf.reshape(tf.cast(y, distribution.dtype), whole)


def _positive(output: Output, start: int, end: int) -> Tensor:
    """The softplus of some columns."""
    return -output.xp.log_sigmoid(-output.scores[..., start:end])


def _without_lone_axis(values: np.ndarray) -> np.ndarray:
    return np.asarray(values[..., 0] if values.shape[-1] == 1 else values, np.float64)
