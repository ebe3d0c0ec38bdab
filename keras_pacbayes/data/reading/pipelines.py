"""What the stages of a `tf.data.Dataset` show about its elements."""

from __future__ import annotations

import keras

from keras_pacbayes._backend import keras_private
from keras_pacbayes._support.lazy_tensorflow import tf
from keras_pacbayes.data.reading.forms import InputForm

_RANDOM_OPERATIONS = (
    "RandomUniform",
    "RandomStandardNormal",
    "TruncatedNormal",
    "SampleDistortedBoundingBox",
)

# These build their elements anew, so what came before them says nothing about batches.
_OPAQUE_STAGES = ("FlatMap", "Interleave", "ParallelInterleave", "GroupByWindow", "Load")


def repeats_forever(dataset: tf.data.Dataset) -> bool:
    # A filter after `repeat()` turns an infinite cardinality into an unknown one.
    for kind, stage in keras_private.pipeline_stages(dataset):
        cardinality = stage.cardinality()
        if cardinality != tf.data.UNKNOWN_CARDINALITY:
            return bool(cardinality == tf.data.INFINITE_CARDINALITY)
        if kind.startswith(("Take", "Zip")):
            return False
    return False


def alters_at_random(dataset: tf.data.Dataset) -> bool:
    for kind, stage in keras_private.pipeline_stages(dataset):
        if kind in ("Cache", "Snapshot"):
            return False
        if any(op.startswith(_RANDOM_OPERATIONS) for op in keras_private.stage_operations(stage)):
            return True
    return False


def may_share_an_iterator(dataset: tf.data.Dataset) -> bool:
    """A generator function may hand out one iterator, of which a look would take a batch."""
    return any(
        kind == "FlatMap" and stage.cardinality() == tf.data.UNKNOWN_CARDINALITY
        for kind, stage in keras_private.pipeline_stages(dataset)
    )


def made_dense(dataset: tf.data.Dataset) -> tf.data.Dataset:
    specs = keras.tree.flatten(dataset.element_spec)
    if not any(isinstance(spec, tf.SparseTensorSpec) for spec in specs):
        return dataset

    def dense(leaf: tf.Tensor) -> tf.Tensor:
        is_sparse = isinstance(leaf, tf.SparseTensor)
        return tf.sparse.to_dense(tf.sparse.reorder(leaf)) if is_sparse else leaf

    if isinstance(dataset.element_spec, tuple):
        return dataset.map(lambda *element: tf.nest.map_structure(dense, element))
    return dataset.map(lambda element: tf.nest.map_structure(dense, element))


def is_batched(dataset: tf.data.Dataset, form: InputForm) -> bool:
    """Whether the elements are batches of rows, rather than single rows."""
    specs = keras.tree.flatten(dataset.element_spec)
    shapes = [spec.shape for spec in specs if spec.shape.rank is not None]
    if any(shape.rank == 0 for shape in shapes):
        return False
    leading = {shape[0] for shape in shapes}
    if len(leading - {None}) > 1:
        return False
    kinds = [kind for kind, _ in keras_private.pipeline_stages(dataset)]
    for kind in kinds:
        if "batch" in kind.lower():
            return kind != "Unbatch"
        if kind == "GroupByWindow":
            return True
        if kind in _OPAQUE_STAGES:
            break
    # From here on, an element may also be one sequence or image with a label for each position.
    if (told := _told_by_the_model(dataset, form)) is not None:
        return told
    if leading <= {None}:
        return True
    is_opaque = any(kind in _OPAQUE_STAGES for kind in kinds)
    return is_opaque and not _looks_like_one_example(shapes)


def in_batches(dataset: tf.data.Dataset, size: int) -> tf.data.Dataset:
    """Rows of varying shape come one at a time, since padding them could change the outputs."""
    specs = keras.tree.flatten(dataset.element_spec)
    return dataset.batch(size if all(spec.shape.is_fully_defined() for spec in specs) else 1)


def _told_by_the_model(dataset: tf.data.Dataset, form: InputForm) -> bool | None:
    element = dataset.element_spec
    inputs = keras.tree.flatten(form.arranged(element[0] if type(element) is tuple else element))
    if len(inputs) != len(form.row_shapes):
        return None
    ranks = sorted(spec.shape.rank or 0 for spec in inputs)
    row_ranks = sorted(len(shape) for shape in form.row_shapes)
    # Keras takes a batch of scalars for an input of shape (1,).
    takes_scalars = (1,) in form.row_shapes and all(spec.shape[:1] != (1,) for spec in inputs)
    return ranks != row_ranks or takes_scalars


def _looks_like_one_example(shapes: list[tf.TensorShape]) -> bool:
    """Tokens with a tag each, or an image with a class for each pixel."""
    inputs, labels = shapes[0], shapes[-1]
    if inputs.rank == 1:
        return True
    return bool(inputs.rank == 3 and labels.rank > 1 and inputs[:2] == labels[:2])
