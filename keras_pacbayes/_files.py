"""Writing files atomically, and reading versioned JSON from untrusted hands."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from keras_pacbayes._text import printable

FilePath = str | os.PathLike[str]

_LARGEST_JSON = 2**22


def write_atomically(path: FilePath, text: str) -> None:
    """Leaves either the old file or the whole new one, whatever happens."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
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


def write_json(path: FilePath, kind: str, version: int, content: dict[str, Any]) -> None:
    document = {"format": f"keras-pacbayes {kind}", "format_version": version, **content}
    write_atomically(path, json.dumps(document, indent=2, allow_nan=False) + "\n")


def read_json(path: FilePath, kind: str, newest_version: int) -> dict[str, Any]:
    """The content that `write_json` stored, or a one-line `ValueError`."""
    name = printable(os.fspath(path))
    with open(path, "rb") as file:
        raw = file.read(_LARGEST_JSON + 1)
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
    return document


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # A person would read the first value and a parser the last.
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return dict(pairs)
