"""What a model takes, which settles how tables, lists, datasets and raw texts are read."""

import abc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_pacbayes._text import some
from keras_pacbayes._types import Nest, Tensor
from keras_pacbayes.data import nests
from keras_pacbayes.data.classes import PADDING_LABEL

RowShape = tuple[int | None, ...]

# A longer list holds rows.
_MOST_INPUTS = 64


class Preprocessing(abc.ABC):
    """What readers need to know of a Task's preprocessor.

    Args:
        function: the Task's `preprocess_samples`, or None if it has no preprocessor.
        names: those of the network's inputs.
        padding_id: for a causal language model, the token that it pads with.
    """

    def __init__(
        self, function: Callable[..., Any] | None, names: tuple[str, ...], padding_id: int | None
    ) -> None:
        self._function, self._names, self._padding_id = function, names, padding_id

    @property
    def is_language_model(self) -> bool:
        return self._padding_id is not None

    @property
    def has_preprocessor(self) -> bool:
        return self._function is not None

    def runs_on(self, x: Nest) -> bool:
        """Whether there is a preprocessor that `x` has not been through. Only tokens show that."""
        is_tokens = isinstance(x, dict) and len(self._names) > 1 and set(self._names) <= set(x)
        return self.has_preprocessor and not is_tokens

    def __call__(self, x: Nest, y: Nest) -> tuple[Nest, Nest]:
        """On arrays. A language model's padding gets `PADDING_LABEL`."""
        if not self.is_language_model:
            return self.on_batch(x)[0], y
        if (sequence := labelled_sequence(x)) and np.array_equal(sequence[0], y):
            raise ValueError(
                "`y` holds the input tokens themselves, and keras-hub does not shift them. Give "
                "each position its next token, or pass the texts."
            )
        x, y, weights = self.on_batch(x, y)
        return x, y if y is None else with_padding_marked(y, weights)

    @abc.abstractmethod
    def on_batch(self, x: Nest, y: Nest = None, weights: Nest = None) -> tuple[Nest, Nest, Nest]:
        """`in_graph`, on arrays."""

    @abc.abstractmethod
    def in_graph(self, x: Nest, y: Nest = None, weights: Nest = None) -> tuple[Nest, Nest, Nest]:
        """A batch of TensorFlow tensors, as Keras trains on it. Padding has a weight of 0."""


def labelled_sequence(x: Nest) -> tuple[Tensor, Tensor] | None:
    """The tokens that a language model continues, and their mask."""
    for prefix in ("", "decoder_"):
        if isinstance(x, dict) and {f"{prefix}token_ids", f"{prefix}padding_mask"} <= set(x):
            return x[f"{prefix}token_ids"], x[f"{prefix}padding_mask"]
    return None


