"""Whether a network, as it will be deployed, gives each row an output of that row alone."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_pacbayes._text import first_cause, some
from keras_pacbayes._types import Nest
from keras_pacbayes.backend import backend, graph, keras_private, tasks
from keras_pacbayes.backend.adapters import Adapted, base_of, merged_into_base
from keras_pacbayes.backend.copying import copy_of_layer
from keras_pacbayes.backend.feeding import with_text_as_tensors
from keras_pacbayes.backend.inputs import takes_other_lengths
from keras_pacbayes.backend.outputs import made_up_inputs, rounding_tolerance
from keras_pacbayes.backend.reference import Assignments, Result, Usage, run_with
from keras_pacbayes.backend.tasks import GraphPreprocessing
from keras_pacbayes.backend.tensors import as_array, to_numpy, to_tensors
from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.fingerprints import PaddedRow, padded_rows
from keras_pacbayes.data.rows import TRIAL_ROWS, Rows
from keras_pacbayes.data.sources import Source
from keras_pacbayes.errors import CertificationError
from keras_pacbayes.guarantees.issuing import is_preprocessed
from keras_pacbayes.guarantees.predictor import Review
from keras_pacbayes.guarantees.probing import Activations, BatchProbe, differ
from keras_pacbayes.losses.model_loss import ModelLoss
from keras_pacbayes.models.digests import digest_for, preprocessor_digest
from keras_pacbayes.models.history import network_of, record_of
from keras_pacbayes.models.layers import Stochastic, wrapper_problems
from keras_pacbayes.models.plain import inside_of, plain_network
from keras_pacbayes.models.stochastic_model import StochasticModel
from keras_pacbayes.models.views import is_view

_ROWS_TRIED = 3

# Rounding may follow the batch's shape. This is a share of the largest value.
_TOLERANCE = 1e-4

_PREDICTING = (
    *("predict", "predict_step", "predict_on_batch", "make_predict_function"),
    "preprocess_samples",
)
_STOCK = ("keras.src.", "keras_hub.src.utils.pipeline_model", "keras_hub.src.models.task")

_OWN_PREDICT = (
    "A bound is measured on what the model returns when it is called. Move any preprocessing or "
    "decision from `predict` and `predict_step` into `call`."
)
_CHECKS = (
    "The rows are one finite set, the same on every pass, with valid labels and no blanks that the "
    "model leaves unfilled.",
    "On rows from across the data, no output depended on batch mates, earlier rows or unseeded "
    "noise, and none differed from that of `predict`.",
)


def review(
    model: keras.Model,
    draw: Assignments,
    rows: Rows | None,
    loss: ModelLoss | None,
    usage_on: Callable[[Nest], Usage],
) -> Review:
    """What shows when the model runs on some of the rows, or else on made-up inputs."""
    network = network_of(model)
    if rows is None:
        x = made_up_inputs(network)
        return Review([] if x is None else _behaviour_problems(network, draw, x, usage_on(x)))
    usage, padding = usage_on(rows.probe.x), Review()
    block, _ = next(rows.blocks(usage.independent_batch_size()))
    problems = _behaviour_problems(network, draw, rows.probe.x, usage, block.x)
    problems += _preprocessor_problems(network, rows)
    # Only a function of the row alone can be compared between two runs.
    if not (problems or usage.written):
        padding = _review_padding(network, draw, rows, loss)
        problems += [*padding.problems, *_deployment_problems(model, draw, rows)]
    provisos, preprocessing = [*padding.provisos], rows.source.form.preprocessing
    if (record := record_of(model)) and record.facts.adapted_elsewhere:
        names = some(list(dict.fromkeys(record.facts.adapted_elsewhere)), 3)
        provisos.insert(0, f"{names} was adapted on none of these rows (declared, not checked)")
    if preprocessing is not None and not is_preprocessed(rows):
        # Tokens that the user made may not be those that the Task's own preprocessor would.
        also = ", labelled and masked" if preprocessing.is_language_model else ""
        provisos.append(f"new rows are tokenized{also} exactly as these were")
    return Review(problems, provisos, _CHECKS)


def reject_attack(source: Source) -> None:
    preprocessing = source.form.preprocessing
    if preprocessing and preprocessing.runs_on(source.first_rows(1).x):
        raise CertificationError(
            "An attack moves the network's inputs, and so would not be one on the rows that the "
            "Task's preprocessor takes. Make the Task with `preprocessor=None`, and attack the "
            "preprocessed rows."
        )


def _behaviour_problems(
    network: keras.Model, weights: Assignments, inputs: Nest, usage: Usage, block: Nest = None
) -> list[str]:
    """`block` is a batch as it will be measured."""
    seeds = set(map(id, graph.seed_states(network)))
    paths = {
        id(weight): f"{part.path}/{weight.name}"
        for part, own in graph.weights_of(network)
        for weight in own
    }
    problems = [*network.merging_problems(usage.shared)] if isinstance(network, Adapted) else []
    if state := [paths[id(v)] for v in usage.written if id(v) in paths]:
        problems.append(
            f"Each prediction changes {some(state)}, so it depends on earlier rows. Remove "
            "`stateful=True`, and any fixed `training=True` on a normalisation layer."
        )
    if usage.foreign:
        problems.append(
            f"The network reads {some(usage.foreign)}, which is none of its own weights, and so "
            "can change unnoticed. Use that layer in the model itself, not inside a Lambda."
        )
    probe = BatchProbe(
        network.name, functools.partial(_run, network, weights), inputs, rounding_tolerance(network)
    )
    is_global = any(id(v) not in paths and id(v) not in seeds for v in usage.written)
    if (where := probe.randomness()) or is_global:
        problems.append(
            f"Layer {where or network.name!r} is random in inference mode, from a source that "
            "cannot be given fresh noise. Give the layer its own `keras.random.SeedGenerator`, and "
            "pass that as `seed=`."
        )
        return problems
    is_random = any(id(v) in seeds for v in usage.written)
    where = probe.batch_dependence(is_random)
    # Keras's own layers give continuous outputs, on which a few rows show any dependence.
    if not (where or is_random or block is None) and graph.has_users_code(network):
        where = network.name if probe.differs_alone(block) else None
    if where:
        problems.append(
            f"The output of layer {where!r} for one example depends on the rest of its batch, or "
            "on its place there, so examples are not scored independently. Remove batch statistics "
            "and fixed integer seeds from inference, or use GroupNormalization."
        )
    return problems


def _run(
    network: keras.Model, weights: Assignments, batch: Nest
) -> tuple[Sequence[np.ndarray], Activations]:
    inside: Activations = []

    def noting(path: str, call: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
        outputs = call(*args, **kwargs)
        first = keras.tree.flatten([outputs, None])[0]
        if backend.is_concrete(first) and len(first.shape) and first.shape[0]:
            # A slice of each row is enough to name a layer, and keeps memory small.
            flat = as_array(first).reshape(first.shape[0], -1)
            inside.append((path, flat[:, :: max(1, flat.shape[1] // 512)].copy()))
        return outputs

    layers = graph.layers_of(network)
    with keras_private.intercept((p.layer, functools.partial(noting, p.path)) for p in layers):
        outputs = run_with(network, weights, to_tensors(batch)).outputs
    return to_numpy(keras.tree.flatten(outputs)), inside


def _review_padding(
    network: keras.Model, weights: Assignments, rows: Rows, loss: ModelLoss | None
) -> Review:
    """Rows of one length are certified as they are. Padding by batch ties a row to its mates."""
    first = rows.probe.take([0]).x
    has_images = any(leaf.ndim > 3 for leaf in keras.tree.flatten(first))
    if rows.census.one_shape and has_images:
        return Review()
    padded = sorted(padded_rows(rows.probes), key=lambda row: -row.length / row.width)
    # A declared shape may not be enforced. Trying another comes last, as TensorFlow logs a failure.
    if not padded or (rows.census.one_shape and not takes_other_lengths(network, first, axis=1)):
        return Review()
    widest = max(row.width for row in padded)
    parts = loss.parts() if loss else []
    scored = {part.position for part in parts if part.loss.ignore_label is None}
    effects = (_effect(network, weights, row, widest, scored) for row in padded[:_ROWS_TRIED])
    if not (effect := next(filter(None, effects), None)):
        return Review()
    if rows.census.one_shape:
        return Review(provisos=(f"new rows are padded alike, to length {widest}",))
    if not rows.source.has_batch_mates:
        return Review(provisos=("new rows are padded by the same rule",))
    problem = (
        f"The batches are padded to different lengths, and {effect}. So a row's result depends on "
        "its batch mates, and the length can give away its label. Mask the padding, as with "
        "`Embedding(..., mask_zero=True)`, or pad all rows to one fixed length, here and in use."
    )
    return Review(problems=(problem,))


def _effect(
    network: keras.Model, weights: Assignments, row: PaddedRow, widest: int, scored: set[int]
) -> str | None:
    """`scored` are the outputs of which the loss counts every position that is not masked."""

    def run(inputs: Nest) -> Result:
        return Result(*to_numpy((*run_with(network, weights, to_tensors(inputs)),)))

    given, allowed = run(row.x), rounding_tolerance(network)
    for length in {0, row.length // 2, row.length + widest - row.width} - {row.length}:
        other = None
        with contextlib.suppress(Exception):  # The network may not take rows of that length.
            other = run(row.with_padding(length))
        if other is None:
            continue
        pairs = zip(*map(keras.tree.flatten, (given.outputs, other.outputs)), strict=True)
        for position, (first, second) in enumerate(pairs):
            by_position = first.shape != second.shape
            if by_position and position not in given.masks and position in scored:
                return "the padded positions are scored"
            if differ(*_real_positions(first, second, row), allowed):
                return "the padding changes the model's output"
    return None


def _real_positions(
    first: np.ndarray, second: np.ndarray, row: PaddedRow
) -> tuple[np.ndarray, np.ndarray]:
    """Of outputs with a value for each position, those that are not the padding's."""
    index = []
    for lengths in zip(first.shape, second.shape, strict=True):
        real = max(lengths[0] * (row.width - row.length) // row.width, 1)
        real = min(real, *lengths) if lengths[0] != lengths[1] else lengths[0]
        index.append(slice(real) if row.at_end else slice(-real, None))
    return first[tuple(index)], second[tuple(index)]


def _preprocessor_problems(network: keras.Model, rows: Rows) -> list[str]:
    if not is_preprocessed(rows):
        return []
    raw = rows.census.probes[0].take(slice(TRIAL_ROWS))
    together = rows.source.prepare(raw)
    if _batches_differ(together, rows.source.prepare(raw)):
        return [
            "The Task's preprocessor is random, in `predict` too. Move the augmentation into the "
            "training data, and keep only its fixed steps."
        ]
    alone = (rows.source.prepare(raw.take([row])) for row in range(raw.size))
    if any(_batches_differ(together.take([row]), each) for row, each in enumerate(alone)):
        return [
            "What the Task's preprocessor makes of a row depends on the rest of its batch, so "
            "examples are not scored independently. Give it a fixed length and fixed statistics."
        ]
    if _changes_when_saved(network, rows):
        return [
            "The Task's preprocessor computes something else once it is saved or exported. A "
            "setting was assigned after it was built, or is missing from its `get_config`. Make a "
            "new preprocessor, and give all settings to its constructor."
        ]
    return []


def _changes_when_saved(network: keras.Model, rows: Rows) -> bool:
    if (copy := copy_of_layer(tasks.preprocessor_of(network))) is None:
        return False  # Then `export` refuses, and only the Task itself can be run.
    if digest_for(copy, network) != preprocessor_digest(network):
        return True
    copied = GraphPreprocessing(functools.partial(tasks.run_preprocessor, copy), (), None)
    return _batches_differ(rows.probes[0], Batch(*copied(rows.census.probes[0].x, None)))


def _batches_differ(first: Batch, second: Batch) -> bool:
    def differ(a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape != b.shape or a.dtype.kind != "f":
            return not np.array_equal(a, b)
        allowed = _TOLERANCE * np.nan_to_num(np.abs(a)).max(initial=0)
        return not np.allclose(a, b, rtol=0, atol=allowed, equal_nan=True)

    return any(map(differ, keras.tree.flatten(first.x), keras.tree.flatten(second.x)))


def _deployment_problems(model: keras.Model, draw: Assignments, rows: Rows) -> list[str]:
    """The layers and `predict` of Keras and keras-hub need no trial: the tests hold them to it."""
    network, inputs = base_of(network_of(model)), rows.probe.x
    inside = inside_of(network)
    if inside is not None and run_with(inside, [], to_tensors(inputs)).masks:
        return [
            f"{network.name!r} clips or floors its outputs, which drops their mask, so padding "
            "would be scored. Pass the network inside it, with the loss that clips or floors."
        ]
    if is_view(model) and (problems := wrapper_problems(network, inputs)):
        return problems
    measured, deployed = network, network
    weights: Assignments = ()
    if isinstance(model, StochasticModel):
        if not (graph.has_users_code(network) or _has_own_predict(network)):
            return []
        try:
            merged = merged_into_base(model.network, draw)
            (measured, weights), deployed = merged, plain_network(*merged)
        except ValueError:  # Then `export` refuses too, and only the model itself can be run.
            if not _has_own_predict(network):
                return []
    elif not (_has_own_predict(network) or graph.layers_in(network, Stochastic)):
        return []

    expected = run_with(measured, weights, to_tensors(inputs)).outputs
    with keras.StatelessScope():
        called = deployed(to_tensors(inputs), training=False)
    if not _outputs_differ(expected, called, network):
        return _predict_problems(deployed, rows, expected)
    if deployed is network:
        return [
            f"{network.name!r} has trained layers from `kpb.layers`, and would be measured at "
            "their prior. Pass it through `make_stochastic`, or bound a plain model."
        ]
    return [
        f"The copy of {network.name!r} that `export` makes gives other outputs on these rows than "
        "the network itself. Give each custom layer a complete `get_config`."
    ]


def _predict_problems(network: keras.Model, rows: Rows, expected: Nest) -> list[str]:
    if not _has_own_predict(network):
        return []
    inputs = rows.census.probes[0].take(slice(TRIAL_ROWS)).x
    if graph.is_from_keras_hub(network, "Task"):  # It would read a list of two columns as two rows.
        inputs = keras.tree.lists_to_tuples(inputs)
    try:
        found = network.predict(with_text_as_tensors(inputs), verbose=0)
    except Exception as error:  # The user's code can fail in any way.
        cause = first_cause(error)
        return [f"The `predict` of {network.name!r} fails on these rows: {cause} {_OWN_PREDICT}"]
    if _outputs_differ(expected, found, network):
        return [f"The `predict` of {network.name!r} differs from its `call`. {_OWN_PREDICT}"]
    return []


def _outputs_differ(expected: Nest, found: Nest, network: keras.Model) -> bool:
    first, second = ([as_array(a) for a in keras.tree.flatten(each)] for each in (expected, found))
    allowed = rounding_tolerance(network)
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any(differ(a, b, allowed) for a, b in pairs)


def _has_own_predict(network: keras.Model) -> bool:
    methods = (getattr(type(network), name, None) for name in _PREDICTING)
    is_replaced = any(name in vars(network) for name in _PREDICTING)
    # `functools.wraps` copies a function's module, but not its globals.
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods if method)
    return is_replaced or any(not home.startswith(_STOCK) for home in homes)
