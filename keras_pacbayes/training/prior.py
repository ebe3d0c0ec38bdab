"""Adapting and training a prior network, and choosing its noise. Only the prior's rows are read."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pacbayes._text import first_cause, some
from keras_pacbayes._types import Nest, Tensor, is_tf_dataset
from keras_pacbayes.backend import backend, graph, keras_private
from keras_pacbayes.backend.copying import copy_without_a_file
from keras_pacbayes.backend.feeding import preprocessed, with_text_as_tensors
from keras_pacbayes.backend.inputs import input_form
from keras_pacbayes.backend.keras_private import tf
from keras_pacbayes.backend.reference import masks_of, run_with
from keras_pacbayes.backend.tensors import as_array, to_dense, to_numpy, to_tensors
from keras_pacbayes.data.arrays import Batch, to_batch
from keras_pacbayes.data.census import Census
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.data.sources import Given, Source, is_dataset, open_source
from keras_pacbayes.data.splitting import SplitRule, divide, part_of, private_generator
from keras_pacbayes.guarantees.reading import Reading
from keras_pacbayes.losses.model_loss import ModelLoss
from keras_pacbayes.models import families, selection
from keras_pacbayes.models.declarations import is_idle, is_unadapted, non_finite_weights
from keras_pacbayes.models.exported import note_export
from keras_pacbayes.models.objective import inherited_records
from keras_pacbayes.models.pacing import steer_the_rate
from keras_pacbayes.models.record import joint_record
from keras_pacbayes.models.stochastic_model import StochasticModel

Callbacks = Sequence[keras.callbacks.Callback]

_BATCH_SIZE = 1024
_SHUFFLED_BATCHES = 256
_SHORTEST_EPOCH = 4096

# So low a floor leaves plain cross-entropy, which learns faster from a random start.
FLOOR = 1e-7

# Noise raises the error with its square, so this much costs almost nothing.
_OUTPUT_NOISE = 0.02
_TRIAL_SHARE = 0.02
_TRIAL_ROWS = 64
_TRIAL_DRAWS = 4


def adapted_for(
    net: keras.Model,
    is_new: Callable[[keras.Layer], bool],
    given: Given,
    reading: Reading,
    rule_for: Callable[[Rows], SplitRule],
) -> tuple[keras.Model, Census | None]:
    """`net`, or a copy that is adapted on the rows which will train it, and their census.

    The split reads no labels, so it can be made before the network is able to run.
    """
    adapted_on = None
    if waiting := _waiting_layers(net, is_new):
        form = replace(input_form(net), classes=reading.class_names)
        if not net.built:
            spaces = graph.layers_in(net, keras.utils.FeatureSpace)
            form = replace(form, names=tuple(name for space in spaces for name in space.features))
        rows = Rows.read(given, open_source(given.x, given.y, form), reading.duplicates)
        if (rule := rule_for(rows)).prior_fraction:
            first = part_of(rows, divide(rows, rule))
            net, adapted_on = _adapted_copy(net, waiting, first.source), first.census
    # Keras runs a `Normalization` that was never adapted as the identity, in silence.
    if idle := [part.path for part in graph.layers_of(net) if is_idle(part.layer)]:
        warnings.warn(
            f"{some(idle)} is not adapted, so it leaves the inputs unscaled. That is right if the "
            "layers after it were trained so. Otherwise call its `adapt` on rows that are not in "
            "`x`, and pass those as `prior_data`.",
            stacklevel=3,
        )
    return net, adapted_on


def same_layers(layers: Any, net: keras.Model, copy: keras.Model) -> Any:
    """A user's `layers`, with those of `net` replaced by those of its copy."""
    if isinstance(layers, list | tuple | set):
        return [same_layers(each, net, copy) for each in layers]
    paths = [part.path for part in graph.layers_of(net) if part.layer is layers]
    return paths[0] if paths and copy is not net else layers


def _waiting_layers(net: keras.Model, is_new: Callable[[keras.Layer], bool]) -> list[graph.Located]:
    """Those to adapt. A scaler is left idle if a later layer was trained behind it like that."""
    parts = graph.layers_of(net)
    trained = [
        number
        for number, part in enumerate(parts)
        if keras_private.own_parameters(part.layer) and not is_new(part.layer)
    ]
    waiting = [
        part
        for number, part in enumerate(parts)
        if is_unadapted(part.layer) or (is_idle(part.layer) and number > max(trained, default=0))
    ]
    return graph.outermost(waiting)  # Each adapts the layers inside it.


def _adapted_copy(net: keras.Model, waiting: list[graph.Located], source: Source) -> keras.Model:
    """A built copy, in which each waiting layer is adapted to what reaches it from `source`."""

    def inputs(of: keras.Layer | None = None) -> Iterator[Nest]:
        for x, _ in source.prepared().batches_of(_BATCH_SIZE):
            yield x if of is None else to_numpy(_run_until(copy, [of], x)[1])

    try:
        copy, twins = copy_without_a_file(net, without=[part.layer for part in waiting])
        left = [twins[id(part.layer)] for part in waiting]
        for space in [layer for layer in left if isinstance(layer, keras.utils.FeatureSpace)]:
            space.adapt(_as_dataset(inputs))  # It takes raw columns.
            left.remove(space)
        while left:
            layer, _ = _run_until(copy, left, next(inputs()))
            layer.adapt(_as_dataset(functools.partial(inputs, layer)))
            left.remove(layer)
        copy(to_tensors(source.trial_rows(2).x))
    except Exception as error:  # Each layer and back end has its own type.
        raise ValueError(
            f"{some([part.path for part in waiting])} could not be adapted: {first_cause(error)} "
            "Check that `x` is in the form that `net` takes. Or call `adapt` yourself on rows that "
            "are not in `x`, and pass those as `prior_data`."
        ) from error
    for layer, path, _ in graph.layers_of(copy, keras.layers.Normalization):
        if non_finite_weights(layer):
            raise ValueError(
                f"NaN or infinity reaches {path!r}, so it cannot be adapted. Fill in the blanks "
                "in `x`, or in a layer before it."
            )
    if record := joint_record(inherited_records(net)):
        note_export(copy, record)  # The rows that the original's layers are known to have seen.
    return copy


