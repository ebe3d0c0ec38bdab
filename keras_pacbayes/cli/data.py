"""What the command reads from a user's model and data in any form, and the limit of --max-gb."""

import argparse
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keras_pacbayes._text import some
from keras_pacbayes.data.classes import class_numbers
from keras_pacbayes.data.columns import named_as_ids, refuse_repeating_ids
from keras_pacbayes.data.forms import InputForm

ID_REMEDY = "Pass --groups {name!r}, or --ignore {name!r} if such rows are independent."

_BYTES_PER_GB = 2**30


class Opened(NamedTuple):
    """A model, and all that the command asks of it.

    `takes_text`: by the name of each input. Empty if the model does not say.
    `takes_a_dict`: whether arrays are given by name, and not in order.
    `takes_bytes`: whether an image's pixels are fed in uint8.
    """

    model: Any
    form: InputForm
    takes_text: Mapping[str, bool] = {}
    takes_a_dict: bool = False
    takes_bytes: bool = False
    is_stochastic: bool = False


class Wanted(NamedTuple):
    """The names of arrays or columns, as the flags give them.

    `is_certified`: whether a bound is about to be issued on these rows.
    `as_positions`: whether labels become positions in `class_names`, as `certify` needs them.
    """

    x: Sequence[str]
    y: Sequence[str]
    groups: str | None
    ignored: Sequence[str]
    slices: Sequence[str]
    class_names: Sequence[str]
    most_gb: float
    is_certified: bool
    needs_labels: bool = True
    takes_labels: bool = True
    as_positions: bool = False

    @classmethod
    def of(
        cls, options: argparse.Namespace, slices: Sequence[str], class_names: Sequence[str]
    ) -> "Wanted":
        named = (options.x or (), options.y or (), options.groups, options.ignore or ())
        slices = list(dict.fromkeys(slices))
        return cls(*named, slices, class_names, options.max_gb, options.command == "certify")

    def handed_over(self, labels: Any) -> Any:
        return class_numbers(labels, self.class_names) if self.as_positions else labels

    def without_labels(self) -> "Wanted":
        return self._replace(needs_labels=False, takes_labels=False)


class Data(NamedTuple):
    """`cautions` and `assumptions` are about how it was read, and go on the certificate.

    `place` says where in a table's file the row of some position is.
    """

    x: Any = None
    y: Any = None
    groups: Any = None
    slices: Mapping[str, Any] = {}
    class_names: Sequence[str] = ()
    cautions: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    place: Callable[[int], str] | None = None
    spare: Mapping[str, Any] = {}

    def with_spare(
        self, spare: Mapping[str, Any], slices: Collection[str], ignored: Sequence[str], check: bool
    ) -> "Data":
        """`spare` are the columns that are no input, label or group. `check` refuses an id."""
        if not check:
            return self._replace(spare=spare)
        unused = {name: cells for name, cells in spare.items() if name not in slices}
        refuse_repeating_ids(unused | named_as_ids(spare), self.groups, ID_REMEDY)
        independent = f"Rows that share a value of {some(ignored)} are independent"
        assumptions = [f"{independent}, as --ignore declared."] if ignored else []
        return self._replace(spare=spare, assumptions=assumptions)


def one_or_all(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def check_size(path: Path, size: int, most_gb: float) -> None:
    if size > most_gb * _BYTES_PER_GB:
        raise ValueError(
            f"{path} takes {size / _BYTES_PER_GB:.3g} GB or more once unpacked, over the limit of "
            f"{most_gb:g}. If that is expected, raise --max-gb."
        )


def check_archive(path: Path, most_gb: float) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(entry.file_size for entry in archive.infolist()), most_gb)
    except zipfile.BadZipFile:
        raise ValueError(
            f"{path} is cut short, or is not a {path.suffix} file. Save it again."
        ) from None
