"""Training a prior network, and choosing its noise. Only the prior's own rows are read."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._backend import backend, bases, keras_private
from keras_pacbayes._backend.tensors import to_dense, to_tensors
from keras_pacbayes._support.aliases import Nest, Tensor
from keras_pacbayes._support.lazy_tensorflow import is_tf_dataset
from keras_pacbayes._support.streams import private_generator
from keras_pacbayes.automatic import rates
from keras_pacbayes.conversion import selection
from keras_pacbayes.data.reading import pipelines
from keras_pacbayes.data.reading.arrays import Batch, to_batch
from keras_pacbayes.data.reading.feeding import with_text_as_tensors
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.data.reading.sources import Given, is_dataset
from keras_pacbayes.data.reading.task_feeding import preprocessed
from keras_pacbayes.losses import BoundedCrossEntropy, ZeroOne
from keras_pacbayes.losses.binding.model_loss import ModelLoss
from keras_pacbayes.models.settings import ChosenWeights
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.network import graph
from keras_pacbayes.network.reference import masks_of, run_with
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
    """Some rows, and how to pass over them."""

    rows: Given
    form: InputForm
    size: int
    epochs: int
    batch_size: int
    callbacks: rates.Callbacks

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
        x, y = self._arrays().take(np.tile(np.arange(self.size), copies))
        rows = Given(x, y)
        return self._replace(rows=rows, size=copies * self.size, epochs=self.epochs // copies)

    def run(self, model: keras.Model, verbose: bool) -> None:
        x, callbacks = self.rows.x, rates.with_decay(self.callbacks, self.epochs)
        options = {"epochs": self.epochs, "verbose": 2 if verbose else 0, "callbacks": callbacks}
        y, size = None, None
        if not is_dataset(x):
            (x, y), size = with_text_as_tensors((*self._arrays(),)), self.batch_size
        elif not isinstance(x, keras.utils.PyDataset):
            if not pipelines.is_batched(x, self.form):
                x = pipelines.in_batches(x, self.batch_size)
            x, options["shuffle"] = x.shuffle(_SHUFFLED_BATCHES), False
        if self.form.preprocessing and not isinstance(model, StochasticModel):
            # A Task's own `fit` would not shuffle, and would preprocess a second time.
            rows = preprocessed(x, y, None, self.form, size, shuffle=True)
            keras.Model.fit(model, rows, **options | {"shuffle": not is_tf_dataset(rows)})
        elif is_dataset(x):
            model.fit(x, **options)
        else:
            model.fit(x, y, batch_size=size, **options)

    def _arrays(self) -> Batch:
        return to_batch(self.rows.x, self.rows.y, self.form)


def prior_loss(loss: Any) -> Any:
    """What to train a prior on, for a loss that will be certified."""
    loss = ZeroOne() if isinstance(loss, str) and loss == ZeroOne.name else loss
    return BoundedCrossEntropy(_FLOOR, loss.ignore_label) if type(loss) is ZeroOne else loss


def trainable(network: keras.Model, loss: ModelLoss, optimizer: keras.Optimizer) -> keras.Model:
    """A compiled model whose `fit` trains `network` on the smooth form of `loss`."""
    trainer = _Trainer(network, loss.surrogate())
    trainer.compile(optimizer)
    return trainer


class _Trainer(bases.Model):
    def __init__(self, network: keras.Model, loss: ModelLoss) -> None:
        super().__init__(name="trainer", dtype="float32", autocast=False)
        self.network, self._rows = network, loss.rows
        # Undoes the loss's division by its largest value, which would favour any regularisers.
        floors = [getattr(part.loss, "floor", None) for part in loss.parts()]
        self._scale = -math.log(_FLOOR) if _FLOOR in floors else 1.0
        self.built = True

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        return self.network(to_dense(inputs), training=training)

    def compute_loss(
        self,
        x: Nest = None,
        y: Nest = None,
        y_pred: Nest = None,
        sample_weight: Nest = None,
        training: bool = True,
    ) -> Tensor:
        values, weights = self._rows(y, y_pred, masks_of(y_pred), sample_weight)
        mean = ops.divide_no_nan(ops.sum(values * weights), ops.sum(weights))
        return (self._scale * mean + sum(self.losses)) / backend.replica_count()


def last_layer(network: keras.Model) -> keras.Layer:
    """The last layer with a trainable matrix, or else with any trainable weight."""
    parts, choices = graph.layers_of(network), selection.choose_weights(network, None)

    def has_matrix(choice: ChosenWeights) -> bool:
        return any(len(weight.shape) > 1 for weight in parts[choice.number].layer.weights)

    return parts[[*choices, *filter(has_matrix, choices)][-1].number].layer


def noise_share(network: keras.Model, layers: Any, rows: Batch) -> float:
    """The prior scale, as a share of each layer's weights, that moves the outputs by 2%."""
    parts, generator = graph.layers_of(network), private_generator("prior scale")
    chosen = [
        [keras_private.own_weights(parts[number].layer)[position] for position in positions]
        for number, _, positions in selection.choose_weights(network, layers)
    ]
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
