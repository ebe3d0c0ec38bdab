"""What the command reads from a user's data, in whichever form they come."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_pacbayes._support.text import some


class Wanted(NamedTuple):
    """The names of arrays or columns, as the flags give them."""

    x: Sequence[str]
    y: Sequence[str]
    groups: str | None
    slices: Sequence[str]
    class_names: Sequence[str]
    needs_labels: bool

    @classmethod
    def of(
        cls, options: argparse.Namespace, slices: Sequence[str], class_names: Sequence[str]
    ) -> "Wanted":
        return cls(options.x or (), options.y or (), options.groups, slices, class_names, True)

    def without_labels(self) -> "Wanted":
        return self._replace(needs_labels=False)


class Data(NamedTuple):
    """`cautions` and `assumptions` are about how it was read, and go on the certificate."""

    x: Any = None
    y: Any = None
    groups: Any = None
    slices: Mapping[str, Any] = {}
    class_names: Sequence[str] = ()
    cautions: Sequence[str] = ()
    assumptions: Sequence[str] = ()


def unused_caution(file_name: str, held: Sequence[str], used: Sequence[str | None]) -> list[str]:
    if not (unused := [name for name in held if name not in used]):
        return []
    return [
        f"{file_name} also holds {some(unused)}, which was not used. If rows share a source that "
        "it names, the bound is void: pass it with --groups."
    ]


def one_or_all(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)
