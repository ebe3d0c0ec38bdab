"""Inspecting and building a `tf.data.Dataset`. Only input that is a dataset loads this module."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_pacbayes.data.arrays import Batch
from keras_pacbayes.data.forms import InputForm

_BATCH_SIZE = 32

_RANDOM_OPERATIONS = (
    "RandomUniform",
    "RandomStandardNormal",
    "TruncatedNormal",
    "SampleDistortedBoundingBox",
)

# These build their elements anew, so what came before them says nothing about batches.
_OPAQUE_STAGES = ("FlatMap", "Interleave", "ParallelInterleave", "GroupByWindow", "Load")


def stage_operations(stage: tf.data.Dataset) -> set[str]:
    """The TensorFlow operations in the functions that one stage of a dataset applies."""
    graphs = [wrapper.function.graph.as_graph_def() for wrapper in stage._functions()]
    inner = [node for g in graphs for function in g.library.function for node in function.node_def]
    return {node.op for node in (*inner, *(node for graph in graphs for node in graph.node))}


def pipeline_stages(dataset: tf.data.Dataset) -> Iterator[tuple[str, tf.data.Dataset]]:
    """A `tf.data.Dataset` and those it reads from, last stage first, each with its kind."""
    yield type(dataset).__name__.strip("_").removesuffix("Dataset"), dataset
    for source in dataset._inputs():
        yield from pipeline_stages(source)


def repeats_forever(dataset: tf.data.Dataset) -> bool:
    # A filter after `repeat()` turns an infinite cardinality into an unknown one.
    for kind, stage in pipeline_stages(dataset):
        cardinality = stage.cardinality()
        if cardinality != tf.data.UNKNOWN_CARDINALITY:
            return bool(cardinality == tf.data.INFINITE_CARDINALITY)
        if kind.startswith(("Take", "Zip")):
            return False
    return False


def alters_at_random(dataset: tf.data.Dataset) -> bool:
    for kind, stage in pipeline_stages(dataset):
        if kind in ("Cache", "Snapshot"):
            return False
        if any(op.startswith(_RANDOM_OPERATIONS) for op in stage_operations(stage)):
            return True
    return False


def first_element(dataset: tf.data.Dataset) -> Any:
    """None unless it is dense, and looking at it takes nothing from later readers."""
    # A generator function may hand out one iterator, of which a look would take a batch.
    for kind, stage in pipeline_stages(dataset):
        if kind == "FlatMap" and stage.cardinality() == tf.data.UNKNOWN_CARDINALITY:
            return None
    return next(dataset.as_numpy_iterator(), None) if is_dense(dataset.element_spec) else None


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


def is_dense(specs: Any) -> bool:
    return all(spec is None or type(spec) is tf.TensorSpec for spec in keras.tree.flatten(specs))


def is_text(dataset: tf.data.Dataset) -> bool:
    return getattr(dataset.element_spec, "dtype", None) == tf.string


def elements(dataset: tf.data.Dataset) -> Iterator[Any]:
    try:
        yield from dataset.as_numpy_iterator()
    except tf.errors.InvalidArgumentError as error:
        if "batch" not in error.message.partition("\n")[0].lower():
            raise
        raise ValueError(
            "The dataset batches elements of different shapes. Pad them; or if they are "
            "batches already, as those of `split` are, use `rebatch` or `unbatch`."
        ) from error


def streaming(
    chunks: Callable[[], Iterable[Batch]],
    example: Batch,
    shapes: list[tuple[int | None, ...]],
    rows: int,
) -> tf.data.Dataset:
    """A dataset of the `rows` in `chunks`, whose parts are those of `example`, of these shapes."""

    def as_element(batch: Batch) -> Any:
        return keras.tree.lists_to_tuples(batch.x if batch.y is None else (*batch,))

    def in_small_batches(*chunk: Any) -> tf.data.Dataset:
        rows = tf.data.Dataset.from_tensor_slices(chunk if len(chunk) > 1 else chunk[0])
        return rows.batch(_BATCH_SIZE)

    first = as_element(example)
    specs = [
        tf.TensorSpec((None, *shape), tf.string if leaf.dtype.kind in "OSU" else leaf.dtype)
        for leaf, shape in zip(keras.tree.flatten(first), shapes, strict=True)
    ]
    dataset = tf.data.Dataset.from_generator(
        lambda: map(as_element, chunks()),
        output_signature=keras.tree.pack_sequence_as(first, specs),
    )
    if any(None in shape for shape in shapes):
        return dataset.flat_map(in_small_batches)
    length = -(-rows // _BATCH_SIZE)
    return dataset.rebatch(_BATCH_SIZE).apply(tf.data.experimental.assert_cardinality(length))


def is_batched(dataset: tf.data.Dataset, form: InputForm) -> bool:
    """Whether the elements are batches of rows, rather than single rows."""
    specs = keras.tree.flatten(dataset.element_spec)
    shapes = [spec.shape for spec in specs if spec.shape.rank is not None]
    if any(shape.rank == 0 for shape in shapes):
        return False
    leading = {shape[0] for shape in shapes}
    if len(leading - {None}) > 1:
        return False
    kinds = [kind for kind, _ in pipeline_stages(dataset)]
    for kind in kinds:
        if "batch" in kind.lower():
            return kind != "Unbatch"
        if kind == "GroupByWindow":
            return True
        if kind in _OPAQUE_STAGES:
            break
    # From here on, an element may also be one sequence or image with a label for each position.
    element = dataset.element_spec
    inputs = keras.tree.flatten(form.arranged(element[0] if type(element) is tuple else element))
    if len(inputs) == len(form.row_shapes):  # The model tells.
        ranks = sorted(spec.shape.rank or 0 for spec in inputs)
        # Keras takes a batch of scalars for an input of shape (1,).
        takes_scalars = (1,) in form.row_shapes and all(spec.shape[:1] != (1,) for spec in inputs)
        return ranks != sorted(map(len, form.row_shapes)) or takes_scalars
    if leading <= {None}:
        return True
    # One example is tokens with a tag each, or an image with a class for each pixel.
    x, y = shapes[0], shapes[-1]
    is_one_example = x.rank == 1 or (x.rank == 3 and y.rank > 1 and x[:2] == y[:2])
    return not is_one_example and any(kind in _OPAQUE_STAGES for kind in kinds)


def in_batches(dataset: tf.data.Dataset, size: int) -> tf.data.Dataset:
    """Rows of varying shape come one at a time, since padding them could change the outputs."""
    specs = keras.tree.flatten(dataset.element_spec)
    return dataset.batch(size if all(spec.shape.is_fully_defined() for spec in specs) else 1)
