"""What is asked, and how delta is shared out. Both are settled before anything is measured."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from keras_pacbayes.data.slices import Slices
from keras_pacbayes.proofs.metrics import table
from keras_pacbayes.proofs.metrics.claim import Question, Rate, Subset

# A file of so many still loads.
_MOST_BOUNDS = 4000


def metric_names(metrics: Any, required: Sequence[str], has_baseline: bool) -> list[str]:
    listed = (
        list(metrics)
        if isinstance(metrics, Iterable) and not isinstance(metrics, str)
        else [metrics]
    )
    names = list(map(table.canonical_name, [*listed, *required]))
    if has_baseline:
        names.append(table.ERROR_INCREASE)
    elif table.ERROR_INCREASE in names:
        raise ValueError(f"The metric {table.ERROR_INCREASE!r} needs a `baseline`.")
    if not names:
        raise ValueError('`metrics` is empty. Name at least one, such as "error".')
    return list(dict.fromkeys(names))


def questions(
    names: Sequence[str], classes: Sequence[int], class_count: int, slices: Slices
) -> list[Question]:
    overall = [
        Question(metric=name, classes=each)
        for name in names
        for each in _sets_of_classes(name, classes, class_count)
    ]
    subsets = [Subset(), *(Subset(name, v) for name in slices for v in sorted({*slices[name]}))]
    return [replace(each, **subset._asdict()) for subset in subsets for each in overall]


def shares_of_delta(asked: Sequence[Question], class_count: int, delta: float) -> dict[Rate, float]:
    """The whole data and each slice get equal parts, which they divide among their rates.

    So a part depends only on the values that its own slice was seen to have. The bounds of that
    slice hold given those, and the others would not.
    """
    rates = dict.fromkeys(rate for each in asked for rate in table.rates_for(each, class_count))
    if (count := max(len(rates), len(asked))) > _MOST_BOUNDS:
        raise ValueError(
            f"That makes {count:,} bounds, and the most is {_MOST_BOUNDS:,}. Ask for fewer "
            "metrics, `classes` or slices."
        )
    sizes = Counter(rate.subset.column for rate in rates)
    return {rate: delta / len(sizes) / sizes[rate.subset.column] for rate in rates}


def _sets_of_classes(name: str, classes: Sequence[int], class_count: int) -> list[list[int]]:
    metric = table.metric_named(name)
    if metric.k >= class_count:
        raise ValueError(
            f"With {class_count} classes, any model's {metric.noun} is 1. Choose a lower k."
        )
    if name == table.BALANCED_ACCURACY:
        return [list(range(class_count))]
    if not metric.per_class:
        return [[]]
    mean = [list(classes)] if len(classes) > 1 else []
    return [*mean, *([label] for label in classes)]