def with_padding_marked(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if np.shape(weights) != np.shape(y) or not np.isin(weights, (0, 1)).all():
        raise ValueError(
            "A bound is on the unweighted loss, so a language model's weights may only mask "
            "tokens. Give each label a weight of 0 or 1."
        )
    return np.where(weights, np.asarray(y, np.int64), PADDING_LABEL)


@dataclass(frozen=True)
class InputForm:
    """Its fields are empty where nothing is known, as in `split`.

    Attributes:
        names: those of the inputs, if they can be fed by name.
        row_shapes: each input's shape without the batch axis.
        tokenizer: gives rows that hold text as the network takes them.
        preprocessing: what a keras-hub Task does to rows before its network meets them.
        classes: the names that labels may have in place of the class numbers.
        takes_doubles: whether it computes in float64, which `predict` passes on from a dataset.
    """

    names: tuple[str, ...] = ()
    row_shapes: tuple[RowShape, ...] = ()
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] = ()
    takes_doubles: bool = False
    tokenizer: Callable[[Any], Any] | None = None

    @property
    def is_language_model(self) -> bool:
        """Whether texts need no labels, and a dataset's weights mask the padding."""
        return self.preprocessing is not None and self.preprocessing.is_language_model

    @property
    def takes_tensors(self) -> bool:
        """Whether each input must be all numbers or all text. A user's function takes anything."""
        return bool(self.row_shapes or self.preprocessing)

    def spare_columns(self, x: Any) -> dict[Any, Any]:
        """Those that `arranged` drops."""
        if not self._picks_from(x):
            return {}
        return {name: x[name] for name in x if name not in self.names}

    def _picks_from(self, x: Any) -> bool:
        is_by_name = is_table(x) or isinstance(x, dict)
        return is_by_name and bool(self.names) and set(self.names) <= set(x.keys())

    def arranged(self, x: Any) -> Any:
        """Gives a table's columns to the inputs of the same name, or text columns to a dict.

        Entries that the model does not take are dropped: a row number among them would make every
        copy of a row look new.
        """
        if self._picks_from(x):
            return {name: x[name] for name in self.names}
        if not is_table(x) or (self.preprocessing and self.preprocessing.runs_on(x)):
            return x
        if len(self.names) > 1:
            missing = [name for name in self.names if name not in x.columns]
            raise ValueError(
                f"The model has the inputs {some(missing)}, and the table has no columns of those "
                "names. Rename the columns, or pass a dict with an entry for each input."
            )
        text = [str(name) for name, column in x.items() if _holds_text(column)]
        if not 0 < len(text) < len(x.columns):
            return x
        if len(self.row_shapes) == 1:
            raise ValueError(
                f"The model takes one array, and the table has text in {some(text)} beside "
                "numbers. Encode the text as numbers, or give the model a dict of inputs that are "
                "named after the columns."
            )
        return dict(x.items())


UNKNOWN_FORM = InputForm()


def is_table(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def column_names(x: Any) -> tuple[str, ...]:
    """Of the tables in `x`, whose columns a model tells apart by position alone."""
    if is_table(x):
        return tuple(map(str, x.columns))
    parts = nests.flatten(x) if isinstance(x, dict | tuple) else x
    if not isinstance(parts, list):
        return ()
    return tuple(name for part in parts if is_table(part) for name in column_names(part))


def column_problem(found: tuple[str, ...], expected: tuple[str, ...], whose: str) -> str | None:
    """Tables that share no name at all, such as a named and an unnamed one, cannot be compared."""
    if found == expected or set(found).isdisjoint(expected):
        return None
    pairs = zip((*found, "missing"), (*expected, "missing"), strict=False)
    number, (here, there) = next((i, p) for i, p in enumerate(pairs, 1) if p[0] != p[1])
    return (
        f"Column {number} of `x` is {here!r}, but it was {there!r} in {whose}. The model reads "
        "columns by position. Give them the same names and order, as with `x[earlier.columns]`."
    )


def check_indexes(arguments: dict[str, Any]) -> None:
    """Refuses pandas objects, among `arguments` or their entries, that label their rows unalike.

    An index of 0, 1, 2 and so on is what `reset_index` or an array leaves. It disagrees only with
    the same numbers in another order.
    """
    found = [each for name, data in arguments.items() for each in _indexes(name, data)]
    if len(found) < 2:
        return
    first_name, first = next((each for each in found if not _is_reset(each[1])), found[0])
    for name, index in found:
        differs = len(index) == len(first) and not first.equals(index)  # Rows are counted later.
        if differs and (not _is_reset(index) or {*index} == {*first}):
            raise ValueError(
                f"The pandas indexes of `{first_name}` and `{name}` differ, and rows are matched "
                "by position. If the indexes say which rows belong together, put them in one "
                "order, as `y.loc[x.index]` does. If the positions do, reset both indexes."
            )


def _holds_text(column: Any) -> bool:
    values = np.asarray(column)
    return values.dtype.kind in "OSU" and any(isinstance(value, str | bytes) for value in values)


def _indexes(name: str, data: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(data, "iloc"):
        yield name, data.index
    elif isinstance(data, dict):
        for key, part in data.items():
            yield from _indexes(f"{name}[{key!r}]", part)
    elif isinstance(data, list | tuple) and len(data) <= _MOST_INPUTS:
        for number, part in enumerate(data):
            yield from _indexes(f"{name}[{number}]", part)


def _is_reset(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))
