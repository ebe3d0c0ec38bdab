"""Reading the rows that a user says a network has seen."""

from collections.abc import Sequence
from typing import Any

from keras_pacbayes.data.census import Census, no_labels, take_census
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.reading.forms import InputForm
from keras_pacbayes.data.reading.sources import Given, is_dataset, open_source
from keras_pacbayes.data.rows import Rows
from keras_pacbayes.errors import naming


def declared_sets(data: Any, form: InputForm, argument: str) -> list[Given]:
    """One data set, or each of a list of them."""
    is_a_list_of_sets = isinstance(data, list) and bool(data) and all(map(_is_set, data))
    if not (is_a_list_of_sets or _is_set(data)):
        if form.is_language_model:
            return [Given.of(data)]
        raise ValueError(
            f"`{argument}` must be `(x, y)`, `(x, y, groups)`, a dataset, or a list of those. "
            f"Received: an object of type {type(data).__name__}"
        )
    sets = data if is_a_list_of_sets else [data]
    return [Given.of(*each) if isinstance(each, tuple) else Given(each) for each in sets]


def read_declared(data: Any, form: InputForm, argument: str) -> list[Census]:
    """Counts each of the `declared_sets`."""
    if isinstance(data, Rows):
        return [data.census]
    found = []
    for given in declared_sets(data, form, argument):
        with naming(argument):
            source = open_source(given.x, given.y, form, needs_labels=False)
            found.append(take_census(source, given.groups, no_labels))
    if len({census.groups is None for census in found}) > 1:
        raise ValueError(f"Only some sets in `{argument}` have groups. Give them to all.")
    return found


def footprint_of(sets: Sequence[Census]) -> Footprint:
    footprint = Footprint.empty()
    for census in sets:
        footprint = footprint.merged(Footprint.of(census), other_rows=True)
    return footprint


def _is_set(data: Any) -> bool:
    return is_dataset(data) or (isinstance(data, tuple) and len(data) in (2, 3))
