"""What any stochastic model adds to the `compile`, `fit` and `evaluate` of Keras."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_pacbayes._files import digest
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.backend import backend, bases, feeding, graph, keras_private, tasks
from keras_pacbayes.backend.adapters import base_of
from keras_pacbayes.backend.inputs import check_values
from keras_pacbayes.backend.reference import substituting
from keras_pacbayes.data import fingerprints
from keras_pacbayes.data.arrays import without_blanks
from keras_pacbayes.data.census import no_labels, take_census
from keras_pacbayes.data.classes import PADDING_LABEL
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.forms import InputForm
from keras_pacbayes.data.sources import Source, is_dataset, open_source
from keras_pacbayes.models import pacing
from keras_pacbayes.models.layers import DROPS_THE_KL, Stochastic
from keras_pacbayes.models.objective import ModelObjective
from keras_pacbayes.models.record import BoundState

if TYPE_CHECKING:
    from keras_pacbayes.models.stochastic_model import StochasticModel

SAMPLE_ROWS = 64

# A fit has a training set and a validation set.
_MOST_KEPT = 2

_EXTENDED = (
    *("call", "compute_loss", "test_step", "fit", "evaluate"),
    *("train_on_batch", "test_on_batch", "set_weights", "load_weights", "zero_grad"),
    "get_compile_config",
)

Method = Callable[..., Any]


class Trainer:
    """Extends the methods of one Keras model. Each of its own takes the model's original first.

    It is no base class, because a model of `kpb.layers` is of Keras's class, or the user's.
    `compile` is reached through `views`.

    Attributes:
        model: the one that the user compiles and fits.
        stochastic: the same, or for a model of `kpb.layers` a view of it.
    """

    def __init__(self, model: keras.Model, stochastic: "StochasticModel") -> None:
        self.model, self.stochastic = model, stochastic
        self._footprints: dict[str, Footprint] = {}
        for name in filter(functools.partial(hasattr, model), _EXTENDED):
            original = getattr(model, name)
            extended = functools.partial(getattr(self, name), original)
            vars(model)[name] = functools.update_wrapper(extended, original)

    @staticmethod
    def of(model: keras.Model) -> "Trainer | None":
        owner = getattr(getattr(vars(model).get("fit"), "func", None), "__self__", None)
        return owner if isinstance(owner, Trainer) else None

    def compile(
        self,
        original: Method,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        network, state = self.stochastic.network, self.stochastic.bound_state
        if isinstance(loss, ModelObjective):
            if (args[0] if args else kwargs.get("loss_weights")) is not None:
                raise ValueError(
                    "`loss_weights` has no effect on `PacBayesLoss`, which averages the outputs. "
                    "Choose among them with its `loss=`, or weight them with `sample_weight`."
                )
            loss.attach(self.stochastic)
        elif any(isinstance(part, ModelObjective) for part in keras.tree.flatten(loss)):
            raise ValueError(
                "Pass one `PacBayesLoss` as `loss`, not a list or dict: it covers all outputs and "
                "counts the KL once. Its own `loss=` argument takes one loss per output."
            )
        if network is not self.model and graph.has_own_training(base := base_of(network)):
            warnings.warn(
                f"The `train_step` and `compute_loss` of {base.name!r} are not used: its weights "
                "are the prior, and stay as they are. Train the prior with them first, move any "
                "augmentation into layers, or write a custom loop.",
                stacklevel=2,
            )
        is_named = isinstance(optimizer, str)
        optimizer, scaled = keras.optimizers.get(optimizer), keras.optimizers.LossScaleOptimizer
        rate = float(optimizer.learning_rate.numpy()) if is_named else 0.0
        # Keras would decide this from the outermost dtype policy, which may be float32.
        policies = {layer.dtype_policy.name for layer in graph.layers_in(network)}
        needs_scaling = "mixed_float16" in policies and kwargs.get("auto_scale_loss", True)
        if needs_scaling and optimizer is not None and not isinstance(optimizer, scaled):
            optimizer = scaled(optimizer)
        original(optimizer, loss, *args, **kwargs)
        self.stochastic.loss = loss
        state.prior_risk_totals.assign(np.zeros(2, np.float32))
        state.rates.assign(np.full(2, rate, np.float32))

    def call(self, original: Method, inputs: Nest, **options: Any) -> Nest:
        if substituting() and self.model is not self.stochastic:
            return original(inputs, **options)
        training, handoff = bool(options.get("training")), self.stochastic.handoff
        if training or handoff.evaluating:
            return self.stochastic.call_with_draws(inputs, training)
        handoff.draws = None
        return original(inputs, **options)

    def compute_loss(
        self,
        original: Method,
        x: Nest = None,
        y: Nest = None,
        y_pred: Nest = None,
        sample_weight: Nest = None,
        training: bool = True,
    ) -> Tensor:
        """The objective alone: a regulariser's penalty is no part of the bound."""
        stochastic, loss = self.stochastic, self.model.loss
        try:
            if not isinstance(loss, ModelObjective):
                if training and graph.layers_in(stochastic.network, Stochastic):
                    raise ValueError(DROPS_THE_KL)
                # Without a gradient for lambda and xi, Keras would warn that a loss is missing.
                unused = 0 * sum(each.value for each in stochastic.bound_state.trainable_variables)
                return original(x, y, y_pred, sample_weight, training) + unused
            if stochastic.handoff.draws is None:  # As where a user's `call` has no `training`.
                y_pred = stochastic.call_with_draws(x, training)
            if tasks.is_language_model(stochastic.network) and sample_weight is not None:
                # The logged error and the prior's risk are unweighted, and must skip padding too.
                y = ops.where(sample_weight > 0, y, PADDING_LABEL)
            return loss(y, y_pred, sample_weight)
        finally:
            stochastic.handoff.draws = None

    def test_step(self, original: Method, *args: Any) -> Any:
        with keras_private.shadow([(self.stochastic.handoff, "evaluating", True)]):
            return original(*args)

    def fit(self, original: Method, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Checks the data, and records which rows they hold."""
        call, stochastic = _bound(original, args, kwargs), self.stochastic
        given, form, record = call.arguments, stochastic.input_form(), stochastic.record
        loss = getattr(self.model, "loss", None)
        objective = loss if isinstance(loss, ModelObjective) else None
        if not objective and graph.layers_in(stochastic.network, Stochastic):
            raise ValueError(DROPS_THE_KL)
        sources = [
            _inspect(stochastic.network, form, x, y, objective) for x, y in _feed(given, form)
        ]
        footprints = [self._footprint_of(each) for each in sources if each is not None]
        is_unseen = None in sources or backend.trains_on_others_rows()
        record.facts.unseen_training = is_unseen or stochastic.has_unseen_training()
        record.facts.posterior = ""
        for footprint in footprints:
            record.used_rows = record.used_rows.merged(footprint)

        with (
            keras_private.shadow([(stochastic, "is_fitting", True)]),
            self._with_our_callbacks(given.get("callbacks"), bool(objective)) as callbacks,
        ):
            given["callbacks"] = callbacks
            history = original(*call.args, **call.kwargs)
        record.facts.posterior = stochastic.posterior_digest()
        if objective:
            objective.review(history.params, self.model.optimizer)
        return history

    def evaluate(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        with self.stochastic.bound_state.validating():
            return call_fed(self.stochastic.input_form(), original, *args, **kwargs)

    def train_on_batch(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self.stochastic.record.facts.unseen_training = True
        return self.test_on_batch(original, *args, **kwargs)

    def test_on_batch(
        self,
        original: Method,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        batch = feeding.preprocessed_batch(x, y, sample_weight, self.stochastic.input_form())
        return original(*batch, *args, **kwargs)

    def set_weights(self, original: Method, weights: Sequence[np.ndarray]) -> None:
        # Inside `fit` this restores an epoch. Elsewhere the weights may have trained on anything.
        self.stochastic.record.facts.unseen_training |= not self.stochastic.is_fitting
        original(weights)

    def load_weights(self, original: Method, *args: Any, **kwargs: Any) -> None:
        """The file says which scales there are, and so which slots the optimizer must have."""
        model, before = self.model, [*map(id, self.model.trainable_variables)]
        optimizer = getattr(model, "optimizer", None)
        try:
            with keras_private.shadow([(model, "optimizer", None)] if optimizer else []):
                original(*args, **kwargs)
        finally:  # A file that fails at a later layer may have changed an earlier one.
            if [*map(id, model.trainable_variables)] != before:
                model.train_function = model.test_function = model.predict_function = None
                keras_private.list_for_torch(model)
                if optimizer:
                    model.optimizer = type(optimizer).from_config(optimizer.get_config())
                    model.optimizer.build(model.trainable_variables)
        if optimizer:
            original(*args, **kwargs)

    def get_compile_config(self, original: Method) -> Any:
        return keras_private.with_public_optimizers(original())

    def zero_grad(self, original: Method, *args: Any, **kwargs: Any) -> None:
        """Keras lists PyTorch's parameters by their paths, and so misses any that share one."""
        original(*args, **kwargs)
        for variable in self.model.trainable_variables:
            variable.value.grad = None

    @contextlib.contextmanager
    def _with_our_callbacks(self, callbacks: Any, has_objective: bool) -> Iterator[Any]:
        if isinstance(callbacks, keras.callbacks.CallbackList):
            yield callbacks
            return
        state = self.stochastic.bound_state
        listed = [_EpochTotals(state), *sorted(keras.tree.flatten(callbacks or []), key=_rank)]
        gain = max(each.gain for each in self.stochastic.distributions)
        if not has_objective or gain <= 1:  # No layer has much to learn.
            yield listed
            return
        is_ours = state.rates.numpy().any() and not pacing.steer_the_rate(listed)
        rate = self.model.optimizer.learning_rate  # Under a schedule it is no variable.
        rate = rate if is_ours and isinstance(rate, keras.Variable) else None
        may_stop = any(isinstance(each, keras.callbacks.EarlyStopping) for each in listed)
        pace = pacing.Pace(state, rate, gain, may_stop)
        try:
            yield [pace, *listed]
        finally:
            # On JAX a step that fails leaves variables without values. Its own error must show.
            with contextlib.suppress(TypeError):
                pace.restore()

    def _footprint_of(self, source: Source) -> Footprint:
        """Arrays are known by their content, since a user may change one in place."""
        name = _content_digest(source)
        footprint = self._footprints.pop(name, None) or Footprint.of(take_census(source, no_labels))
        self._footprints = dict([*self._footprints.items(), (name, footprint)][-_MOST_KEPT:])
        return footprint


def call_fed(form: InputForm, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `evaluate` or `predict` on tables, lists or a Task's raw rows, which Keras refuses."""
    call = _bound(method, args, kwargs)
    given = call.arguments
    if not form.preprocessing:
        given["x"] = feeding.for_keras(given.get("x"), form)
    elif not keras_private.is_validating(given.get("kwargs", {})):
        feeding.preprocess_arguments(given, form)
    return method(*call.args, **call.kwargs)


class _EpochTotals(bases.Callback):
    """Starts the totals anew with each epoch."""

    def __init__(self, state: BoundState) -> None:
        super().__init__()
        self._state = state

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        _ = self.model  # On JAX this brings the variables up to date.
        self._state.reset_totals()


def _bound(method: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    """By the names of Keras's own method, which a user's may just pass on."""
    stock = getattr(keras.Model, method.__name__)
    return inspect.signature(functools.partial(stock, None)).bind(*args, **kwargs)


def _feed(given: dict[str, Any], form: InputForm) -> list[tuple[Any, Any]]:
    """Puts the inputs among `fit`'s arguments in a form that Keras takes.

    Returns the training and validation sets as the user gave them.
    """
    sets = [(given.get("x"), given.get("y"))]
    validation = given.get("validation_data")
    if form.preprocessing:
        feeding.preprocess_arguments(given, form, trains=True)
        return sets if validation is None else [*sets, feeding.parts_of(validation)[:2]]
    given["x"] = feeding.for_keras(given.get("x"), form)
    if isinstance(validation, list | tuple) and len(validation) > 1:
        sets.append((validation[0], validation[1]))
        given["validation_data"] = (feeding.for_keras(validation[0], form), *validation[1:])
    elif validation is not None:
        sets.append((validation, None))
        given["validation_data"] = feeding.for_keras(validation, form)
    return sets


def _inspect(
    network: keras.Model, form: InputForm, x: Any, y: Any, loss: ModelObjective | None
) -> Source | None:
    """Checks arrays in full and a dataset's first batch. Returns the rows of arrays only.

    A training dataset may be endless, augmented or costly to read, so it is not counted.
    """
    if is_dataset(x):
        sample = feeding.peek(x, form)
        if sample is not None and loss:
            check_labels = loss.label_check(without_blanks(sample.take(slice(SAMPLE_ROWS))))
            check_values(network, sample)
            check_labels(sample.y)
        return None
    if (y is None and not form.is_language_model) or not hasattr(x, "__len__"):
        if loss and hasattr(x, "__len__"):
            open_source(x, y)  # Raises, naming the missing labels.
        return None
    source = open_source(x, y, form)
    check = loss.label_check(without_blanks(source.trial_rows(SAMPLE_ROWS))) if loss else None
    first_row = 0
    for batch in source.pieces():
        check_values(network, batch, first_row)
        if check and batch.y is not None:
            check(batch.y)
        first_row += batch.size
    return source


def _rank(callback: Any) -> int:
    """Those that add to the logs go first, so that any other can monitor their values."""
    if getattr(callback, "runs_last", False):
        return 1
    return -1 if getattr(callback, "adds_logs", False) else 0


def _content_digest(source: Source) -> str:
    parts = []
    for x, y in source.pieces():
        parts.append(fingerprints.layout(x))
        for leaf in (leaf for leaf in keras.tree.flatten((x, y)) if leaf is not None):
            # The bytes of an array of objects are only their addresses.
            values = fingerprints.of_rows(leaf) if leaf.dtype.hasobject else leaf
            parts.append(digest([f"{leaf.dtype} {leaf.shape}", values]))
    return digest([*parts, repr(source.columns)])