def _run_until(net: keras.Model, layers: list[keras.Layer], x: Nest) -> tuple[keras.Layer, Nest]:
    """The first of `layers` to be called, and its inputs."""
    reached = []

    def stop(layer: keras.Layer, inputs: Nest) -> None:
        reached.append((layer, inputs))
        raise keras_private.Stop

    # Building a lookup would fix the size of its empty vocabulary.
    as_built = keras_private.shadow((layer, "built", True) for layer in layers)
    with keras_private.watching(layers, stop), as_built:
        # A model that is not built would first trace itself, which needs the vocabularies.
        (net if net.built else net.call)(to_tensors(x))
    if not reached:
        raise ValueError(f"The model never calls {layers[0].name!r}")
    return reached[0]


def _as_dataset(batches: Callable[[], Iterator[Nest]]) -> Any:
    def spec(leaf: np.ndarray) -> Any:
        shape = (*[None] * (leaf.ndim - 1), leaf.shape[-1] if leaf.ndim > 1 else None)
        return tf.TensorSpec(shape, tf.string if leaf.dtype.kind in "OSU" else leaf.dtype)

    signature = keras.tree.map_structure(spec, next(batches()))
    return tf.data.Dataset.from_generator(batches, output_signature=signature)


class Training(NamedTuple):
    """Some rows, and how to pass over them. `validation` are for the callbacks."""

    rows: Given
    form: InputForm
    size: int
    epochs: int
    batch_size: int
    callbacks: Callbacks
    validation: Given | None = None

    def adam(self, rate: float, **options: Any) -> keras.Optimizer:
        if steer_the_rate(self.callbacks) or self._has_users_callback():
            return keras.optimizers.Adam(rate, **options)
        steps = self.epochs * math.ceil(self.size / self.batch_size)
        return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps), **options)

    def with_decay(self) -> "Training":
        """A cosine decay by epoch in place of that of `adam`, unless a callback steers the rate."""
        if steer_the_rate(self.callbacks) or not self._has_users_callback():
            return self

        def decayed(epoch: int, rate: float) -> float:
            # As a factor, so that it keeps whatever another callback has done.
            epochs = (epoch, max(epoch - 1, 0))
            now, before = (1 + math.cos(math.pi * each / self.epochs) for each in epochs)
            return rate * now / before

        scheduler = keras.callbacks.LearningRateScheduler(decayed)
        return self._replace(callbacks=[scheduler, *self.callbacks])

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

    def _has_users_callback(self) -> bool:
        """Such a one may set the rate, which a schedule would forbid."""
        kind = keras.callbacks.LambdaCallback
        return any(graph.is_users_code(each) or isinstance(each, kind) for each in self.callbacks)

    def _fed(self, rows: Given, is_plain: bool, shuffle: bool) -> tuple[Any, Any]:
        x, y, size = rows.x, None, None
        if not is_dataset(x):
            (x, y), size = with_text_as_tensors((*to_batch(x, rows.y, self.form),)), self.batch_size
        elif is_tf_dataset(x):
            from keras_pacbayes.backend import pipelines  # It loads TensorFlow.

            if not pipelines.is_batched(x, self.form):
                x = pipelines.in_batches(x, self.batch_size)
            x = x.shuffle(_SHUFFLED_BATCHES) if shuffle else x
        if self.form.preprocessing and is_plain:
            return preprocessed(x, y, None, self.form, size, shuffle), None
        return x, y


@contextlib.contextmanager
def trainable(network: keras.Model, loss: ModelLoss, optimizer: keras.Optimizer) -> Iterator[None]:
    """Inside the block, the `fit` of `network` trains it on the smooth form of `loss`.

    It is not wrapped in another model, so that callbacks see and save the network itself.
    """
    smooth = loss.surrogate()
    # Undoes the loss's division by its largest value, which would favour any regularisers.
    floors = [getattr(part.loss, "floor", None) for part in smooth.parts()]
    scale = -math.log(FLOOR) if FLOOR in floors else 1.0

    def compute_loss(x: Nest, y: Nest, y_pred: Nest, sample_weight: Nest = None, **_: Any) -> Any:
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


def noise_share(network: keras.Model, layers: Any, rows: Batch) -> float:
    """The prior scale, as a share of each layer's weights, that moves the outputs by 2%."""
    generator = private_generator("prior scale")
    chosen = [choice.weights for choice in selection.choose_weights(network, layers)]
    inputs = to_tensors(rows.take(slice(_TRIAL_ROWS)).x)

    def outputs(share: float) -> np.ndarray:
        weights = []
        for own in filter(None, chosen):
            scale = share * families.weight_size(own)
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
    values = as_array(outputs, np.float64).reshape(outputs.shape[0], -1)
    is_probability = values.min() >= 0 and values.max() <= 1
    return np.log(np.maximum(values, 1e-30)) if is_probability else values
