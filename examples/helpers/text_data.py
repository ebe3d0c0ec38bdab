"""Labelled text for GPT-2: GLUE or a user's file, as prompts in batches of similar length."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from helpers.runs import load_tfds
from helpers.tables import Table, read_table

PADDING = -1
_MOST_CLASSES = 100
_NO_LABEL = {"", "-", "--", "?", "n/a", "#n/a", "n.a", "na", "nan", "null", "<na>"}
_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum|count|average|mean)(\W+\d+\W*\w*)?\W*", re.I)

# Among this many rows for each class, a class of one row is a slip.
_ROWS_PER_CLASS = 5


class Task(NamedTuple):
    """`prompt` has the text before each column, then the text that asks for one of `words`."""

    columns: Sequence[str]
    prompt: Sequence[str]
    words: Sequence[str]


class Texts(NamedTuple):
    """`cells` is shaped (rows, columns)."""

    cells: np.ndarray
    labels: np.ndarray


_PAIR = ("sentence1", "sentence2")
GLUE = {
    "sst2": Task(["sentence"], ["", "\nSentiment:"], ["negative", "positive"]),
    "mrpc": Task(_PAIR, ["", "\n", "\nSame meaning?"], ["No", "Yes"]),
    "rte": Task(_PAIR, ["", "\nQuestion:", " True or False?\nAnswer:"], ["True", "False"]),
}


def load_glue(name: str, split: str, folder: Path | None, tfds_dir: str | None) -> Texts:
    """From `folder/split.tsv`, gzipped or not, or else from tensorflow-datasets."""
    columns = GLUE[name].columns
    if folder is None:
        rows = list(load_tfds(f"glue/{name}:2.*.*", split, tfds_dir).as_numpy_iterator())
        cells = [[row[column].decode().strip() for column in columns] for row in rows]
        return Texts(np.array(cells, object), np.array([row["label"] for row in rows]))
    path = next(iter(sorted(folder.glob(f"{split}.tsv*"))), folder / f"{split}.tsv")
    return read_texts(path, columns, "label", ["0", "1"])[0]


def read_texts(
    path: Path, columns: Sequence[str], label_column: str, classes: Sequence[str] | None = None
) -> tuple[Texts, Sequence[str]]:
    """The rows, and the classes in the order of their numbers."""
    table = read_table(path, [*columns, label_column])
    labels = [
        re.sub(r"^(\d+)[.,]0+$", r"\1", cell).casefold().rstrip(".")
        for cell in table.columns[label_column]
    ]
    classes = classes or _classes_among(path, table, labels)
    numbers = {name: number for number, name in enumerate(classes)}
    for line, label in zip(table.lines, labels, strict=True):
        if label not in numbers:
            raise ValueError(
                f"{path}, line {line}: the label {label!r} is none of {list(classes)[:10]}. Label "
                "the row or remove it."
            )
    if not 2 <= len(classes) <= _MOST_CLASSES:
        raise ValueError(
            f"{path} has {len(classes)} different labels in {label_column!r}, where 2 to "
            f"{_MOST_CLASSES} are expected. Check --label-column."
        )
    cells = np.array([table.columns[column] for column in columns], object).T
    return Texts(cells, np.array([numbers[label] for label in labels])), classes


def _classes_among(path: Path, table: Table, labels: Sequence[str]) -> list[str]:
    """Neither a mark for a missing label nor a spreadsheet's closing line is a class."""
    last_row = [cells[-1] for cells in table.columns.values()]
    if any(_TOTAL.fullmatch(cell) for cell in last_row) and len(labels) > 2:
        is_class = labels.count(labels[-1]) > 1 and not labels[-1].isdigit()
        if not is_class:
            raise ValueError(f"{path}, line {table.lines[-1]}: this looks like a total. Remove it.")
    counts = Counter(label for label in labels if label not in _NO_LABEL)
    for line, label in zip(table.lines, labels, strict=True):
        if counts[label] == 1 and len(labels) >= _ROWS_PER_CLASS * len(counts):
            raise ValueError(
                f"{path}, line {line}: no other row has the label {label!r}. Correct it, or "
                "remove the line if it is a total or a note."
            )
    return sorted(counts)


def label_tokens(words: Sequence[str], tokenize: Callable[..., Any]) -> list[int]:
    tokens = [int(ids[0]) for ids in tokenize([f" {word}" for word in words])]
    if len(set(tokens)) < len(tokens):
        raise ValueError(f"Some of {list(words)} begin with the same token. Pass other --words.")
    return tokens


def prompts(cells: np.ndarray, task: Task, tokenize: Callable[..., Any], length: int) -> np.ndarray:
    """Token ids, padded with `PADDING`. The longest text is shortened, never the question."""
    glue = [list(tokenize([text])[0]) if text else [] for text in task.prompt]
    room = length - sum(map(len, glue))
    if room < len(task.columns):
        raise ValueError(f"The prompt alone fills the {length} tokens. Raise --length.")
    columns = [tokenize([f" {text}" for text in column]) for column in cells.T]
    padded = np.full((len(cells), length), PADDING, np.int32)
    for row, texts in zip(padded, zip(*columns, strict=True), strict=True):
        keep = next(k for k in range(room, 0, -1) if sum(min(len(t), k) for t in texts) <= room)
        ids = glue[0].copy()
        for text, after in zip(texts, glue[1:], strict=True):
            ids += [*text[:keep], *after]
        row[: len(ids)] = ids
    return padded


def batches(tokens: np.ndarray, labels: np.ndarray, size: int) -> tf.data.Dataset:
    """Sorted by length, and each batch cut to its longest row rounded up to 4."""
    order = np.argsort((tokens != PADDING).sum(axis=1), kind="stable")

    def trimmed(ids: tf.Tensor, y: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        mask = tf.cast(ids != PADDING, "int32")
        width = (tf.reduce_max(tf.reduce_sum(mask, axis=1)) + 3) // 4 * 4
        return {"token_ids": (ids * mask)[:, :width], "padding_mask": mask[:, :width]}, y

    rows = tf.data.Dataset.from_tensor_slices((tokens[order], labels[order]))
    return rows.batch(size).map(trimmed)
