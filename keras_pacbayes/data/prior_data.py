"""Reading the rows that a user says a network has seen."""

from typing import Any

from keras_pacbayes._typing import Nest
from keras_pacbayes.data.census import take_census
from keras_pacbayes.data.footprint import Footprint
from keras_pacbayes.data.sources import is_dataset, open_source
from keras_pacbayes.errors import CertificationError

_SAMPLE_ROWS = 4


def read_prior_data(data: Any, argument: str = "prior_data") -> tuple[Footprint, Nest]:
    """The footprint of one data set or a list of them, and a few of their inputs."""
    sets = data if isinstance(data, list) and data and all(map(_is_set, data)) else [data]
    footprint, sample = Footprint.empty(), None
    grouped = set()
    for each in sets:
        if not _is_set(each):
            raise ValueError(
                f"`{argument}` must be `(x, y)`, `(x, y, groups)`, a dataset, or a list of those. "
                f"Received: an object of type {type(each).__name__}"
            )
        x, y, groups = (*each, None)[:3] if isinstance(each, tuple) else (each, None, None)
        grouped.add(groups is not None)
        try:
            source = open_source(x, y, needs_labels=False)
            census = take_census(source, groups, read_labels=lambda _: None, finite=False)
        except ValueError as error:
            kind = CertificationError if isinstance(error, CertificationError) else ValueError
            raise kind(f"In `{argument}`: {error}") from error
        footprint = footprint.merged(Footprint.of(census), other_rows=True)
        sample = source.first_rows(_SAMPLE_ROWS).x
    if len(grouped) > 1:
        raise ValueError(f"Only some sets in `{argument}` have groups. Give them to all.")
    return footprint, sample


def _is_set(data: Any) -> bool:
    return is_dataset(data) or (isinstance(data, tuple) and len(data) in (2, 3))
