"""Versioned JSON files, which may come from untrusted hands."""

import json
import os
import typing
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from keras_pacbayes._support.storage import FilePath, document_kind, write_atomically
from keras_pacbayes._support.text import printable

Stored = TypeVar("Stored")

Finite = Annotated[float, msgspec.Meta(gt=-1e300, lt=1e300)]
NotNegative = Annotated[float, msgspec.Meta(ge=0, lt=1e300)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
Fraction = Annotated[float, msgspec.Meta(gt=0, lt=1)]
Count = Annotated[int, msgspec.Meta(gt=0, le=2**63 - 1)]


_LARGEST_JSON = 2**26


def write_json(path: FilePath, kind: str, version: int, content: dict[str, Any]) -> None:
    write_atomically(path, json_text(kind, version, content))


def json_text(kind: str, version: int, content: dict[str, Any]) -> str:
    document = {"format": f"keras-pacbayes {kind}", "format_version": version, **content}
    text = json.dumps(document, indent=2, allow_nan=False) + "\n"
    if len(text) > _LARGEST_JSON:
        raise ValueError(
            f"The {kind} would take {len(text) >> 20:,} MB, and no file over {_LARGEST_JSON >> 20} "
            "MB can be read back. Use shorter names, or fewer classes or slices."
        )
    return text


def read_json(path: FilePath, kind: str, newest_version: int) -> tuple[dict[str, Any], int]:
    """The content that `write_json` stored and its version, or a one-line `ValueError`."""
    with open(path, "rb") as file:
        raw = file.read(_LARGEST_JSON + 1)
    return parse_json(raw, printable(os.fspath(path)), kind, newest_version)


def kind_of(path: FilePath) -> str | None:
    """What the file says that it is, unchecked."""
    with open(path, "rb") as file:
        return document_kind(file.read(_LARGEST_JSON))


def parse_json(raw: bytes, name: str, kind: str, newest_version: int) -> tuple[dict[str, Any], int]:
    if len(raw) > _LARGEST_JSON:
        raise ValueError(f"{name} is over {_LARGEST_JSON >> 20} MB, too large for a {kind}.")
    try:
        document = json.loads(raw, object_pairs_hook=_without_repeated_keys)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{name} is not valid JSON ({printable(str(error))}). If it was cut short or edited, "
            f"save the {kind} again."
        ) from error
    tags = [("format", Literal[f"keras-pacbayes {kind}"]), ("format_version", Count)]
    try:
        msgspec.convert(document, msgspec.defstruct("Header", tags))
    except (msgspec.ValidationError, UnicodeError) as error:
        if "format_version`" not in str(error):
            raise ValueError(f"{name} is not a keras-pacbayes {kind}.") from None
        raise ValueError(f"{name} has no valid `format_version`. Save the {kind} again.") from None
    _, version = document.pop("format"), document.pop("format_version")
    if version > newest_version:
        raise ValueError(
            f"{name} is in format {version}, and this keras-pacbayes reads formats up to "
            f"{newest_version}. Upgrade keras-pacbayes."
        )
    return document, version


def checked_record(kind: type[Stored], content: Any, path: FilePath) -> Stored:
    """An instance of a dataclass, if `content` has just its fields, with the annotated types."""
    content = content if isinstance(content, dict) else {}
    types = typing.get_type_hints(kind, include_extras=True)
    for name in {**types, **content}:
        try:
            msgspec.convert(content[name], types[name])
        except (KeyError, msgspec.ValidationError, UnicodeError):
            raise invalid_entry(path, name) from None
    return kind(**content)


def invalid_entry(path: FilePath, name: str) -> ValueError:
    return ValueError(
        f"{printable(os.fspath(path))} has a missing, unknown or invalid entry, {name[:40]!r}. "
        "Write the file again."
    )


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # A person would read the first value and a parser the last.
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return dict(pairs)
