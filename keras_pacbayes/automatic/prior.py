"""Training a prior network, and choosing its noise. Only the prior's own rows are read."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import backend, keras_private
from keras_pacbayes._backend.tensors import to_dense, to_tensors
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes._support.loaded import is_tf_dataset
from keras_pacbayes._support.streams import private_generator
from keras_pacbayes.automatic import rates
from keras_pacbayes.conversion import selection
from keras_pacbayes.data.reading.arrays import Batch, to_batch
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.data.reading.sources import Given, is_dataset
from keras_pacbayes.losses import BoundedCrossEntropy, ZeroOne
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph
from keras_pacbayes.network.feeding import with_text_as_tensors
from keras_pacbayes.network.reference import masks_of, run_with
from keras_pacbayes.network.task_feeding import preprocessed
from keras_pacbayes.weights import scales

_SHUFFLED_BATCHES = 256
_SHORTEST_EPOCH = 4096

# So low a floor leaves plain cross-entropy, which learns faster from a random start.
_FLOOR = 1e-7

# Noise raises the error with its square, so this much costs almost nothing.
_OUTPUT_NOISE = 0.02
_TRIAL_SHARE = 0.02
_TRIAL_ROWS = 64
_TRIAL_DRAWS = 4


class Training(NamedTuple):
    """Some rows, and how to pass over them. `validation` are for the callbacks."""

    rows: Given
    form: InputForm
    size: int
    epochs: int
    batch_size: int
    callbacks: rates.Callbacks
    validation: Given | None = None

    def adam(self, rate: float, **options: Any) -> keras.Optimizer:
        if rates.may_set_the_rate(self.callbacks):
            return keras.optimizers.Adam(rate, **options)
        steps = self.epochs * math.ceil(self.size / self.batch_size)
        return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps), **options)

    def in_longer_epochs(self) -> "Training":
        """Keras takes as long to start an epoch as for many small steps. This repeats few rows."""
        copies = min(_SHORTEST_EPOCH // self.size, self.epochs // 10)
        if copies < 2 or is_dataset(self.rows.x) or self.callbacks:  # Those count epochs.
            return self
        once = to_batch(self.rows.x, self.rows.y, self.form)
        rows = Given(*once.take(np.tile(np.arange(self.size), copies)))
        form = replace(self.form, classes=())  # The labels are positions now.
        size, epochs = copies * self.size, self.epochs // copies
        return self._replace(rows=rows, form=form, size=size, epochs=epochs)

    def with_decay(self) -> "Training":
        """For the optimizer from `adam`."""
        return self._replace(callbacks=rates.with_decay(self.callbacks, self.epochs))

    def run(self, model: keras.Model, verbose: bool) -> None:
        is_plain = not isinstance(model, StochasticModel)
        x, y = self._fed(self.rows, is_plain, shuffle=True)
        options = {"epochs": self.epochs, "verbose": 2 if verbose else 0, "y": y}
        options |= {"callbacks": list(self.callbacks), "shuffle": not is_tf_dataset(x)}
        options["batch_size"] = None if is_dataset(x) else self.batch_size
        if self.validation:
            inputs, labels = self._fed(self.validation, is_plain, shuffle=False)
            options["validation_data"] = inputs if is_dataset(inputs) else (inputs, labels)
        if graph.is_from_keras_hub(model, "Task"):
            # A Task's own `fit` would not shuffle, and would preprocess a second time.
            evaluate = functools.partial(keras.Model.evaluate, model)
            with keras_private.shadow([(model, "evaluate", evaluate)]):
                keras.Model.fit(model, x, **options)
        else:
            model.fit(x, **options)

    def _fed(self, rows: Given, is_plain: bool, shuffle: bool) -> tuple[Any, Any]:
        x, y, size = rows.x, None, None
        if not is_dataset(x):
            (x, y), size = with_text_as_tensors((*to_batch(x, rows.y, self.form),)), self.batch_size
        elif not isinstance(x, keras.utils.PyDataset):
            from keras_pacbayes.data.reading import pipelines  # It loads TensorFlow.

            if not pipelines.is_batched(x, self.form):
                x = pipelines.in_batches(x, self.batch_size)
            x = x.shuffle(_SHUFFLED_BATCHES) if shuffle else x
        if self.form.preprocessing and is_plain:
            return preprocessed(x, y, None, self.form, size, shuffle), None
        return x, y


def prior_loss(loss: Any) -> Any:
    """What to train a prior on, for a loss that will be certified."""
    loss = ZeroOne() if isinstance(loss, str) and loss == ZeroOne.name else loss
    return BoundedCrossEntropy(_FLOOR, loss.ignore_label) if type(loss) is ZeroOne else loss


@contextlib.contextmanager
def trainable(network: keras.Model, loss: ModelLoss, optimizer: keras.Optimizer) -> Iterator[None]:
    """Inside the block, the `fit` of `network` trains it on the smooth form of `loss`.

    It is not wrapped in another model, so that callbacks see and save the network itself.
    """
    smooth = loss.surrogate()
    # Undoes the loss's division by its largest value, which would favour any regularisers.
    floors = [getattr(part.loss, "floor", None) for part in smooth.parts()]
    scale = -math.log(_FLOOR) if _FLOOR in floors else 1.0

    def compute_loss(
        x: Nest = None,
        y: Nest = None,
        y_pred: Nest = None,
        sample_weight: Nest = None,
        training: bool = True,
    ) -> Tensor:
        values, weights = smooth.rows(y, y_pred, masks_of(y_pred), sample_weight)
        mean = ops.divide_no_nan(ops.sum(values * weights), ops.sum(weights))
        return (scale * mean + sum(network.losses)) / backend.replica_count()

    def on_dense(call: Callable[..., Nest], inputs: Nest, **options: Any) -> Nest:
        return call(to_dense(inputs), **options)

    keras.Model.compile(network, optimizer)
    with (
        keras_private.shadow([(network, "compute_loss", compute_loss)]),
        keras_private.intercept([(network, on_dense)]),
    ):
        yield


def last_layer(network: keras.Model) -> keras.Layer:
    """The last layer with a trainable matrix, or else with any trainable weight."""
    layers = [choice.layer for choice in selection.choose_weights(network, None)]
    with_matrix = [each for each in layers if any(len(w.shape) > 1 for w in each.weights)]
    return (with_matrix or layers)[-1]


def noise_share(network: keras.Model, layers: Any, rows: Batch) -> float:
    """The prior scale, as a share of each layer's weights, that moves the outputs by 2%."""
    generator = private_generator("prior scale")
    chosen = [choice.weights for choice in selection.choose_weights(network, layers)]
    inputs = to_tensors(rows.take(slice(_TRIAL_ROWS)).x)

    def outputs(share: float) -> np.ndarray:
        weights = []
        for own in filter(None, chosen):
            scale = share * scales.weight_size(own)
            weights += [(w, w.numpy() + generator.normal(0, scale, w.shape)) for w in own]
        leaves = keras.tree.flatten(run_with(network, weights, inputs).outputs)
        return np.concatenate([_on_a_linear_scale(leaf) for leaf in leaves], axis=1)

    exact = outputs(0)
    changes = [np.mean(np.square(outputs(_TRIAL_SHARE) - exact)) for _ in range(_TRIAL_DRAWS)]
    with np.errstate(all="ignore"):
        factor = _OUTPUT_NOISE * np.sqrt(exact.var(axis=0).mean() / np.mean(changes))
    return _TRIAL_SHARE * float(np.clip(np.nan_to_num(factor, nan=1), 0.01, 10))


def _on_a_linear_scale(outputs: Tensor) -> np.ndarray:
    """Confident probabilities hide any change in the logits."""
    values = np.asarray(outputs, np.float64).reshape(outputs.shape[0], -1)
    is_probability = values.min() >= 0 and values.max() <= 1
    return np.log(np.maximum(values, 1e-30)) if is_probability else values
