"""Writing files atomically, and only over an earlier one of their own kind."""

import contextlib
import os
import re
import shutil
import stat
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path

FilePath = str | os.PathLike[str]

RESULT, REPORT, MODEL = "certificate", "report", ".keras model"

_DOCUMENT = re.compile(rb'\s*\{.*?"format":\s*"keras-pacbayes ([a-z ]+)"', re.DOTALL)
_PAGE = re.compile(rb"<!DOCTYPE html>.*?default-src 'none'; img-src data:", re.DOTALL)
_ARCHIVES = {"model.weights.h5": MODEL, "header.npy": "file of adapters"}
_HEAD = 2**22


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


def document_kind(content: bytes) -> str | None:
    """The kind that one of our JSON files names in its tag."""
    document = _DOCUMENT.match(content)
    return document[1].decode() if document else None


def _kind_of(path: Path) -> str | None:
    """None for a file that this library does not write."""
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if kind := document_kind(head):
        return RESULT if kind == "set of metrics" else kind
    if _PAGE.match(head):
        return REPORT
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return next((_ARCHIVES[name] for name in archive.namelist() if name in _ARCHIVES), None)
    return None
