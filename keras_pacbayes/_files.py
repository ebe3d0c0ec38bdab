"""Writing files atomically, and reading versioned JSON from untrusted hands."""

import contextlib
import json
import math
import os
import typing
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from keras_pacbayes._text import printable

FilePath = str | os.PathLike[str]

Record = TypeVar("Record")

_LARGEST_JSON = 2**22


def write_atomically(path: FilePath, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def replacing(path: FilePath, suffix: str = ".tmp") -> Iterator[Path]:
    """Yields a draft to write. `path` is either the old file or the whole new one, at any time."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}{suffix}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: FilePath, argument: str) -> None:
    """Fails now if `write_atomically` would fail after a long run."""
    target = Path(path).resolve()
    folder = next(parent for parent in target.parents if parent.exists())
    if target.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(
            f"`{argument}` must name a file in a folder that can be written to. "
            f"Received: {os.fspath(path)!r}"
        )


def check_folder(path: FilePath, argument: str) -> None:
    """Fails now unless `path` is a folder that can be written to, or can become one."""
    is_path = isinstance(path, str | os.PathLike)
    target = Path(path if is_path else "").resolve()
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    if not (is_path and nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(
            f"`{argument}` must name a folder that can be written to. Received: {path!r}"
        )


def write_json(path: FilePath, kind: str, version: int, content: dict[str, Any]) -> None:
    write_atomically(path, json_text(kind, version, content))


def json_text(kind: str, version: int, content: dict[str, Any]) -> str:
    document = {"format": f"keras-pacbayes {kind}", "format_version": version, **content}
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def read_json(path: FilePath, kind: str, newest_version: int) -> tuple[dict[str, Any], int]:
    """The content that `write_json` stored and its version, or a one-line `ValueError`."""
    with open(path, "rb") as file:
        raw = file.read(_LARGEST_JSON + 1)
    return parse_json(raw, printable(os.fspath(path)), kind, newest_version)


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
    if not isinstance(document, dict) or document.pop("format", None) != f"keras-pacbayes {kind}":
        raise ValueError(f"{name} is not a keras-pacbayes {kind}.")
    version = document.pop("format_version", None)
    if type(version) is not int or version < 1:
        raise ValueError(f"{name} has no valid `format_version`. Save the {kind} again.")
    if version > newest_version:
        raise ValueError(
            f"{name} is in format {version}, and this keras-pacbayes reads formats up to "
            f"{newest_version}. Upgrade keras-pacbayes."
        )
    return document, version


def checked_record(
    kind: type[Record],
    content: Any,
    path: FilePath,
    out_of_range: Callable[[dict[str, Any]], list[str]],
) -> Record:
    """An instance of a dataclass, if `content` has just its fields, with the annotated types."""
    types = typing.get_type_hints(kind)
    content = content if isinstance(content, dict) else {}
    faults = [name for name in types if not _is_a(content.get(name, ...), types[name])]
    faults = faults or [name for name in content if name not in types] or out_of_range(content)
    if faults:
        raise ValueError(
            f"{printable(os.fspath(path))} has a missing, unknown or invalid entry, "
            f"{faults[0][:40]!r}. Write the file again."
        )
    return kind(**content)


def _is_a(value: Any, kind: Any) -> bool:
    if kind is Any:
        return True
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        return isinstance(value, list) and all(_is_a(item, parts[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_is_a(item, parts[1]) for item in value.values())
    if parts:
        return any(_is_a(value, part) for part in parts)
    if kind is float:
        return type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value)
    return type(value) is kind


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # A person would read the first value and a parser the last.
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return dict(pairs)
