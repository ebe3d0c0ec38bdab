"""Writing files atomically, and reading versioned JSON that may come from untrusted hands."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import stat
import typing
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np

from keras_pacbayes._text import printable

FilePath = str | os.PathLike[str]

RESULT, REPORT, MODEL = "certificate", "report", ".keras model"

_DOCUMENT = re.compile(rb'\s*\{.*?"format":\s*"keras-pacbayes ([a-z ]+)"', re.DOTALL)
_PAGE = re.compile(rb"<!DOCTYPE html>.*?default-src 'none'; img-src data:", re.DOTALL)
_ARCHIVES = {"model.weights.h5": MODEL, "header.npy": "file of adapters"}
_HEAD = 2**22
_LARGEST_JSON = 2**26

Stored = TypeVar("Stored")

Finite = Annotated[float, msgspec.Meta(gt=-1e300, lt=1e300)]
NotNegative = Annotated[float, msgspec.Meta(ge=0, lt=1e300)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
Fraction = Annotated[float, msgspec.Meta(gt=0, lt=1)]
Count = Annotated[int, msgspec.Meta(gt=0, le=2**63 - 1)]


def write_atomically(path: FilePath, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def replacing(path: FilePath, suffix: str = ".tmp") -> Iterator[Path]:
    """Yields a draft to write. `path` is either the old file or the whole new one, at any time."""
    target = Path(path).resolve()
    _check_replaceable(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}{suffix}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            _check_kind(path, _kind_of(draft))
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: FilePath, argument: str, kind: str = RESULT) -> None:
    """Fails now if writing a file of that kind would fail after a long run."""
    target = Path(path).resolve()
    if target.is_dir() or not _can_hold_files(target.parent):
        raise ValueError(
            f"`{argument}` must name a file in a folder that can be written to. "
            f"Received: {os.fspath(path)!r}"
        )
    _check_replaceable(path)
    if target.exists():
        _check_kind(path, kind)


def check_folder(path: FilePath, argument: str) -> None:
    """Fails now unless `path` is a folder that can be written to, or can become one."""
    if not (isinstance(path, str | os.PathLike) and _can_hold_files(Path(path).resolve())):
        raise ValueError(
            f"`{argument}` must name a folder that can be written to. Received: {path!r}"
        )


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
        return _tag(file.read(_LARGEST_JSON))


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
    content = dict(content) if isinstance(content, dict) else {}
    types = typing.get_type_hints(kind, include_extras=True)
    for name in {**types, **content}:
        try:
            value = msgspec.convert(content[name], types[name])
        except (KeyError, msgspec.ValidationError, UnicodeError):
            raise invalid_entry(path, name) from None
        if isinstance(value, list) and any(map(dataclasses.is_dataclass, value)):
            content[name] = value
    return kind(**content)


def invalid_entry(path: FilePath, name: str) -> ValueError:
    return ValueError(
        f"{printable(os.fspath(path))} has a missing, unknown or invalid entry, {name[:40]!r}. "
        "Write the file again."
    )


def digest(parts: Sequence[np.ndarray | str]) -> str:
    """SHA-256 of texts and arrays, the same on every back end."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            hasher.update(f"{len(part)}:{part}".encode("utf-8", "surrogatepass"))
            continue
        array = np.asarray(part)
        if array.dtype.kind in "iub":  # JAX holds 64-bit integers in 32 bits.
            array = array.astype("<i8")
        hasher.update(f"{array.shape}:".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()


def _can_hold_files(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _check_replaceable(path: FilePath) -> None:
    # Renaming over a file asks only the folder's permission, and would replace a pipe or a device.
    if not os.path.exists(path):
        return
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        raise ValueError(f"{os.fspath(path)!r} is not a regular file. Write to another path.")
    if not (mode & 0o222 and os.access(path, os.W_OK)):
        raise ValueError(f"{os.fspath(path)!r} is read-only. Write to another path.")


def _check_kind(path: FilePath, kind: str | None) -> None:
    if os.path.getsize(path) and _kind_of(Path(path)) != kind:
        raise ValueError(
            f"{os.fspath(path)!r} exists and is not a {kind or 'file of this kind'}, so it is not "
            "overwritten. Write to another path, or delete it first."
        )


def _kind_of(path: Path) -> str | None:
    """None for a file that this library does not write."""
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if kind := _tag(head):
        return RESULT if kind in ("set of metrics", "verdict") else kind
    if _PAGE.match(head):
        return REPORT
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return next((_ARCHIVES[name] for name in archive.namelist() if name in _ARCHIVES), None)
    return None


def _tag(content: bytes) -> str | None:
    """The kind that one of our JSON files says that it is."""
    document = _DOCUMENT.match(content)
    return document[1].decode() if document else None


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # A person would read the first value and a parser the last.
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return dict(pairs)
